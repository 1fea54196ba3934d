// Moving between rows in memory and the lanes of vectors.
//
// Loads and stores of 16 bytes do the exchange between the blocks of a vector, which leaves only
// cheap shuffles within blocks, and lets rows be as short as four floats.
#pragma once

#include "simd.h"

namespace stridewise {

template <class T>
constexpr int kBlock = 16 / sizeof(T);

// Interleaves runs of `Run` lanes from the low or high half of each block of two vectors.
template <class T, int Run, int High>
constexpr int zip_lane(int lane) {
  constexpr int block = kBlock<T>;
  const int run = lane % block / Run;
  return lane / block * block + High * block / 2 + run / 2 * Run + lane % Run + run % 2 * int(kLanes<T>);
}

template <class T, int Run, int High>
SW_INLINE Vec<T> zip(Vec<T> a, Vec<T> b) {
  return shuffle<kLanes<T>, zip_lane<T, Run, High>>(a, b);
}

template <class T>
SW_INLINE void transpose_blocks(Vec<T> (&v)[kBlock<T>]) {
  const Vec<T> low = zip<T, 1, 0>(v[0], v[1]), high = zip<T, 1, 1>(v[0], v[1]);
  if constexpr (kBlock<T> == 2) {
    v[0] = low, v[1] = high;
  } else {
    const Vec<T> low2 = zip<T, 1, 0>(v[2], v[3]), high2 = zip<T, 1, 1>(v[2], v[3]);
    v[0] = zip<T, 2, 0>(low, low2), v[1] = zip<T, 2, 1>(low, low2);
    v[2] = zip<T, 2, 0>(high, high2), v[3] = zip<T, 2, 1>(high, high2);
  }
}

template <int Parity>
constexpr int alternate_lane(int lane) {
  return 2 * lane + Parity;
}

template <int Lanes>
constexpr int staggered_lane(int lane) {
  return 2 * lane + (2 * lane >= Lanes);
}

// Elements 0, 2, 4 and so on. Nothing past the last of them is read.
template <class T>
SW_INLINE Vec<T> load_alternate(const T* source) {
  constexpr int V = kLanes<T>;
  return shuffle<V, staggered_lane<V>>(load(source), load(source + V - 1));
}

template <int Lanes, int Half>
constexpr int woven_lane(int lane) {
  return Half * Lanes / 2 + lane / 2 + lane % 2 * Lanes;
}

// Stores the lanes of two vectors in turn.
template <class T>
SW_INLINE void store_woven(T* target, Vec<T> even, Vec<T> odd) {
  constexpr int V = kLanes<T>;
  store(target, shuffle<V, woven_lane<V, 0>>(even, odd)), store(target + V, shuffle<V, woven_lane<V, 1>>(even, odd));
}

// A vector whose blocks come from rows `First`, `First + kBlock` and so on.
template <class T, int Bytes, int First>
SW_INLINE Vec<T, Bytes> load_blocks(const T* const* rows, Index at) {
  if constexpr (Bytes == 16) {
    return load<16>(rows[First] + at);
  } else {
    constexpr int half = Bytes / 2 / sizeof(T);
    return shuffle<2 * half, lane_from<0>>(load_blocks<T, Bytes / 2, First>(rows, at),
                                           load_blocks<T, Bytes / 2, First + half>(rows, at));
  }
}

// Lane l of the vector at `vectors + i * stride` takes rows[l][offset + i * step], for i below `count`.
// Every row is readable for `slack` elements past those.
template <class T>
SW_INLINE void rows_to_lanes(const T* const* rows, Index offset, Index step, Index count, Index slack, T* vectors,
                             Index stride) {
  constexpr int B = kBlock<T>;
  const auto move = [&](Index i, Index kept) SW_LAMBDA {
    Vec<T> v[B];
    unroll<B>([&](auto j) SW_LAMBDA { v[j] = load_blocks<T, kVectorBytes, j>(rows, offset + i); });
    transpose_blocks<T>(v);
    unroll<B>([&](auto j) SW_LAMBDA {
      if (j < kept) store(vectors + (i + j) * stride, v[j]);
    });
  };
  if (step != 1 || count + slack < B) {
    Index i = 0;
    // At a step of 2, transposing every cell and keeping half is still faster than gathering.
    for (; step == 2 && i + B / 2 < count; i += B / 2) {
      Vec<T> v[B];
      unroll<B>([&](auto j) SW_LAMBDA { v[j] = load_blocks<T, kVectorBytes, j>(rows, offset + 2 * i); });
      transpose_blocks<T>(v);
      SW_EACH(j, B / 2) store(vectors + (i + j) * stride, v[2 * j]);
    }
    for (; i < count; ++i) {
      Vec<T> v;
      unroll<kLanes<T>>([&](auto l) SW_LAMBDA { v[int(l)] = rows[l][offset + i * step]; });
      store(vectors + i * stride, v);
    }
  } else if (count < B) {
    move(0, count);
  } else {
    for (Index i = 0; i < count - B; i += B) move(i, B);
    move(count - B, B);
  }
}

// The inverse, for the first `lanes` rows.
template <class T>
SW_INLINE void lanes_to_rows(const T* vectors, Index stride, Index count, T* const* rows, Index lanes, Index offset,
                             Index step) {
  constexpr int B = kBlock<T>;
  if (step != 1 || count < B) {
    for (Index l = 0; l < lanes; ++l)
      for (Index i = 0; i < count; ++i) std::memcpy(rows[l] + offset + i * step, vectors + i * stride + l, sizeof(T));
    return;
  }
  if (count >= kLanes<T>) {
    // A few rows at a time, each in whole vectors: the fewest stores, and the fewest streams of them.
    const T* cells[kLanes<T>];
    SW_EACH(i, kLanes<T>) cells[i] = vectors + i * stride;
    for (Index first = 0; first < lanes; first += B) {
      T* targets[B];
      SW_EACH(j, B) targets[j] = rows[first + j < lanes ? first + j : first] + offset;
      for (Index next = 0; next < count; next += kLanes<T>) {
        const Index i = next < count - kLanes<T> ? next : count - kLanes<T>;
        Vec<T> v[B];
        unroll<B>([&](auto j) SW_LAMBDA { v[j] = load_blocks<T, kVectorBytes, j>(cells, i * stride + first); });
        transpose_blocks<T>(v);
        // Surplus lanes land on the first row, which is stored last.
        SW_EACH(j, B) store(targets[B - 1 - j] + i, v[B - 1 - j]);
      }
    }
    return;
  }
  const auto move = [&](Index i) SW_LAMBDA {
    Vec<T> v[B];
    unroll<B>([&](auto j) SW_LAMBDA { v[j] = load(vectors + (i + j) * stride); });
    transpose_blocks<T>(v);
    unroll<kLanes<T>>([&](auto l) SW_LAMBDA {
      if (l < lanes) store(rows[l] + offset + i, shuffle<B, lane_from<l / B * B>>(v[l % B], v[l % B]));
    });
  };
  for (Index i = 0; i < count - B; i += B) move(i);
  move(count - B);
}

// Rows a constant distance apart. Lanes past `lanes` repeat the last row, so that loads stay in bounds.
template <class T>
struct EvenRows {
  T* rows[kLanes<T>];

  SW_INLINE EvenRows(T* first, Index distance, Index lanes) {
    for (Index l = 0; l < kLanes<T>; ++l) rows[l] = first + (l < lanes ? l : lanes - 1) * distance;
  }
  const T* last() const { return rows[kLanes<T> - 1]; }
};

}  // namespace stridewise
