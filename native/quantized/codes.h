// Between 8-bit codes in memory and vectors of 32-bit lanes. Every build rounds alike.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "quantized/quantized.h"
#include "tiles/dot.h"

namespace stridewise {

using Byte = std::uint8_t;
using Floats = Vec<float>;

constexpr Index kIntLanes = kLanes<std::int32_t>;

// Flipping the top bit adds 128 to a signed code, and takes it from an unsigned one.
constexpr Byte kSignBit = 0x80;

// One byte in each lane.
SW_INLINE Ints load_bytes(const Byte* source) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(load<16>(source))));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
#else
  return __builtin_convertvector(load<kIntLanes>(source), Ints);
#endif
}

SW_INLINE Ints load_bytes(const Byte* source, Index count) {
  if (count >= kIntLanes) return load_bytes(source);
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8((1u << count) - 1, source)));
#else
  Byte lanes[kIntLanes] = {};
  std::memcpy(lanes, source, count);
  return load_bytes(lanes);
#endif
}

// The lowest byte of each of `count` lanes.
SW_INLINE void store_bytes(Byte* target, Ints lanes, Index count) {
#if defined(__AVX512F__)
  _mm512_mask_cvtepi32_storeu_epi8(target, count >= kIntLanes ? 0xffff : (1u << count) - 1, __m512i(lanes));
#else
#if defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8(__m256i(lanes), _mm256_set1_epi32(0x0c080400));
  const __m256i bytes = _mm256_permutevar8x32_epi32(halves, _mm256_set1_epi64x(std::int64_t(4) << 32));
#else
  const auto bytes = __builtin_convertvector(lanes, Vec<Byte, kIntLanes>);
#endif
  if (count >= kIntLanes) return void(std::memcpy(target, &bytes, kIntLanes));
  std::memcpy(target, &bytes, count);
#endif
}

SW_INLINE Floats to_floats(Ints lanes) { return __builtin_convertvector(lanes, Floats); }

// a * b + c with one rounding, also where the compiler would not fuse them.
SW_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  SW_EACH(l, kIntLanes) c[l] = std::fma(a[l], b[l], c[l]);
  return c;
#endif
}

class Decoder {
 public:
  explicit Decoder(const Decoding& decoding)
      : scale(splat(decoding.scale)),
        flip_(Ints{} + (decoding.is_signed ? kSignBit : 0)),
        zero_(flip_ + decoding.zero) {}

  // code - zero
  SW_INLINE Floats steps(const Byte* codes, Index count) const {
    return to_floats((load_bytes(codes, count) ^ flip_) - zero_);
  }

  Floats scale;

 private:
  Ints flip_, zero_;
};

// Where packing four vectors into one leaves each group of four codes.
constexpr int packed_lane(int lane) { return int(lane % (kIntLanes / 4) * 4 + lane / (kIntLanes / 4)); }

class Rounder {
 public:
  explicit Rounder(const Rounding& rounding)
      : rounding_(rounding),
        low_(splat(float(rounding.low - rounding.zero))),
        high_(splat(float(rounding.high - rounding.zero))) {}

  // code - zero
  SW_INLINE Floats steps(Floats v) const { return shifted(v) - kShift; }

  SW_INLINE void store(Byte* codes, Floats v, Index count) const {
    store_bytes(codes, Ints(shifted(v)) + rounding_.zero, count);
  }

  // Stores `count` codes, where `value(i, lanes)` gives the numbers from i on.
  template <class Value>
  SW_INLINE void store_all(Byte* codes, Index count, Value&& value) const {
    Index i = 0;
#ifdef __AVX2__
    for (; i + 4 * kIntLanes <= count; i += 4 * kIntLanes) {
      Floats v[4];
      SW_EACH(j, 4) v[j] = at_most(value(i + j * kIntLanes, kIntLanes), high_);
      stridewise::store(codes + i, packed(v));
    }
#endif
    for (; i + kIntLanes <= count; i += kIntLanes) store(codes + i, value(i, kIntLanes), kIntLanes);
    if (i < count) store(codes + i, value(i, count - i), count - i);
  }

 private:
  // Adding this leaves the nearest whole number in the lowest bits.
  static constexpr float kShift = 0x1.8p23f;

  SW_INLINE Floats shifted(Floats v) const { return at_most(v > low_ ? v : low_, high_) + kShift; }

#ifdef __AVX2__
  // The packs saturate at the low end, where NaN goes too. They interleave the vectors' quarters.
  SW_INLINE Vec<Byte> packed(const Floats (&v)[4]) const {
    const int flip = rounding_.is_signed ? kSignBit : 0;
#ifdef __AVX512F__
    const auto zero = _mm512_set1_epi16(short(rounding_.zero + flip));
    const auto pair = [&](Floats a, Floats b) SW_LAMBDA {
      const auto ints = [](Floats x) SW_LAMBDA { return _mm512_maskz_cvtps_epi32(0xffff, x); };
      return _mm512_adds_epi16(_mm512_packs_epi32(ints(a), ints(b)), zero);
    };
    const auto mixed = Ints(_mm512_packus_epi16(pair(v[0], v[1]), pair(v[2], v[3])));
#else
    const auto zero = _mm256_set1_epi16(short(rounding_.zero + flip));
    const auto pair = [&](Floats a, Floats b) SW_LAMBDA {
      return _mm256_adds_epi16(_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)), zero);
    };
    const auto mixed = Ints(_mm256_packus_epi16(pair(v[0], v[1]), pair(v[2], v[3])));
#endif
    const auto bytes = Vec<Byte>(shuffle<kIntLanes, packed_lane>(mixed, mixed));
    return at_least(bytes, Vec<Byte>{} + Byte(rounding_.low + flip)) ^ Byte(flip);
  }
#endif

  Rounding rounding_;
  Floats low_, high_;
};

}  // namespace stridewise
