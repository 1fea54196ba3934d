// Formulas that read slices where they lie, as a stencil's do.
#pragma once

#include "fused/fused.h"

namespace stridewise {

// The longest block of any machine. No row may be shorter.
constexpr Index kLeastSlicedRowBytes = 512;

// Where an operand's rows lie in its array. All count elements.
struct SlicedOperand {
  Index elements, offset;
  std::vector<Index> strides;  // For all axes of the result but the last.
};

// (operands...) -> result. None holds bools, and the result lies on no operand.
KernelPtr plan_sliced(const Bytecode&, std::vector<SlicedOperand>, const Options&);

}  // namespace stridewise
