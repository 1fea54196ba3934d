#pragma once

#include <nanobind/nanobind.h>

#include "kernel.h"

namespace stridewise {

inline void require(bool condition, const char* what) {
  if (!condition) throw nanobind::value_error(what);
}

inline Element floating(Element element) {
  require(element == Element::float32 || element == Element::float64, "the kernel takes float32 or float64");
  return element;
}

void bind_kernels(nanobind::module_&);
void bind_filters(nanobind::module_&);
void bind_fused(nanobind::module_&);
void bind_sequence_models(nanobind::module_&);
void bind_sampling(nanobind::module_&);
void bind_select(nanobind::module_&);
void bind_quantized(nanobind::module_&);
void bind_sequence(nanobind::module_&);
void bind_scalars(nanobind::module_&);
void bind_ranks(nanobind::module_&);

}  // namespace stridewise
