// Reading an array as the user has it: of any element type, byte order, strides and alignment, and past its ends.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernel.h"

namespace stridewise {

struct ArrayView {
  char* data;
  Element element;
  bool swapped;                       // Whether its byte order is not the processor's.
  std::vector<Index> shape, strides;  // The strides are in bytes.
};

// What lies past the ends of a b c d, by the names of `numpy.pad`.
enum class Border {
  constant,   // k k | a b c d | k k
  edge,       // a a | a b c d | d d
  symmetric,  // b a | a b c d | d c
  reflect,    // c b | a b c d | c b
  wrap,       // c d | a b c d | a b
};

// The cell that position `i` copies on an axis of `size` cells, however far outside it lies, or -1 for the constant.
inline Index source_cell(Index i, Index size, Border border) {
  if (i >= 0 && i < size) return i;
  if (border == Border::constant) return -1;
  if (border == Border::edge || size == 1) return i < 0 ? 0 : size - 1;
  const Index period = border == Border::wrap ? size : border == Border::symmetric ? 2 * size : 2 * size - 2;
  if (i < -period || i >= period) i %= period;
  if (i < 0) i += period;
  return i < size ? i : period - i - (border == Border::symmetric);
}

// Fills `row` with `count` positions of an axis, from `first` on. `read(cell, count, target)` gives a run of cells.
template <class T, class Read>
void extend_row(Index size, Border border, T constant, Index first, Index count, T* row, Read&& read) {
  const Index end = first + count;
  const Index inside = std::clamp<Index>(0, first, end), outside = std::clamp(size, inside, end);
  if (inside < outside) read(inside, outside - inside, row + (inside - first));
  for (Index i = first; i < end; ++i) {
    if (i == inside) i = outside;
    if (i == end) break;
    const Index cell = source_cell(i, size, border);
    if (cell < 0)
      row[i - first] = constant;
    else if (cell >= inside && cell < outside)
      row[i - first] = row[cell - first];
    else
      read(cell, 1, row + (i - first));
  }
}

template <class Word>
void copy_words(const char* from, Index from_step, char* to, Index to_step, Index count, bool swap) {
  for (Index i = 0; i < count; ++i) {
    Word word;
    std::memcpy(&word, from + i * from_step, sizeof word);
    if (swap) word = Word(__builtin_bswap64(word) >> (64 - 8 * sizeof word));
    std::memcpy(to + i * to_step, &word, sizeof word);
  }
}

// Copies `count` elements of `size` bytes, which lie so many bytes apart. With `swap`, each one's bytes are reversed.
inline void copy_elements(const void* from, Index from_step, void* to, Index to_step, Index count, Index size,
                          bool swap) {
  if (from_step == size && to_step == size && !swap) return void(std::memcpy(to, from, count * size));
  const auto copy = size == 1   ? copy_words<std::uint8_t>
                    : size == 2 ? copy_words<std::uint16_t>
                    : size == 4 ? copy_words<std::uint32_t>
                                : copy_words<std::uint64_t>;
  copy(static_cast<const char*>(from), from_step, static_cast<char*>(to), to_step, count, swap);
}

// Stages part of the row along the last axis that starts at `start`. T is as wide as the array's elements.
template <class T>
void gather_row(const ArrayView& array, const char* start, Border border, T constant, Index first, Index count,
                T* row) {
  const Index step = array.strides.back();
  extend_row(array.shape.back(), border, constant, first, count, row, [&](Index cell, Index cells, T* target) {
    copy_elements(start + cell * step, step, target, sizeof(T), cells, sizeof(T), array.swapped);
  });
}

}  // namespace stridewise
