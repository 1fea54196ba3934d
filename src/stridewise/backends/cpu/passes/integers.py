"""Keeping values in 8 bits: what lies between one array of codes and the next becomes one step on codes."""

import math
from typing import NamedTuple

import numpy as np

from stridewise.backends.cpu.integer_ops import Lookup, NearestCodes, Requantize
from stridewise.backends.cpu.lowerings.quantized import Decoding, Rounding
from stridewise.backends.cpu.passes.integer_products import Products, Sums
from stridewise.compiler.passes.folding import ADD, DIVIDE
from stridewise.compiler.passes.simplification import prune, scalar, simplify
from stridewise.compiler.program import Program
from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT32
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.ir.function import Step
from stridewise.ir.sizes import holds_unknown_size
from stridewise.ops.array.reshape import Reshape
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.quantized.codes import BYTES, INT8, UINT8, Quantize, code_range, only_picks
from stridewise.ops.window.resample import Resample

# How many steps back from a quantisation it looks for codes.
_FARTHEST = 12


class _Grid(NamedTuple):
    """A scale and a zero that are known numbers."""

    scale: float
    rounding: Rounding

    def decoding(self, unit: float) -> Decoding:
        return Decoding(self.rounding.is_signed, self.rounding.zero, self.scale / unit)


class _Table(NamedTuple):
    """A value for each code in the slot `origin`, by its bits. Without an origin, one value."""

    origin: int | None
    values: Array


def use_integers(program: Program) -> Program:
    """Products of codes become integer kernels, which round their own results. Other steps move or map codes."""
    codes = _Codes(program)
    for step in program.steps:
        codes.add(step)
    return simplify(prune(codes.result))


