// Every element type as one of four integer keys that sort as its values do, so that one kernel serves each width.
#pragma once

#include "simd.h"

namespace stridewise::ranks {

// Calls `body` with the key of so many bytes. These are the types that most instruction sets compare directly.
template <class Body>
auto with_key(Index bytes, Body&& body) {
  if (bytes == 1) return body(std::uint8_t{});
  if (bytes == 2) return body(std::uint16_t{});
  return bytes == 4 ? body(std::int32_t{}) : body(std::int64_t{});
}

template <class Vector>
SW_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}
template <class Vector>
SW_INLINE Vector smaller(Vector a, Vector b) {
  return a < b ? a : b;
}

// A one-to-one map from an element's bits to a key's. The default keeps them.
struct KeyCode {
  std::uint64_t if_negative = 0;  // Flipped where the top bit is set, since negative floats count downwards.
  std::uint64_t flipped = 0;
  std::uint64_t rotation = 0;  // Then subtracted, which takes the NaNs below -inf round to the top.

  bool keeps_bits() const { return !(if_negative | flipped | rotation); }

  // `count` is at least a vector's worth.
  void encode(void* elements, Index count, Index bytes) const;
  void decode(void* keys, Index count, Index bytes) const;
  std::uint64_t key_of(std::uint64_t bits, Index bytes) const;
};

// Keys that rise with the values, or with `descending` fall. NaN has the highest keys either way.
KeyCode ordered_keys(Element, bool descending);

constexpr std::uint64_t sign_bit(Element element) { return std::uint64_t(1) << (8 * size_of(element) - 1); }

}  // namespace stridewise::ranks
