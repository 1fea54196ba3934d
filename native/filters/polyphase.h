// Resampling by a ratio of whole numbers, without the zeros that upsampling would insert.
#pragma once

#include "kernel.h"

namespace stridewise {

// From [outer][size][inner] to [outer][out][inner]: y[m] is the sum over j of h[m * down + offset - j * up] * x[j].
struct PolyphaseProblem {
  Element element;
  Index outer, size, inner, out, taps, up, down, offset;
};

// (x, h) -> y
KernelPtr plan_polyphase(const PolyphaseProblem&, const Options&);

}  // namespace stridewise
