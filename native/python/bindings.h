#pragma once

#include <nanobind/nanobind.h>

namespace stridewise {

void bind_kernels(nanobind::module_&);

}  // namespace stridewise
