"""Python code that repeats a failure, with nothing but NumPy, stridewise and the audited function."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.testing.auditing.cases import CONTIGUOUS, Case, Stage
from stridewise.testing.auditing.draws import Array
from stridewise.testing.auditing.judge import Audited, Failure

OWN_NAMES = ("np", "sw", "layouts", "reference", "expected", "got", "before", "earlier", "array")


class Name(str):
    """A variable, which stands in an argument list without quotes."""

    def __repr__(self) -> str:
        return str(self)


def call_text(audited: Audited, case: Case, stage: Stage) -> str:
    if stage == "gradient":
        return f"{_name(case, audited.vjp, 'vjp')}(dy, {_arguments(case, stage)})"
    return f"{_name(case, audited.function, 'function')}({_arguments(case, stage)})"


def reproducer(audited: Audited, failure: Failure) -> str:
    case, stage = failure.case, failure.stage
    names = [*case.inputs, *(["dy"] if stage == "gradient" else case.outputs)]
    body = [f"{name} = {_literal(case.arrays[name])}" for name in names]
    body += [
        f"{name} = next(view for view, how in layouts({name}) if how == {case.layouts[name]!r})"
        for name in names
        if case.layouts[name] != CONTIGUOUS
    ]
    call = call_text(audited, case, stage)
    if failure.kind == "modified input":
        body += [f"before = [array.copy() for array in [{', '.join(_untouched(case, names))}]]"]
    if case.called_before:
        changed = [name for name in case.floats if not case.layouts[name].startswith(("read-only", "zero stride"))]
        body += [*(f"{name} *= 2" for name in changed), f"earlier = {call}", *(f"{name} /= 2" for name in changed)]
    code = "\n".join([*body, *_check(failure, call, names)])

    module, _, function = f"stridewise.dialects.{case.target.path}".rpartition(".")
    imports = {
        "copy.deepcopy": "import copy",
        "np.": "import numpy as np",
        "sw.vjp": "import stridewise as sw",
        "reference(": f"from {module} import {function} as reference",
        "layouts(": "from stridewise.testing import layouts",
    }
    own = _import(case, audited.vjp, "vjp") if stage == "gradient" else _import(case, audited.function, "function")
    return "\n".join([*(line for use, line in imports.items() if use in code), own, "", code])


def _check(failure: Failure, call: str, names: list[str]) -> list[str]:
    case = failure.case
    if failure.kind == "crash":
        return [call]
    if failure.kind == "modified input":
        return [call, f"np.testing.assert_equal([{', '.join(_untouched(case, names))}], before)"]
    if failure.kind == "shared result":
        return ["before = copy.deepcopy(earlier)", call, "np.testing.assert_equal(earlier, before)"]
    several = len(case.results) > 1 or case.target.path == "nd4j.execute"
    if failure.stage == "forward":
        expected = f"reference({_arguments(case, 'forward', outputs=False)})"
    else:
        floats, first = ", ".join(case.floats), "[0]" * (several and "return_indices" not in case.call.kwargs)
        expected = f"sw.vjp(lambda {floats}: reference({_arguments(case, 'gradient')}){first}, {floats})[1](dy)"
    lines = [f"expected = {expected}", f"got = {call}"]
    if failure.stage == "forward" and case.outputs:
        lines[1:] = [call, f"got = [{', '.join(case.outputs)}]"]
    elif len(case.floats if failure.stage == "gradient" else case.results) == 1 and (
        failure.stage == "gradient" or failure.kind == "count"
    ):
        lines.append("got = got if isinstance(got, tuple | list) else [got]")
    if failure.kind == "count":
        count = len(case.floats if failure.stage == "gradient" else case.results)
        return [*lines[1:], f"assert isinstance(got, tuple | list) and sum(x is not None for x in got) == {count}"]
    part = f"[{failure.position}]" if several or failure.stage == "gradient" else ""
    return [
        *lines,
        f"np.testing.assert_allclose(got{part}, expected{part}, rtol=0, atol={failure.tolerance:.2g}, strict=True)",
    ]


def _untouched(case: Case, names: list[str]) -> list[str]:
    return [name for name in names if name not in case.outputs]


def _arguments(case: Case, stage: Stage, outputs: bool = True) -> str:
    args, kwargs = case.arguments(stage, {name: Name(name) for name in (case.arrays if outputs else case.inputs)})
    return _importable(", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]))


def _literal(array: Array) -> str:
    if array.size > 4 and np.array_equal(array.ravel(), np.arange(1, array.size + 1)):
        return f"np.arange(1, {array.size + 1}, dtype='{array.dtype}').reshape{array.shape}"
    numbers = np.array2string(
        array.ravel(), 100, separator=", ", threshold=sys.maxsize, prefix="   ", formatter={"all": str}
    )
    return f"np.array({_importable(numbers)}, '{array.dtype}').reshape{array.shape}"


def _importable(text: str) -> str:
    return re.sub(r"\b(nan|inf)\b", r"np.\1", text)


def _name(case: Case, function: Callable[..., Any] | None, fallback: str) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() and name not in (*OWN_NAMES, *case.arrays) else fallback


def _import(case: Case, function: Callable[..., Any] | None, fallback: str) -> str:
    name, module = _name(case, function, fallback), getattr(function, "__module__", None)
    if module and module != "__main__" and getattr(sys.modules.get(module), name, None) is function:
        return f"from {module} import {name}"
    return f"# Define or import `{name}`, the audited {fallback}."
