// The step of an integer product: each 32-bit lane adds the dot product of the small integers packed in it.
// No step saturates, so all of them give the same sums.
#pragma once

#include "simd.h"

namespace stridewise {

using Ints = Vec<std::int32_t>;

enum class Dot {
  none,         // A product of floats.
  bytes,        // Four 8-bit inputs by four signed 8-bit weights.
  pairs,        // Two signed 16-bit inputs by two such weights.
  fused_pairs,  // The same in one instruction, which x86 has wherever it has one for bytes.
};

constexpr Index terms_of(Dot dot) { return dot == Dot::bytes ? 4 : 2; }

#ifdef __aarch64__
constexpr bool kDotTakesSignedBytes = true;
#else
constexpr bool kDotTakesSignedBytes = false;
#endif

#ifdef __AVX2__
constexpr bool kHasFusedPairs = true;
#else
constexpr bool kHasFusedPairs = false;
#endif

// Whether the processor has an instruction for `Dot::bytes`.
bool has_byte_dot();

// Whether this build can run `Dot::bytes` here, if only through the plain twin.
inline bool can_dot_bytes() {
#if defined(__AVX2__) || defined(__aarch64__)
  return has_byte_dot();
#else
  return true;
#endif
}

// The plain twin of every instruction below.
template <Dot Kind>
SW_INLINE Ints plain_dot(Ints sum, Ints inputs, Ints weights) {
  using Bits = Vec<std::uint32_t>;
  constexpr int terms = terms_of(Kind), width = 32 / terms;
  Bits total = Bits(sum);
  SW_EACH(i, terms) {
    const Bits x = Bits(inputs) << (i * width), w = Bits(weights) << (i * width);
    const bool is_signed = Kind != Dot::bytes || kDotTakesSignedBytes;
    total += (is_signed ? Bits(Ints(x) >> (32 - width)) : x >> (32 - width)) * Bits(Ints(w) >> (32 - width));
  }
  return Ints(total);
}

// In assembly, since the build's flags must not let the compiler use these instructions anywhere else.
template <Dot Kind>
SW_INLINE void add_dot(Ints& sum, Ints inputs, Ints weights) {
#if defined(__AVX2__)
  if constexpr (Kind == Dot::pairs) {
    Ints products;
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(inputs), "v"(weights));
  } else if constexpr (Kind == Dot::fused_pairs && kVectorBytes == 64) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  } else if constexpr (Kind == Dot::fused_pairs) {
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
  } else if constexpr (kVectorBytes == 64) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  } else {
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
  }
#elif defined(__aarch64__)
  if constexpr (Kind == Dot::bytes)
    asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(inputs), "w"(weights));
  else
    sum = plain_dot<Kind>(sum, inputs, weights);
#else
  sum = plain_dot<Kind>(sum, inputs, weights);
#endif
}

}  // namespace stridewise
