// Vectors of the width that this build was given, in compiler vector extensions.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "tuning.h"

#define SW_INLINE inline __attribute__((always_inline))
#define SW_LAMBDA __attribute__((always_inline))

// A loop that is unrolled whole, so that the arrays it indexes live in registers. It compiles much
// faster than `unroll`, which is for bodies that need the index as a constant expression.
#define SW_EACH(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); ++i)

namespace stridewise {

constexpr int kVectorBytes = STRIDEWISE_VECTOR_BYTES;
constexpr int kRegisters = STRIDEWISE_REGISTERS;

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
  typedef T unaligned __attribute__((vector_size(Bytes), aligned(1), may_alias));
};

template <class T, int Bytes = kVectorBytes>
using Vec = typename VectorOf<T, Bytes>::type;

template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);

// The integer as wide as T: a lane of a comparison's result, or of an index.
template <class T>
using IntLike = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

template <class T>
using Mask = Vec<IntLike<T>>;

template <int Count, class Body>
SW_INLINE void unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      SW_LAMBDA { (body(std::integral_constant<int, I>{}), ...); }(std::make_integer_sequence<int, Count>{});
}

// Calls `body` with `value`, which lies in [1, Most], as a compile-time constant.
template <int Most, class Body>
SW_INLINE void with_constant(Index value, Body&& body) {
  unroll<Most>([&](auto i) SW_LAMBDA {
    if (value == i + 1) body(std::integral_constant<int, i + 1>{});
  });
}

template <int Bytes = kVectorBytes, class T>
SW_INLINE Vec<T, Bytes> load(const T* source) {
  return *reinterpret_cast<const typename VectorOf<T, Bytes>::unaligned*>(source);
}

template <class T, class Vector>
SW_INLINE void store(T* target, Vector value) {
  *reinterpret_cast<typename VectorOf<T, sizeof(Vector)>::unaligned*>(target) = value;
}

template <class T>
SW_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // Subtracting zero is free; adding it is not, since it changes -0.
}

// Stops the compiler from loading a vector again for each instruction that reads it.
template <class Vector>
SW_INLINE Vector in_register(Vector value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

// Keeps the work on a vector, and every load, on its own side of this point.
template <class Vector>
SW_INLINE Vector pinned(Vector value) {
#ifdef __AVX2__
  asm volatile("" : "+v"(value) : : "memory");
#endif
  return value;
}

// An integer or a pointer that the compiler must keep as it is, and cannot derive from another.
template <class Value>
SW_INLINE Value opaque(Value value) {
  asm("" : "+r"(value));
  return value;
}

// Asks for the cache line so many bytes on from `base`, which need not belong to any array.
SW_INLINE void prefetch(const void* base, Index bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes));
}

// With `past_caches`, a store that does not first read its line. `target` must then be aligned to the
// vector, and the task must end with `finish_streaming`.
template <class T>
SW_INLINE void stream(T* target, Vec<T> value, [[maybe_unused]] bool past_caches) {
#if defined(__AVX2__) && !defined(STRIDEWISE_SANITIZE)
  if (past_caches) {
    asm volatile("vmovntps %1, %0" : "=m"(*reinterpret_cast<Vec<T>*>(target)) : "v"(value));
    return;
  }
#endif
  store(target, value);
}

inline void finish_streaming() {
#ifdef __AVX2__
  __builtin_ia32_sfence();
#endif
}

// Copies fewer elements than a vector holds, in pieces of fixed size.
template <class T>
SW_INLINE void copy_short(void* target, const void* source, Index count) {
  Index done = 0;
  unroll<4>([&](auto i) SW_LAMBDA {
    constexpr Index piece = kLanes<T> >> (i + 1);
    if (piece && (count & piece)) {
      std::memcpy(static_cast<T*>(target) + done, static_cast<const T*>(source) + done, piece * sizeof(T));
      done += piece;
    }
  });
}

// Loads `count` lanes. The others hold whatever follows them before `end`, or zero.
template <class T>
SW_INLINE Vec<T> load_some(const T* source, Index count, const T* end) {
  if (end - source >= kLanes<T>) return load(source);
  T lanes[kLanes<T>] = {};
  copy_short<T>(lanes, source, count);
  return load(lanes);
}

