// Discrete Fourier transforms of a few complex vectors, in registers.
#pragma once

#include <numbers>

#include "simd.h"

namespace stridewise {

template <class T>
struct Complex {
  Vec<T> re, im;

  SW_INLINE static Complex at(const T* real, const T* imaginary) {
    return {in_register(load(real)), in_register(load(imaginary))};
  }
  SW_INLINE void put(T* real, T* imaginary) const { store(real, re), store(imaginary, im); }

  SW_INLINE Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  SW_INLINE Complex operator-(Complex b) const { return {re - b.re, im - b.im}; }
  SW_INLINE Complex operator*(T b) const { return {re * b, im * b}; }
  SW_INLINE Complex operator*(Complex b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }

  // This plus, and minus, -i times b.
  SW_INLINE Complex plus_turned(Complex b) const { return {re + b.im, im - b.re}; }
  SW_INLINE Complex minus_turned(Complex b) const { return {re - b.im, im + b.re}; }

  // This plus a times the conjugate of b.
  SW_INLINE Complex plus_correlated(Complex a, Complex b) const {
    return {re + a.re * b.re + a.im * b.im, im + a.im * b.re - a.re * b.im};
  }
};

template <class T>
SW_INLINE void butterfly(Complex<T> (&z)[2]) {
  z[1] = std::exchange(z[0], z[0] + z[1]) - z[1];
}

template <class T>
SW_INLINE void butterfly(Complex<T> (&z)[3]) {
  const Complex<T> sum = z[1] + z[2], middle = z[0] - sum * T(0.5), side = (z[1] - z[2]) * T(std::numbers::sqrt3 / 2);
  z[0] = z[0] + sum, z[1] = middle.plus_turned(side), z[2] = middle.minus_turned(side);
}

template <class T>
SW_INLINE void butterfly(Complex<T> (&z)[4]) {
  const Complex<T> a = z[0] + z[2], b = z[0] - z[2], c = z[1] + z[3], d = z[1] - z[3];
  z[0] = a + c, z[1] = b.plus_turned(d), z[2] = a - c, z[3] = b.minus_turned(d);
}

template <class T>
SW_INLINE void butterfly(Complex<T> (&z)[5]) {
  // Of a fifth of a turn, and of two.
  constexpr T cos1 = 0.30901699437494742410, cos2 = -0.80901699437494742410;
  constexpr T sin1 = 0.95105651629515357212, sin2 = 0.58778525229247312917;
  const Complex<T> a = z[1] + z[4], b = z[2] + z[3], c = z[1] - z[4], d = z[2] - z[3];
  const Complex<T> near = z[0] + a * cos1 + b * cos2, far = z[0] + a * cos2 + b * cos1;
  const Complex<T> near_side = c * sin1 + d * sin2, far_side = c * sin2 - d * sin1;
  z[0] = z[0] + a + b;
  z[1] = near.plus_turned(near_side), z[4] = near.minus_turned(near_side);
  z[2] = far.plus_turned(far_side), z[3] = far.minus_turned(far_side);
}

template <class T>
SW_INLINE void butterfly(Complex<T> (&z)[8]) {
  Complex<T> even[4] = {z[0], z[2], z[4], z[6]}, odd[4] = {z[1], z[3], z[5], z[7]};
  butterfly(even), butterfly(odd);
  constexpr T root = std::numbers::sqrt2 / 2;
  const Complex<T> first = odd[1].plus_turned(odd[1]) * root, third = odd[3].minus_turned(odd[3]) * root;
  z[0] = even[0] + odd[0], z[4] = even[0] - odd[0];
  z[1] = even[1] + first, z[5] = even[1] - first;
  z[2] = even[2].plus_turned(odd[2]), z[6] = even[2].minus_turned(odd[2]);
  z[3] = even[3] - third, z[7] = even[3] + third;
}

}  // namespace stridewise
