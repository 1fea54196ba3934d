#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

#include "python/bindings.h"

namespace stridewise {

// Whether a kernel can use the buffer where it lies. As for NumPy, an empty one is aligned anywhere.
// With `Insist`, one that is not ready is an error.
template <bool Insist>
bool is_ready(const Py_buffer& view) {
  const bool is_aligned = view.len == 0 || reinterpret_cast<std::uintptr_t>(view.buf) % view.itemsize == 0;
  const bool ready = is_aligned && PyBuffer_IsContiguous(&view, 'C');
  require(ready || !Insist, "an array is not contiguous and aligned");
  return ready;
}

// Holds Python buffers for the length of a call.
class Views {
 public:
  explicit Views(std::size_t most) { views_.reserve(most); }
  Views(const Views&) = delete;
  ~Views() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  const Py_buffer& add(nanobind::handle object, bool writable) {
    Py_buffer& view = views_.emplace_back();
    if (PyObject_GetBuffer(object.ptr(), &view, writable ? PyBUF_STRIDED : PyBUF_STRIDED_RO) == 0) return view;
    views_.pop_back();
    throw nanobind::python_error();
  }

 private:
  std::vector<Py_buffer> views_;
};

}  // namespace stridewise
