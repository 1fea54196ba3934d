#include "sequences/panels.h"

#include "tiles/transpose.h"

namespace stridewise {

Index* multiples(Scratch& scratch, Index count, Index stride) {
  Index* const offsets = scratch.take<Index>(count);
  for (Index i = 0; i < count; ++i) offsets[i] = i * stride;
  return offsets;
}

template <class T>
Panels<T> pack_panels(T* packed, const T* matrix, Index pitch, Index rows, Index columns) {
  const Panels<T> panels = Panels<T>::packed(packed, rows);
  for (Index k = 0; k < rows; ++k) load_row(packed + k * kLanes<T>, matrix + k * pitch, columns, panels.column_step);
  return panels;
}

template <class T>
void transpose_rows(T* vectors, const T* const* rows, Index count, Index length) {
  const T* lanes[kLanes<T>];
  for (Index l = 0; l < kLanes<T>; ++l) lanes[l] = rows[std::min(l, count - 1)];
  rows_to_lanes(lanes, 0, 1, length, 0, vectors, kLanes<T>);
}

template Panels<float> pack_panels(float*, const float*, Index, Index, Index);
template Panels<double> pack_panels(double*, const double*, Index, Index, Index);
template void transpose_rows(float*, const float* const*, Index, Index);
template void transpose_rows(double*, const double* const*, Index, Index);

}  // namespace stridewise
