#include "ranks/ordinals.h"

#include <stdexcept>

namespace stridewise::ranks {
namespace {

// A cell's place in the low half, and above it the leading bits of its key.
using Item = std::uint64_t;

constexpr int kMostDigits = 3;

void sort_by_digits(Item* items, Item* spare, Index count, int digits) {
  std::uint32_t starts[kMostDigits][256] = {};
  for (const Item item : std::span(items, count)) {
    SW_EACH(d, kMostDigits) if (d < digits) ++starts[d][item >> (32 + 8 * d) & 255];
  }
  Item *from = items, *to = spare;
  for (int d = 0; d < digits; ++d) {
    std::uint32_t *const start = starts[d], total = 0;
    for (int digit = 0; digit < 256; ++digit) total += std::exchange(start[digit], total);
    const auto* const digit = reinterpret_cast<const std::uint8_t*>(from) + 4 + d;
    for (Index i = 0; i < count; ++i) to[start[digit[8 * i]]++] = from[i];
    std::swap(from, to);
  }
  if (from != items) std::copy_n(from, count, items);
}

// A radix sort on the leading bits in which the keys differ. The few runs that tie on those are sorted in their turn.
template <class Key>
void sort_items(const Key* keys, Item* items, Item* spare, Index count) {
  const auto key = [&](Item item) SW_LAMBDA { return keys[std::uint32_t(item)]; };
  if (count <= 40) {
    for (Index i = 1; i < count; ++i)
      for (Index j = i; j > 0 && key(items[j]) < key(items[j - 1]); --j) std::swap(items[j], items[j - 1]);
    return;
  }
  Key least = key(items[0]), most = least;
  for (const Item item : std::span(items, count)) least = smaller(least, key(item)), most = larger(most, key(item));
  const int bits = std::bit_width(std::uint64_t(most) - std::uint64_t(least));
  const int digits = std::min<int>(ceil_div(bits, 8), count < 256 ? 2 : kMostDigits);
  const int shift = std::max(0, bits - 8 * digits);
  for (Item& item : std::span(items, count))
    item = (std::uint64_t(key(item)) - std::uint64_t(least)) >> shift << 32 | std::uint32_t(item);
  sort_by_digits(items, spare, count, digits);
  for (Index begin = 0, end; shift && begin < count; begin = end) {
    for (end = begin + 1; end < count && items[end] >> 32 == items[begin] >> 32;) ++end;
    if (end - begin > 1) sort_items(keys, items + begin, spare, end - begin);
  }
}

}  // namespace

std::span<const std::uint32_t> sorted_cells(const Tiling& tiling, const Tile& tile, Scratch& scratch) {
  if (tile.size >= Index(1) << 31) throw std::length_error("the window is too large for a rank filter");
  const Index length = tile.width + tiling.axes.back().reach(), count = length * std::ssize(tile.staged_rows);
  Item *const items = scratch.take<Item>(count), *const spare = scratch.take<Item>(count), *next = items;
  for (const Index at : tile.staged_rows)
    for (Index i = 0; i < length; ++i) *next++ = at + i;
  with_key(tiling.bytes, [&]<class Key>(Key) { sort_items(tile.keys<Key>(), items, spare, count); });
  std::uint32_t* const cells = scratch.take<std::uint32_t>(count);
  std::copy_n(items, count, cells);
  return {cells, std::size_t(count)};
}

void deliver_chosen(const Tiling& tiling, const Tile& tile, const std::uint32_t* chosen) {
  with_key(tiling.bytes, [&]<class Key>(Key) {
    const Key* const keys = tile.keys<Key>();
    for (const Row& row : tile.rows) {
      Key* const result = tile.target<Key>(row.y, 1);
      for (Index i = 0, width = tile.width, at = row.at; i < width; ++i) result[i] = keys[chosen[at + i]];
      tile.deliver(result, row.y);
    }
  });
}

}  // namespace stridewise::ranks
