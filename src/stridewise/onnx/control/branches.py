"""`If`. ONNX lets its branches differ in rank, as PyTorch's `squeeze` does, and a graph's node has one rank."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.core.messages import shortened
from stridewise.core.node import Node, Value
from stridewise.ir.sizes import symbols_in
from stridewise.ir.tracing import Closure, trace
from stridewise.onnx import symbolic
from stridewise.onnx.containers import filled, is_container, mapped, tensors_in
from stridewise.onnx.control.forms import Diverging, conformed, form_of, joined
from stridewise.onnx.model import Body, OnnxNode, copies, reads
from stridewise.onnx.operators.registry import construct, single
from stridewise.onnx.symbolic import Symbolic
from stridewise.onnx.translation import Translator
from stridewise.ops.array.reshape import reshape
from stridewise.ops.control.bodies import inlined, pick
from stridewise.ops.control.branches import branched
from stridewise.ops.control.checks import required

# For one model. Branches that differ in rank are tried again and again, and so are those inside them.
_MAX_RETRIES = 1000


class _Branch(NamedTuple):
    closure: Closure  # It gives the tensors in `results`.
    results: list[Any]  # Those known at load are still values. The others only show their nesting.


@construct("If", "flat")
def _if(t: Translator, step: OnnxNode, *, then_branch: Body, else_branch: Body) -> None:
    """Where the branches differ in rank, they take in the steps that follow, until that difference has gone.

    If one cannot be translated, or the difference stays, the graph holds the other, and a run checks the condition.
    """
    (name,) = step.inputs
    bodies = {True: then_branch, False: else_branch}
    if any(len(body.outputs) != len(step.outputs) or body.inputs for body in bodies.values()):
        raise ValueError(f"each branch must take no input, and give {len(step.outputs)} outputs")
    if isinstance(condition := t.item(name), np.ndarray):
        return t.splice(_continued(step, bodies[bool(single(condition.tolist()))], (), ()))
    count = 0
    while True:
        following, later = ([*itertools.islice(t.pending, *bounds)] for bounds in ((count,), (count, None)))
        needed = set(t.outputs).union(*map(reads, later)) if count else set(step.outputs)
        names = [name for inner in (step, *following) for name in inner.outputs if name and name in needed]
        branches = {}
        try:
            for side in (False, True):
                try:
                    branches[side] = _traced(t, _continued(step, bodies[side], following, names))
                except ValueError as error:
                    return _assume(t, step, not side, bodies[not side], str(error))
            results = _merged(t, name, branches[True], branches[False], bool(count))
        except Diverging as difference:
            if later and next(t.retries) < _MAX_RETRIES:
                count = 2 * count + 1
                continue
            if t.is_branch:
                raise
            return _assume(t, step, True, then_branch, f"its branches lead to {difference}")
        for _ in following:
            t.pending.popleft()
        return t.bind(names, results)


def _continued(step: OnnxNode, body: Body, following: Sequence[OnnxNode], outputs: Sequence[str]) -> Body:
    steps = [*body.steps, *copies(step, body.outputs, step.outputs), *following]
    return body._replace(steps=steps, outputs=tuple(outputs))


def _traced(t: Translator, body: Body) -> _Branch:
    results: list[Any] = []

    def branch() -> list[Value]:
        inner = t.nested(is_branch=True)
        inner.translate(body)
        results.extend(map(inner.item, body.outputs))
        return tensors_in(inner.recorded(results))

    return _Branch(trace(branch, [], stages=True), results)


def _merged(t: Translator, condition: str, if_true: _Branch, if_false: _Branch, keeps_known: bool) -> list[Any]:
    """With `keeps_known`, later steps may count on knowing at load what both branches know."""
    results = [*map(functools.partial(_known, t, t.item(condition)), if_true.results, if_false.results)]
    computed = [at for at, result in enumerate(results) if result is NotImplemented]
    for pair in zip(pick(if_true.results, computed), pick(if_false.results, computed), strict=True):
        if keeps_known and all(isinstance(x, np.ndarray | Symbolic) for x in pair) and pair[0].shape != pair[1].shape:
            raise Diverging(f"the shapes {pair[0].shape} and {pair[1].shape}")
    if not computed:
        return results
    first, second = (form_of(nest, f.output_specs, f.own_sizes) for (f, _), nest in (if_true, if_false))
    forms = [joined(first[at], second[at]) for at in computed]

    def conforming(branch: _Branch) -> list[Value]:
        values = pick(filled(branch.results, inlined(*branch.closure)), computed)
        return tensors_in([conformed(value, form, t.anchor) for value, form in zip(values, forms, strict=True)])

    closures = (trace(functools.partial(conforming, branch), [], stages=True) for branch in (if_true, if_false))
    tensors = branched(_flag(t, condition), *closures, []) if tensors_in(forms) else ()  # type: ignore[call-arg]
    for at, value in zip(computed, filled(forms, tensors), strict=True):
        results[at] = value
    return results


def _known(t: Translator, condition: Any, a: Any, b: Any) -> Any:
    """What needs no branch at run time: one node from outside, or small values that follow from sizes."""
    if is_container(a) or is_container(b):
        return NotImplemented
    if isinstance(a, Node) or isinstance(b, Node):
        return a if a is b else NotImplemented
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return NotImplemented
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.tobytes() == b.tobytes():
        return a
    entries = [entry for x in (a, b) if isinstance(x, Symbolic) for entry in x.entries.flat]
    symbols = symbols_in(*(size for entry in entries for size in (entry.top, entry.bottom)))
    if not isinstance(condition, Symbolic) or a.dtype.kind not in "ib" or not t.knows(symbols):
        return NotImplemented
    try:
        return symbolic.calculated(
            "Where", [Symbolic(condition.entries.reshape(()), condition.dtype), a, b], {}, a.dtype
        )
    except symbolic.NotSymbolic:
        return NotImplemented


def _flag(t: Translator, name: str) -> Value:
    return reshape(t.node(name), ())


def _assume(t: Translator, step: OnnxNode, side: bool, body: Body, reason: str) -> None:
    """Take one branch, whose results a run gives only if the condition agrees."""
    flag = _flag(t, step.inputs[0])
    message = (
        f"{step} needs the branch for a {str(not side).lower()} condition, which the graph does not hold, since "
        f"{shortened(reason, 400)}; if the sizes of the inputs decide that, fix them with load's shapes="
    )
    t.translate(body)
    check = functools.partial(required, flag if side else ~flag, message)
    t.bind(step.outputs, mapped(check, t.recorded([*map(t.item, body.outputs)])))