template <class T>
SW_INLINE void store_some(T* target, Vec<T> value, Index count) {
  if (count >= kLanes<T>) return store(target, value);
  T lanes[kLanes<T>];
  store(lanes, value);
  copy_short<T>(target, lanes, count);
}

// Covers `count` elements, which are at least a vector's worth. The last vector overlaps the one before it.
template <class T, class Body>
SW_INLINE void for_each_vector(Index count, Body&& body) {
  for (Index i = 0; i < count - kLanes<T>; i += kLanes<T>) body(i);
  body(count - kLanes<T>);
}

// A shuffle of two vectors; `Pick` maps each lane of the result to a lane of their concatenation.
template <int Lanes, auto Pick, class Vector>
SW_INLINE auto shuffle(Vector a, Vector b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) SW_LAMBDA {
#if __has_builtin(__builtin_shufflevector)
    return __builtin_shufflevector(a, b, Pick(I)...);
#else  // GCC 11, whose own shuffle cannot change a vector's length.
    using T = std::remove_cvref_t<decltype(a[0])>;
    constexpr int given = sizeof(Vector) / sizeof(T);
    if constexpr (Lanes == given)
      return __builtin_shuffle(a, b, decltype(a == b){Pick(I)...});
    else
      return Vec<T, Lanes * sizeof(T)>{(Pick(I) < given ? a : b)[Pick(I) % given]...};
#endif
  }(std::make_integer_sequence<int, Lanes>{});
}

template <class Vector>
SW_INLINE bool any(Vector mask) {
  std::uint64_t words[sizeof(Vector) / 8], all = 0;
  std::memcpy(words, &mask, sizeof(Vector));
  for (const std::uint64_t word : words) all |= word;
  return all != 0;
}

// `yes` in the lanes where `mask` is negative, and `no` in the others.
template <class Signs, class Vector>
SW_INLINE Vector select(Signs mask, Vector yes, Vector no) {
  return mask < 0 ? yes : no;
}

// These keep a NaN in `x`, and ignore one in `bound`.
template <class Vector>
SW_INLINE Vector at_least(Vector x, Vector bound) {
  return x < bound ? bound : x;
}
template <class Vector>
SW_INLINE Vector at_most(Vector x, Vector bound) {
  return bound < x ? bound : x;
}

template <class T>
SW_INLINE Vec<T> square_root(Vec<T> v) {
  T lanes[kLanes<T>];
  store(lanes, v);
  for (T& lane : lanes) lane = std::sqrt(lane);
  return load(lanes);
}

template <int First>
constexpr int lane_from(int lane) {
  return First + lane;
}

template <class T, int Bytes = kVectorBytes>
SW_INLINE T sum_lanes(Vec<T, Bytes> v) {
  constexpr int half = Bytes / sizeof(T) / 2;
  if constexpr (half == 1)
    return v[0] + v[1];
  else
    return sum_lanes<T, Bytes / 2>(shuffle<half, lane_from<0>>(v, v) + shuffle<half, lane_from<half>>(v, v));
}

// Notices an inf or a NaN among the vectors that it is shown.
template <class T>
struct FiniteCheck {
  Mask<T> seen = {};

  SW_INLINE void operator()(Vec<T> value) { seen |= Mask<T>(value - value); }
  bool passed() const { return !any(seen); }
};

constexpr Index ceil_div(Index n, Index divisor) { return n > 0 ? (n - 1) / divisor + 1 : -(-n / divisor); }
constexpr Index floor_div(Index n, Index divisor) { return -ceil_div(-n, divisor); }
constexpr Index round_up(Index n, Index unit) { return ceil_div(n, unit) * unit; }

// The size of equal pieces, of at most `most`, that cover `total`.
constexpr Index even_piece(Index total, Index most) {
  return total < 1 ? 1 : ceil_div(total, ceil_div(total, most < 1 ? 1 : most));
}

// Rounds a stride up to an odd number of cache lines, so that rows fall in different cache sets.
template <class T>
constexpr Index odd_lines(Index elements) {
  constexpr Index line = tuning::kCacheLineBytes / sizeof(T);
  return (ceil_div(elements, line) | 1) * line;
}

// Calls `body` with a float or a double, as `element` says.
template <class Body>
auto with_float(Element element, Body&& body) {
  return element == Element::float32 ? body(float{}) : body(double{});
}

}  // namespace stridewise