class _Codes(Products):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._tables: dict[int, _Table | None] = {}

    def add(self, step: Step) -> None:
        op, inputs, (y, *_) = step
        to_bytes = isinstance(op, Quantize) and op.bits >= 8 and self.specs[inputs[0]].shape == self.specs[y].shape
        if to_bytes and y not in self.invariant and self._grid(*inputs[1:]):
            self.writers[y] = step
            self._quantize(step, _FARTHEST)
        else:
            super().add(step)

    def _quantize(self, step: Step, reach: int) -> None:
        """Add the steps that give the result of a `Quantize`."""
        (x, scale, zero), (y,) = step.inputs, step.outputs
        grid = self._grid(scale, zero)
        assert grid
        if sums := self._rounded_sums(x, grid, scale):
            self.emit(sums, y)
        elif (mover := self._mover(x)) and self._comes_from_codes(x, reach):
            # Rounding keeps the order of numbers, so it can come before a step that only picks among them.
            parts = [self.result.new_slot(Spec(self.specs[s].shape, self.specs[y].dtype), y) for s in self._from(x)]
            for source, part in zip(self._from(x), parts, strict=True):
                self._quantize(Step(step.op, (source, scale, zero), (part,)), reach - 1)
            self.result.steps.append(Step(mover, tuple(parts), (y,)))
        else:
            self.result.steps.append(self._requantized(x, grid, y) or self._looked_up(step) or step)

    def _rounded_sums(self, x: int, grid: _Grid, scale: int) -> Sums | None:
        """The product that gives the codes of x, perhaps after adding a residual."""
        source, rounding = self._unclamped(x, grid)
        if not self._is_private(x, source):
            return None
        if (sums := self.sums.get(source)) and sums.scaled:
            return self.scaled_by(sums, DIVIDE, self._flat(scale))._replace(
                finish=sums.finish._replace(rounding=rounding)
            )
        terms = self._terms(source)
        for own, other in [terms, terms[::-1]] if terms else []:
            if not (residual := self._codes(other)):
                continue
            if (sums := self.sole_sums(own)) and sums.scaled:
                sums = self.scaled_by(sums, DIVIDE, self._flat(scale))
            elif (inner := self._codes(own)) and self.reads[own] == 1 and (sums := self.sole_sums(inner[0])):
                if sums.residual is not None:
                    continue
                # The sums were rounded to codes of their own before the addition, and still are.
                finish = sums.finish._replace(
                    inner_rounding=sums.finish.rounding, inner_scale=inner[1].scale / grid.scale
                )
                if not finish.inner_rounding or finish.inner_rounding.zero != inner[1].rounding.zero:
                    continue
                sums = sums._replace(finish=finish)
            else:
                continue
            finish = sums.finish._replace(rounding=rounding, residual=residual[1].decoding(grid.scale))
            return sums._replace(finish=finish, residual=residual[0])
        return None

    def _requantized(self, x: int, grid: _Grid, y: int) -> Step | None:
        source, rounding = self._unclamped(x, grid)
        terms = [found for slot in self._terms(source) or [source] if (found := self._codes(slot))]
        if len(terms) != (len(self._terms(source)) or 1):
            return None
        slots, grids = zip(*terms, strict=True)
        if grids == (_Grid(grid.scale, rounding),):
            return Step(Reshape(self.specs[y].shape), slots, (y,))
        return Step(Requantize(tuple([given.decoding(grid.scale) for given in grids]), rounding), slots, (y,))

    def _looked_up(self, step: Step) -> Step | None:
        """Any function of one array of codes is a table."""
        origin, table = self._applied(step, _FARTHEST) or (None, None)
        if origin is None or self.specs[origin].shape != self.specs[step.outputs[0]].shape:
            return None
        return Step(Lookup(), (origin, self.result.constant(table)), step.outputs)

    def _applied(self, step: Step, reach: int) -> _Table | None:
        if not (reach and step.op.is_elementwise) or holds_unknown_size(step.op):
            return None
        operands = [table for slot in step.inputs if (table := self._table(slot, reach - 1))]
        origins = {table.origin for table in operands} - {None}
        if len(operands) < len(step.inputs) or len(origins) > 1:
            return None
        return _Table(origins.pop() if origins else None, step.op(*[table.values for table in operands]))

    def _table(self, slot: int, reach: int) -> _Table | None:
        if slot not in self._tables:
            value, dtype = self.known(slot), self.specs[slot].dtype
            table: _Table | None
            if value is not None and value.size == 1:
                table = _Table(None, value.reshape(()))
            elif not (table := self._applied(self.writers[slot], reach) if slot in self.writers else None):
                table = _Table(slot, np.arange(256, dtype=UINT8).view(dtype)) if dtype in BYTES else None
            self._tables[slot] = table
        return self._tables[slot]

    def _unclamped(self, x: int, grid: _Grid) -> tuple[int, Rounding]:
        """What x is before any ReLU or clip, and the rounding that has the same effect."""
        rounding = grid.rounding
        while (step := self.writers.get(x)) and isinstance(step.op, Elementwise):
            function, source = step.op.function, step.inputs[0]
            bound = 0.0 if function == "relu" else scalar(self.result, step.inputs[-1])
            if function not in ("relu", "maximum", "minimum") or bound is None or math.isnan(bound):
                break
            if self.specs[source] != self.specs[x]:
                break
            with np.errstate(over="ignore"):
                nearest = np.rint(np.float32(bound) / np.float32(grid.scale)) + rounding.zero
            code = int(np.clip(nearest, rounding.low, rounding.high))
            rounding = rounding._replace(high=code) if function == "minimum" else rounding._replace(low=code)
            x = source
        return x, rounding

    def _is_private(self, x: int, source: int) -> bool:
        """Whether nothing else reads the steps from `source` to x."""
        while self.reads[x] == 1 and x != source:
            x = self.writers[x].inputs[0]
        return self.reads[x] == 1

    def _terms(self, slot: int) -> tuple[int, ...]:
        """The two terms of a sum that broadcasts neither."""
        step = self.writers.get(slot)
        is_sum = step and step.op == ADD and all(self.specs[term] == self.specs[slot] for term in step.inputs)
        return step.inputs if step and is_sum else ()

    def _codes(self, slot: int) -> tuple[int, _Grid] | None:
        decoded = self.decoded(slot)
        grid = decoded and self._grid(*decoded[1:])
        return (decoded[0], grid) if decoded and grid else None

    def _grid(self, scale: int, zero: int) -> _Grid | None:
        step, code = self.known(scale), self.known(zero)
        if step is None or code is None or (step.size, code.size) != (1, 1) or step.dtype != FLOAT32:
            return None
        if code.dtype not in BYTES or not 2**-60 < step.item() < 2**60:
            return None
        return _Grid(step.item(), Rounding(code.dtype == INT8, code.item(), *code_range(code.dtype)))

    def _from(self, slot: int) -> tuple[int, ...]:
        return self.writers[slot].inputs

    def _mover(self, slot: int) -> Op | None:
        """The op that does to codes what the writer of `slot` does to numbers, if that only picks among them."""
        op = self.writers[slot].op if slot in self.writers else None
        if op is None or not only_picks(op):
            return None
        return NearestCodes(op) if isinstance(op, Resample) else op

    def _comes_from_codes(self, slot: int, reach: int) -> bool:
        if self._codes(slot):
            return True
        return bool(reach and self._mover(slot)) and all(self._comes_from_codes(x, reach - 1) for x in self._from(slot))
