// The matrix product as a part of other kernels.
#pragma once

#include "kernel.h"

namespace stridewise {

// `plan_matmul` for a lone `a` that is part of a wider matrix, whose stored rows are `a_pitch` apart.
KernelPtr plan_pitched_matmul(const MatmulProblem&, Index a_pitch, const Options&);

}  // namespace stridewise
