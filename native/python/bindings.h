#pragma once

#include <nanobind/nanobind.h>

namespace stridewise {

void bind_kernels(nanobind::module_&);
void bind_replay(nanobind::module_&);

}  // namespace stridewise
