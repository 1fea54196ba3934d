"""Which ops have passed a forward check and a gradient check in this process."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stridewise.core.messages import quoted
from stridewise.core.op import OPS, Op
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.scalar_functions import FUNCTIONS

_passed: dict[str, set[str]] = {"forward": set(), "gradient": set()}


@dataclass(frozen=True)
class Coverage:
    """The names of the ops that have passed each check, and for each other op the checks that it lacks."""

    ops: frozenset[str]
    forward: frozenset[str]
    gradient: frozenset[str]
    missing: Mapping[str, tuple[str, ...]]

    @property
    def ok(self) -> bool:
        return not self.missing

    def __str__(self) -> str:
        adequate = len(self.ops) - len(self.missing)
        lines = [
            f"{adequate} of {len(self.ops)} ops ({adequate / len(self.ops):.0%}) have every check that they need; "
            f"{len(self.forward)} passed a forward check, and {len(self.gradient)} a gradient check."
        ]
        return "\n".join(lines + [f"  {op}: no {' or '.join(checks)} check" for op, checks in self.missing.items()])


def coverage(
    *, no_forward: Mapping[str, str] | None = None, no_gradient: Mapping[str, str] | None = None, package: str = ""
) -> Coverage:
    """Report which ops have passed `validate` and `check_gradients` so far in this process.

    A check that failed or was switched off does not count. `no_forward` and `no_gradient` exempt ops from a check:
    they map an op's name to the reason. `package` limits the report to the ops that this package defines.
    """
    ops = {name for name, kind in OPS.items() if f"{kind.__module__}.".startswith(f"{package}." if package else "")}
    if not ops:
        raise ValueError(f"coverage: no op is defined in {quoted(package)}; import its modules first")
    excused = {"forward": dict(no_forward or {}), "gradient": dict(no_gradient or {})}
    if Elementwise.name in ops:
        # Each elementwise function has a rule of its own, so each needs its own checks.
        ops = ops - {Elementwise.name} | {name_of(Elementwise(function)) for function in FUNCTIONS}
        constant = (name for name, function in FUNCTIONS.items() if not any(function.rules))
        excused["gradient"] |= {name_of(Elementwise(name)): "it is constant between its jumps" for name in constant}
    for check, reasons in excused.items():
        if unexplained := sorted(name for name, reason in reasons.items() if not reason):
            raise ValueError(f"coverage: no_{check} gives no reason for {', '.join(unexplained)}")
    lacking = {
        op: tuple(check for check in _passed if op not in _passed[check] and op not in excused[check]) for op in ops
    }
    missing = {op: checks for op, checks in sorted(lacking.items()) if checks}
    return Coverage(frozenset(ops), frozenset(ops & _passed["forward"]), frozenset(ops & _passed["gradient"]), missing)


def credit(*, forward: Iterable[Op] = (), gradient: Iterable[Op] = ()) -> None:
    _passed["forward"].update(map(name_of, forward))
    _passed["gradient"].update(map(name_of, gradient))


def name_of(op: Op) -> str:
    return f"{op.name}.{op.function}" if isinstance(op, Elementwise) else op.name
