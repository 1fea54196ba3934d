"""`audit`: look for a failing call, shrink it, and report."""

import contextlib
import functools
import itertools
import random
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.messages import quoted
from stridewise.testing.auditing.calls import Target, find_target
from stridewise.testing.auditing.cases import Case
from stridewise.testing.auditing.causes import causes
from stridewise.testing.auditing.draws import Draw, Unfit
from stridewise.testing.auditing.judge import TOLERANCES, Audited, Declined, Failure, judge
from stridewise.testing.auditing.report import Report, describe
from stridewise.testing.auditing.schedule import draws

MOST_WITNESSES = 6
MOST_SHRINKING_CALLS = 600


def audit(
    function: Callable[..., Any],
    like: str = "torch.max_pool2d",
    vjp: Callable[..., Any] | None = None,
    *,
    seed: int = 0,
    calls: int = 800,
    seconds: float = 8.0,
    dtypes: Sequence[str] = ("float64", "float32"),
    declines: tuple[type[BaseException], ...] = (),
) -> Report:
    """Compare `function` with the dialect function named by `like`, on seeded valid calls.

    `function(*args, **kwargs)` is called on NumPy arrays as that function would be, and `vjp(dy, *args, **kwargs)`,
    if given, for one gradient per array argument. The search ends at the first fault, or after `calls` calls or
    `seconds`. An exception is a fault unless its type is in `declines`, which marks calls as not supported.
    """
    if not callable(function) or not (vjp is None or callable(vjp)):
        raise TypeError(f"audit: function and vjp must be callable, but are {quoted(function)} and {quoted(vjp)}")
    if not isinstance(declines, tuple) or not all(
        isinstance(kind, type) and issubclass(kind, BaseException) for kind in declines
    ):
        raise TypeError(f"audit: declines must be a tuple of exception types, but is {quoted(declines)}")
    if not arguments.is_sequence(dtypes) or not dtypes:
        raise TypeError(f"audit: dtypes must be a list such as ['float32'], but is {quoted(dtypes)}")
    if not arguments.real("audit", "seconds", seconds) > 0:
        raise ValueError(f"audit: seconds must be above 0, but is {seconds}")
    names = [arguments.choice("audit", "each of dtypes", np.dtype(dtype).name, list(TOLERANCES)) for dtype in dtypes]
    seed, calls = (
        arguments.integer("audit", "seed", seed, least=0, most=2**64),
        arguments.integer("audit", "calls", calls),
    )
    search = Search(Audited(function, vjp, declines), find_target(like), names)
    # Hostile inputs make libraries warn, and a caller's filter may turn warnings into errors.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return search.report(like, seed, calls, seconds)


@dataclass
class Search:
    audited: Audited
    target: Target
    dtypes: Sequence[str]
    judged: int = 0
    with_gradients: int = 0
    declined: int = 0

    def report(self, like: str, seed: int, calls: int, seconds: float) -> Report:
        failures = self._failures(seed, calls, time.monotonic() + seconds)
        first = next(failures, None)
        counts = self.judged, self.with_gradients, self.declined
        if first is None:
            return Report(like, seed, *counts, out_of_time=self.judged + self.declined < calls)
        smallest, note = self._shrink(first, seconds / 2)
        # A cause that fits one tiny call may do so by chance, so it is tried on more of the same kind.
        more = self._failures(seed + 1, calls // 4, time.monotonic() + seconds / 8)
        witnesses = [first, *itertools.islice((other for other in more if _alike(other, smallest)), MOST_WITNESSES - 1)]
        named = causes(smallest, witnesses, functools.partial(self._passes_with, smallest))
        return Report(like, seed, *counts, finding=describe(self.audited, smallest, named, note))

    def _failures(self, seed: int, calls: int, deadline: float) -> Iterator[Failure]:
        chance = random.Random(seed)
        for number in range(calls):
            if number and time.monotonic() > deadline:
                return
            case = next(filter(None, map(self._case, draws(number / calls, self.dtypes, chance))))
            try:
                failure = judge(self.audited, case)
            except Declined:
                self.declined += 1
                continue
            self.judged += 1
            self.with_gradients += "gradient" in case.stages
            if failure:
                yield failure

    def _case(self, draw: Draw) -> Case | None:
        with contextlib.suppress(Unfit):
            return Case(self.target, draw, self.audited.vjp is not None)
        return None

    def _replay(self, of: Failure, choices: Mapping[str, int]) -> Case | None:
        return self._case(Draw(of.case.draw.seed, self.dtypes, of.case.draw.budget, 0, choices))

    def _passes_with(self, failure: Failure, changes: Mapping[str, int]) -> bool:
        """Whether the function is right on the failing call once some of its choices are changed."""
        case = self._replay(failure, failure.case.draw.choices | dict(changes))
        with contextlib.suppress(Declined):
            return case is not None and failure.stage in case.stages and judge(self.audited, case) is None
        return False

    def _shrink(self, first: Failure, seconds: float) -> tuple[Failure, str]:
        """The simplest failure of the same kind that lowering the choices' ranks reaches, and a note if none can be."""
        try:
            import hypothesis
            from hypothesis import strategies
        except ImportError:
            return first, "The call is not shrunk, since Hypothesis is missing: pip install 'stridewise[audit]'"
        ranks = {name: rank for name, rank in first.case.draw.choices.items() if rank}
        outcomes: dict[tuple[int, ...], Failure | None] = {tuple(ranks.values()): first}

        def fails(lowered: tuple[int, ...]) -> bool:
            nonlocal seconds  # Only the calls count, since Hypothesis can be slow to start.
            if lowered not in outcomes and len(outcomes) < MOST_SHRINKING_CALLS and seconds > 0:
                outcomes[lowered], start = None, time.monotonic()
                with contextlib.suppress(Declined):
                    case = self._replay(first, dict(zip(ranks, lowered, strict=True)))
                    outcomes[lowered] = judge(self.audited, case) if case else None
                seconds -= time.monotonic() - start
            return _alike(outcomes.get(lowered), first)

        # Hypothesis shrinks only what it has found itself. Most draws overshoot every rank and are cut back to
        # it, so that it finds the known failure at once.
        lowered = strategies.tuples(
            *(strategies.integers(0, 20 * rank + 20).map(functools.partial(min, rank)) for rank in ranks.values())
        )
        settings = hypothesis.settings(
            max_examples=300,
            database=None,
            deadline=None,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        with contextlib.suppress(hypothesis.errors.NoSuchExample):
            return outcomes[hypothesis.find(lowered, fails, settings=settings, random=random.Random(0))] or first, ""
        return first, ""


def _alike(failure: Failure | None, other: Failure) -> bool:
    return failure is not None and (failure.stage, failure.kind) == (other.stage, other.kind)
