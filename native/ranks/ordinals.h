// A tile's keys as their places in its sorted order. The methods for large windows count those, whatever the type.
#pragma once

#include <bit>

#include "ranks/tiling.h"

namespace stridewise::ranks {

// The places of all the staged keys, from the lowest key to the highest.
std::span<const std::uint32_t> sorted_cells(const Tiling&, const Tile&, Scratch&);

// Writes the results of a tile. `chosen` has the place of each one's key, at the place of its window's first tap.
void deliver_chosen(const Tiling&, const Tile&, const std::uint32_t* chosen);

// The top bit of each of 32 bytes.
SW_INLINE std::uint64_t top_bits(const void* bytes) {
#ifdef __AVX2__
  return std::uint32_t(__builtin_ia32_pmovmskb256(load<32>(static_cast<const char*>(bytes))));
#else
  std::uint64_t words[4], bits = 0;
  std::memcpy(words, bytes, 32);
  SW_EACH(w, 4) bits |= ((words[w] & 0x8080808080808080) * 0x0002040810204081 >> 56) << 8 * w;
  return bits;
#endif
}

// The place of the set bit that has `lower` others below it.
SW_INLINE Index nth_set_bit(std::uint64_t bits, Index lower) {
  Index place = 0;
  SW_EACH(level, 6) {
    const Index half = 32 >> level, count = std::popcount(bits >> place & ((std::uint64_t(1) << half) - 1));
    const Index is_above = -Index(lower >= count);  // A mask, since a branch here could not be predicted.
    place += half & is_above, lower -= count & is_above;
  }
  return place;
}

}  // namespace stridewise::ranks
