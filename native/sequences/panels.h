// Rows and matrices in the forms that the product's tiles read.
#pragma once

#include "runtime/memory.h"
#include "tiles/product.h"

namespace stridewise {

// 0, stride, 2 * stride and so on.
Index* multiples(Scratch&, Index count, Index stride);

// A matrix as a product's b: vector j of row k is at data[k * row_step + j * column_step].
template <class T>
struct Panels {
  const T* data;
  Index row_step, column_step;

  // The distance between packed panels of so many rows.
  static constexpr Index step_for(Index rows) { return odd_lines<T>(rows * kLanes<T>); }
  static constexpr Index size_for(Index rows, Index columns) { return ceil_div(columns, kLanes<T>) * step_for(rows); }
  static Panels packed(const T* data, Index rows) { return {data, kLanes<T>, step_for(rows)}; }

  Panels from(Index row, Index vector = 0) const {
    return {data + row * row_step + vector * column_step, row_step, column_step};
  }
  void set_as_b(Product<T>& product) const {
    product.b = data, product.b_depth = row_step, product.b_column = column_step;
  }
};

// Copies `count` elements, and fills their last vector up with zeros. `step` is from each vector to the next.
template <class T>
SW_INLINE void load_row(T* target, const T* row, Index count, Index step = kLanes<T>) {
  constexpr Index V = kLanes<T>;
  for (; count >= V; count -= V, row += V, target += step) store(target, load(row));
  if (count > 0) store(target, load_some(row, count, row + count));
}

// row[i] = source[i] * factor, for exactly `count` elements. `source` is readable to the end of its last vector.
template <class T>
SW_INLINE void store_row(T* row, const T* source, Index count, T factor = 1) {
  constexpr Index V = kLanes<T>;
  for (; count >= V; count -= V, row += V, source += V) store(row, load(source) * factor);
  if (count > 0) store_some(row, load(source) * factor, count);
}

// Packs a matrix whose rows are `pitch` apart.
template <class T>
Panels<T> pack_panels(T* packed, const T* matrix, Index pitch, Index rows, Index columns);

// The lanes of vectors[i] take element i of the first `count` rows, for i below `length`. Other lanes repeat the last.
template <class T>
void transpose_rows(T* vectors, const T* const* rows, Index count, Index length);

}  // namespace stridewise
