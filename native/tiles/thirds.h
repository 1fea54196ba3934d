// A float32 as the exact sum of three bfloat16, in the pairs that the matrix unit takes.
#pragma once

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "simd.h"

namespace stridewise {

// The first `count` lanes, and zeros. Nothing past them is read.
SW_INLINE Vec<float> load_first(const float* source, Index count) {
#ifdef __AVX512F__
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), source);
#else
  return load_some(source, count, source + count);
#endif
}

SW_INLINE bool is_finite(Vec<float> x) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(x - x, x - x, _CMP_UNORD_Q) == 0;
#else
  return !any(Mask<float>(x - x));
#endif
}

// The upper halves of the lanes of x and y, side by side in each lane.
SW_INLINE Vec<std::uint32_t> upper_halves(Vec<std::uint32_t> x, Vec<std::uint32_t> y) {
#ifdef __AVX512F__
  const __m512i bytes = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  return Vec<std::uint32_t>(_mm512_mask_shuffle_epi8(__m512i(y), 0x3333333333333333, __m512i(x), bytes));
#else
  return x >> 16 | y >> 16 << 16;
#endif
}

// Stores the large, middle and small thirds `apart`. The large one is rounded, so that the others have either sign and
// what a product leaves out does not add up. An infinity has thirds that are NaN.
SW_INLINE void store_thirds(float* target, Index apart, Vec<float> x, Vec<float> y) {
  using Words = Vec<std::uint32_t>;
  SW_EACH(third, 3) {
    const std::uint32_t half = third ? 0 : 0x8000;
    const Words u = Words(x) + half, v = Words(y) + half;
    store(target + third * apart, Vec<float>(upper_halves(u, v)));
    prefetch(target + third * apart, 4 * kVectorBytes);
    x -= Vec<float>(u & 0xFFFF0000), y -= Vec<float>(v & 0xFFFF0000);
  }
}

}  // namespace stridewise
