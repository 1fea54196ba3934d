#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

namespace stridewise {

// Whether a kernel can use the buffer where it lies.
inline bool is_ready(const Py_buffer& view) {
  return PyBuffer_IsContiguous(&view, 'C') && reinterpret_cast<std::uintptr_t>(view.buf) % view.itemsize == 0;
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
