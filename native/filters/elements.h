// Runs of elements of any type, to and from the type in which a filter computes: float, double or `Word`.
#pragma once

#include "filters/array.h"

namespace stridewise {

constexpr bool is_float(Element element) {
  return element == Element::float16 || element == Element::bfloat16 || element == Element::float32 ||
         element == Element::float64;
}

// Sums of narrow integers wrap round in it, as the result does.
using Word = std::uint16_t;

template <class T>
constexpr Element kElement = sizeof(T) == 2 ? Element::uint16 : sizeof(T) == 4 ? Element::float32 : Element::float64;

template <class T>
constexpr bool kIsWord = std::is_same_v<T, Word>;

template <class T>
T number_as(double value) {
  return kIsWord<T> ? T(std::int64_t(value)) : T(value);
}

// How elements of an array lie along a row: `depth` of them in each cell, at `offsets` bytes from the cell's start.
struct RowFormat {
  Element element;
  bool swapped;
  Index step;  // Bytes from one cell to the next.
  std::vector<Index> offsets;
  bool is_packed;  // Whether they follow one another in the processor's byte order.

  RowFormat() = default;
  RowFormat(const ArrayView&, Index step, std::vector<Index> offsets);
};

template <class T>
void read_cells(const RowFormat&, const char* from, Index cells, T* to);

// Integers are truncated, after each value has grown by the fraction `nudge`: a sum that rounding left just below a
// whole number then gives that number.
template <class T>
void write_cells(const RowFormat&, const T* from, Index cells, char* to, T nudge);

// Replaces values by what an array of integers would hold of them.
void truncate_to(Element, double* values, Index count, double nudge);

}  // namespace stridewise
