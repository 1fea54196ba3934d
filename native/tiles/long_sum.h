// Keeps a sum of any length from drifting. A block of it is summed in registers, a few dozen blocks
// in the array of sums, and those in float64.
#pragma once

#include "simd.h"

namespace stridewise {

// Adds a vector of sums to their totals.
template <class T>
SW_INLINE void add_to_totals(double* totals, const T* sums) {
  constexpr int kBytes = kLanes<T> * sizeof(double);
  store(totals, load<kBytes>(totals) + __builtin_convertvector(load(sums), Vec<double, kBytes>));
}

template <class T>
SW_INLINE void take_totals(T* sums, const double* totals) {
  store(sums, __builtin_convertvector(load<kLanes<T> * sizeof(double)>(totals), Vec<T>));
}

template <class T>
class LongSum {
 public:
  explicit LongSum(Index blocks) : blocks_(blocks) {}

  // Call it before each block. It says whether that block adds to the sums, or else replaces them.
  // The last block always leaves the whole sum. `each(visit)` calls `visit(T*)` for every vector of sums.
  template <class Each>
  SW_INLINE bool accumulates(Index block, Each&& each) {
    const bool is_last = block + 1 == blocks_;
    if constexpr (std::is_integral_v<T>) return block > 0;
    if (block < kBlocksInArray || (block % kBlocksInArray && !is_last)) return block > 0;
    carry(each, is_last);
    return is_last;
  }

  // The same for sums that lie together.
  SW_INLINE bool accumulates(Index block, T* sums, Index count) {
    return accumulates(block, [=](auto&& visit) {
      for (Index i = 0; i < count; i += V) visit(sums + i);
    });
  }

 private:
  static constexpr Index V = kLanes<T>, kBlocksInArray = 32;

  template <class Each>
  __attribute__((noinline)) void carry(Each&& each, bool gives_back) {
    Index at = 0;
    if (totals_.empty()) each([&](T*) { at += V; }), totals_.resize(std::exchange(at, 0));
    each([&](T* sums) { add_to_totals(&totals_[at], sums), at += V; });
    if (!gives_back) return;
    at = 0;
    each([&](T* sums) { take_totals(sums, &totals_[at]), at += V; });
  }

  Index blocks_;
  std::vector<double> totals_;
};

}  // namespace stridewise
