// NumPy arrays of any layout, for the kernels that read and write them where they lie.
#pragma once

#include "filters/array.h"
#include "python/views.h"

namespace stridewise {

// `views` holds the buffer for as long as the result is used.
inline ArrayView view_array(Views& views, nanobind::handle array, Element element, bool swapped, bool writable) {
  const Py_buffer& view = views.add(array, writable);
  require(view.itemsize == size_of(element), "the element size is not the one named");
  return {static_cast<char*>(view.buf),
          element,
          swapped,
          {view.shape, view.shape + view.ndim},
          {view.strides, view.strides + view.ndim}};
}

}  // namespace stridewise
