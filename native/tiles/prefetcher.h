// Cache lines that a task will soon move, asked for a few at a time while it multiplies. Otherwise the
// memory would rest during the arithmetic, and the multipliers during the staging.
#pragma once

#include "runtime/memory.h"
#include "simd.h"

namespace stridewise {

// As `prefetch`, but only as far as L2, which can wait for several times as many lines at once.
SW_INLINE void prefetch_far(const void* base, Index bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes), 0, 2);
}

// The same for so many vectors in a row.
template <int Count>
SW_INLINE void prefetch_vectors(const void* base, Index bytes) {
  SW_EACH(line, (Count * kVectorBytes + 63) / 64) prefetch_far(base, bytes + 64 * line);
}

// A stream that is fetched a step at a time.
struct Ahead {
  const void* base;
  Index step, offset = 0;  // In bytes.

  SW_INLINE void fetch() { prefetch(base, offset), offset += step; }
  SW_INLINE void fetch_far() { prefetch_far(base, offset), offset += step; }
};

class Prefetcher {
 public:
  explicit Prefetcher(Scratch& scratch) : lines_(scratch.take<Index>(kCapacity + kLanes<Index>)) {}

  void clear() { next_ = end_ = lines_; }

  // Adds the runs that `list` passes to its argument, as (first, bytes), and then the same in
  // the planes that follow, `distance` bytes apart.
  template <class List>
  SW_INLINE void add(Index planes, Index distance, List&& list) {
    Index *const plane = end_, *end = end_, *const limit = lines_ + kCapacity;
    list([&](const void* first, Index bytes) SW_LAMBDA {
      Index address = reinterpret_cast<std::intptr_t>(first);
      const Index last = address + bytes - 1;
      for (; address < last && end < limit - 1; address += 64) *end++ = address;
      if (end < limit) *end++ = last;
    });
    const Index lines = end - plane;
    for (Index p = 1; p < planes && lines <= limit - end; ++p, end += lines)
      for (Index i = 0; i < lines; i += kLanes<Index>) store(end + i, load(plane + i) + p * distance);
    end_ = end;
  }

  // Shares the lines out over about so many calls of `fetch_some`.
  void spread_over(Index calls) { share_ = std::min(ceil_div(end_ - next_, std::max<Index>(calls, 1)), kMostAtOnce); }

  SW_INLINE void fetch_some() {
    Index *line = next_, *const past = line + std::min<Index>(share_, end_ - line);
    for (; line != past; ++line) __builtin_prefetch(reinterpret_cast<const void*>(*line), 0, 2);
    next_ = past;
  }

 private:
  static inline const Index kCapacity = tuning::staging::prefetch_bytes() / tuning::kCacheLineBytes;
  static constexpr Index kMostAtOnce = tuning::staging::kPrefetchLines;

  Index *lines_, *next_ = lines_, *end_ = lines_;
  Index share_ = 0;
};

}  // namespace stridewise
