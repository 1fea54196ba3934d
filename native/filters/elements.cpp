#include "filters/elements.h"

#include "simd.h"

namespace stridewise {
namespace {

// Elements that pass through the stack at once.
constexpr Index kPiece = 512;

// Compilers vectorise a loop of fixed length, with the best widening and narrowing instructions that they have.
template <class From, class To, class Convert>
SW_INLINE void map_run(const void* __restrict from, void* __restrict to, Index count, Convert convert) {
  typedef From Source __attribute__((aligned(1), may_alias));
  typedef To Target __attribute__((aligned(1), may_alias));
  const Source* source = static_cast<const Source*>(from);
  Target* target = static_cast<Target*>(to);
  constexpr Index block = kVectorBytes / std::min(sizeof(From), sizeof(To));
  if (count < block) {
    for (Index i = 0; i < count; ++i) target[i] = convert(source[i]);
    return;
  }
  for (Index next = 0; next < count; next += block) {
    const Index first = std::min(next, count - block);
    for (Index i = 0; i < block; ++i) target[first + i] = convert(source[first + i]);
  }
}

template <class From, class To>
__attribute__((noinline)) void cast_run(const void* __restrict from, void* __restrict to, Index count) {
  map_run<From, To>(from, to, count, [](From value) SW_LAMBDA { return To(value); });
}

void widen_run(Element element, const void* from, Word* to, Index count) {
  if (size_of(element) == 2) return void(std::memcpy(to, from, 2 * count));
  (element == Element::int8 ? cast_run<std::int8_t, Word> : cast_run<std::uint8_t, Word>)(from, to, count);
}

template <class T>
void widen_run(Element element, const void* from, T* to, Index count) {
  switch (element) {
    case Element::boolean:
    case Element::uint8: return cast_run<std::uint8_t, T>(from, to, count);
    case Element::int8: return cast_run<std::int8_t, T>(from, to, count);
    case Element::uint16: return cast_run<std::uint16_t, T>(from, to, count);
    case Element::int16: return cast_run<std::int16_t, T>(from, to, count);
    case Element::uint32: return cast_run<std::uint32_t, T>(from, to, count);
    case Element::int32: return cast_run<std::int32_t, T>(from, to, count);
    case Element::uint64: return cast_run<std::uint64_t, T>(from, to, count);
    case Element::int64: return cast_run<std::int64_t, T>(from, to, count);
    case Element::float32: return cast_run<float, T>(from, to, count);
    case Element::float64: return cast_run<double, T>(from, to, count);
    default:
      float singles[kPiece];
      convert_halves(from, element, singles, Element::float32, count);
      cast_run<float, T>(singles, to, count);
  }
}

// What does not fit gives the least int32, as x86 does by itself, and so 0 in a narrower type.
template <class T>
void truncate_to_int32(const T* from, std::int32_t* to, Index count, T nudge) {
  using Whole = Vec<std::int32_t, 4 * kLanes<T>>;
  for (Index i = 0; i < count; i += kLanes<T>) {
    Vec<T> value = load_some(from + i, count - i, from + count);
    if constexpr (sizeof(T) == 4) {
      value += value * nudge;
    } else {
      value += at_most(at_least(value * nudge, splat(-0.25)), splat(0.25));
      value = ((value > -0x1p31) & (value < 0x1p31)) ? value : splat(-0x1p31);
    }
    store(to + i, __builtin_convertvector(value, Whole));
  }
}

std::uint64_t truncate_to_64_bits(double value, double nudge) {
  value += std::clamp(value * nudge, -0.25, 0.25);
  if (value > -0x1p63 && value < 0x1p63) return std::int64_t(value);
  return value > 0 && value < 0x1p64 ? std::uint64_t(value) : std::uint64_t(1) << 63;
}

void narrow_run(Element element, const Word* from, void* to, Index count, Word) {
  size_of(element) == 2 ? void(std::memcpy(to, from, 2 * count)) : cast_run<Word, std::uint8_t>(from, to, count);
}

template <class T>
void narrow_run(Element element, const T* __restrict from, void* __restrict to, Index count, T nudge) {
  if (element == Element::float64) return cast_run<T, double>(from, to, count);
  if (element == Element::float32) return cast_run<T, float>(from, to, count);
  if (is_float(element)) {
    float singles[kPiece];
    cast_run<T, float>(from, singles, count);
    return convert_halves(singles, Element::float32, to, element, count);
  }
  if (size_of(element) == 8 || element == Element::uint32) {
    std::uint64_t wholes[kPiece];
    for (Index i = 0; i < count; ++i) wholes[i] = truncate_to_64_bits(from[i], nudge);
    if (element == Element::uint32) return cast_run<std::uint64_t, std::uint32_t>(wholes, to, count);
    return void(std::memcpy(to, wholes, 8 * count));
  }
  // A float holds only values that are known to be small.
  if (sizeof(T) == 4 && size_of(element) <= 2 && element != Element::boolean) {
    const auto whole = [nudge](T value) SW_LAMBDA { return std::int32_t(value + value * nudge); };
    if (size_of(element) == 1) return map_run<T, std::uint8_t>(from, to, count, whole);
    return map_run<T, std::uint16_t>(from, to, count, whole);
  }
  std::int32_t wholes[kPiece];
  truncate_to_int32(from, wholes, count, nudge);
  if (element == Element::int32) return void(std::memcpy(to, wholes, 4 * count));
  if (size_of(element) == 2) return cast_run<std::int32_t, std::uint16_t>(wholes, to, count);
  if (element == Element::boolean)
    for (Index i = 0; i < count; ++i) wholes[i] = (wholes[i] & 0xff) != 0;
  cast_run<std::int32_t, std::uint8_t>(wholes, to, count);
}

}  // namespace

RowFormat::RowFormat(const ArrayView& array, Index step, std::vector<Index> cell_offsets)
    : element(array.element), swapped(array.swapped), step(step), offsets(std::move(cell_offsets)) {
  is_packed = !swapped && step == std::ssize(offsets) * size_of(element);
  for (Index i = 0; i < std::ssize(offsets); ++i) is_packed &= offsets[i] == i * size_of(element);
}

template <class T>
void read_cells(const RowFormat& format, const char* from, Index cells, T* to) {
  const Index depth = std::ssize(format.offsets), size = size_of(format.element);
  if (format.is_packed && format.element == kElement<T>) return void(std::memcpy(to, from, cells * depth * size));
  const Index piece = depth == 1 ? kPiece : kPiece / depth;
  for (Index done = 0; done < cells; done += piece, from += piece * format.step) {
    const Index count = std::min(piece, cells - done);
    alignas(64) char packed[kPiece * 8];
    for (Index i = 0; i < depth && !format.is_packed; ++i)
      copy_elements(from + format.offsets[i], format.step, packed + i * size, depth * size, count, size,
                    format.swapped);
    widen_run(format.element, format.is_packed ? from : packed, to + done * depth, count * depth);
  }
}

template <class T>
void write_cells(const RowFormat& format, const T* from, Index cells, char* to, T nudge) {
  const Index depth = std::ssize(format.offsets), size = size_of(format.element);
  const Index piece = depth == 1 ? kPiece : kPiece / depth;
  for (Index done = 0; done < cells; done += piece, to += piece * format.step) {
    const Index count = std::min(piece, cells - done);
    alignas(64) char packed[kPiece * 8];
    narrow_run(format.element, from + done * depth, format.is_packed ? to : packed, count * depth, nudge);
    for (Index i = 0; i < depth && !format.is_packed; ++i)
      copy_elements(packed + i * size, depth * size, to + format.offsets[i], format.step, count, size, format.swapped);
  }
}

void truncate_to(Element element, double* values, Index count, double nudge) {
  if (element == Element::boolean) element = Element::uint8;
  for (Index done = 0; done < count; done += kPiece) {
    alignas(64) char wholes[kPiece * 8];
    narrow_run(element, values + done, wholes, std::min(kPiece, count - done), nudge);
    widen_run(element, wholes, values + done, std::min(kPiece, count - done));
  }
}

template void read_cells(const RowFormat&, const char*, Index, Word*);
template void read_cells(const RowFormat&, const char*, Index, float*);
template void read_cells(const RowFormat&, const char*, Index, double*);
template void write_cells(const RowFormat&, const Word*, Index, char*, Word);
template void write_cells(const RowFormat&, const float*, Index, char*, float);
template void write_cells(const RowFormat&, const double*, Index, char*, double);

}  // namespace stridewise
