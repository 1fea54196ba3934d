"""What an audit found, in plain strings and numbers."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.testing.auditing.cases import CONTIGUOUS
from stridewise.testing.auditing.judge import Audited, Failure
from stridewise.testing.auditing.reproducer import call_text, reproducer

MOST_SHOWN_ELEMENTS = 40
LONGEST_SHOWN_REPRODUCER = 6000


@dataclass(frozen=True)
class Finding:
    """A fault: its `kind`, what went wrong on which `call`, the likely `causes`, and code that shows it."""

    kind: str
    message: str
    causes: tuple[str, ...]
    call: str
    details: tuple[str, ...]
    reproducer: str

    def __str__(self) -> str:
        code = self.reproducer
        if len(code) > LONGEST_SHOWN_REPRODUCER:
            code = "# The arrays are too large to show here; the code is in report.finding.reproducer."
        return "\n".join(
            [
                f"Fault: {self.message}",
                *(f"Cause: {cause}" for cause in self.causes),
                f"\nSmallest failing call: {self.call}",
                *(textwrap.indent(detail, "  ") for detail in self.details),
                f"\nTo reproduce:\n\n{code}",
            ]
        )


@dataclass(frozen=True)
class Report:
    """`calls` were judged, `gradient_calls` of them with their gradients, and `declined` more were refused."""

    like: str
    seed: int
    calls: int
    gradient_calls: int
    declined: int
    out_of_time: bool = False
    finding: Finding | None = None

    @property
    def ok(self) -> bool:
        """No fault was found, and not every call was declined."""
        return self.finding is None and self.calls > 0

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.finding:
            return f"Audit against {self.like}: FAILED on call {self.calls} (seed {self.seed}).\n\n{self.finding}"
        if not self.calls:
            return f"Audit against {self.like}: FAILED, since the function declined all {self.declined} calls."
        gradients = f"{self.gradient_calls} of them with gradients" if self.gradient_calls else "without gradients"
        return (
            f"Audit against {self.like}: passed {self.calls} calls, {gradients} (seed {self.seed})."
            + (f" It declined {self.declined} more, as it may." if self.declined else "")
            + (" Time ran out before the largest calls; allow more with seconds=." if self.out_of_time else "")
        )


def describe(audited: Audited, failure: Failure, causes: Sequence[str], note: str) -> Finding:
    case = failure.case
    shown = [name for name in case.arrays if name != "dy" or failure.stage == "gradient"]
    details = [
        f"{name}: {case.arrays[name].dtype} {case.arrays[name].shape}"
        + ("" if case.layouts[name] == CONTIGUOUS else f", {case.layouts[name]}")
        for name in shown
    ]
    if failure.kind == "values" and failure.got[failure.position].size <= MOST_SHOWN_ELEMENTS:
        actual = failure.got[failure.position]
        for label, array in (
            ("expected ", failure.expected[failure.position].astype(actual.dtype)),
            ("got      ", actual),
        ):
            text = np.array2string(array, separator=", ", prefix=label, floatmode="unique")
            details.append(label + "\n".join(filter(None, text.splitlines())))
    call = call_text(audited, case, failure.stage)
    return Finding(
        failure.kind,
        failure.message,
        tuple(causes),
        call,
        tuple(filter(None, [*details, note])),
        reproducer(audited, failure),
    )
