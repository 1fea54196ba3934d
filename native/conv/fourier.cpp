#include "conv/fourier.h"

#include <bit>
#include <numbers>

#include "runtime/memory.h"

namespace stridewise {

template <class T>
Fourier<T>::Fourier(int rank, Coord sizes) : points_(volume(rank, sizes) / 2) {
  sizes[0] /= 2;
  for (Index j = 0; j < sizes[0]; ++j) {
    const double angle = std::numbers::pi / 2 * double(j) / double(sizes[0]);
    turns_.emplace_back(T(std::cos(angle)), T(std::sin(angle)));
  }
  const Coord inner = dense_strides(rank, sizes, 1);
  for (int a = 0; a < rank; ++a)
    for (Index size = sizes[a]; size > 1; size /= stages_.back().radix) {
      const Index radix = std::countr_zero(std::uint64_t(size)) % 2 ? 2 : 4;
      Stage& stage = stages_.emplace_back(Stage{radix, size / radix, inner[a], {}});
      for (Index j = 0; j < stage.count; ++j)
        for (Index q = 1; q < radix; ++q) {
          const double angle = -2 * std::numbers::pi * double(j * q) / double(size);
          stage.twiddles.push_back(T(std::cos(angle))), stage.twiddles.push_back(T(std::sin(angle)));
        }
    }
}

template <class T>
template <int Radix, bool Inverse>
void Fourier<T>::run_stage(const Stage& stage, ComplexTile<T> tile, Index cells) {
  constexpr Index V = kLanes<T>;
  // Swapping the parts conjugates a transform, so the inverse is the same steps in the other order.
  if (Inverse) std::swap(tile.real, tile.imaginary);
  const Index inner = stage.inner * V, apart = stage.count * inner;
  for (Index block = 0; block < cells * V; block += Radix * apart) {
    const T* twiddle = stage.twiddles.data();
    for (Index line = block; line < block + apart; line += inner, twiddle += 2 * (Radix - 1))
      for (Index i = line; i < line + inner; i += V) {
        Vec<T> re[Radix], im[Radix];
        const auto rotate = [&]() SW_LAMBDA {
          SW_EACH(q, Radix - 1) {
            const Vec<T> real = re[q + 1], cosine = splat(twiddle[2 * q]), sine = splat(twiddle[2 * q + 1]);
            re[q + 1] = real * cosine - im[q + 1] * sine, im[q + 1] = real * sine + im[q + 1] * cosine;
          }
        };
        const auto fold = [](Vec<T>& a, Vec<T>& b) SW_LAMBDA { b = std::exchange(a, a + b) - b; };
        SW_EACH(q, Radix)
          re[q] = in_register(load(tile.real + i + q * apart)),
          im[q] = in_register(load(tile.imaginary + i + q * apart));
        if (Inverse) rotate();
        SW_EACH(q, Radix / 2) fold(re[q], re[q + Radix / 2]), fold(im[q], im[q + Radix / 2]);
        if constexpr (Radix == 4) {
          // The second difference turns by -i. The sums then give outputs 0 and 2, and the differences 1 and 3.
          re[3] = std::exchange(im[3], -re[3]);
          std::swap(re[1], re[2]), std::swap(im[1], im[2]);
          SW_EACH(q, 2) fold(re[q], re[q + 2]), fold(im[q], im[q + 2]);
        }
        if (!Inverse) rotate();
        SW_EACH(q, Radix) store(tile.real + i + q * apart, re[q]), store(tile.imaginary + i + q * apart, im[q]);
      }
  }
}

template <class T>
template <bool Inverse>
void Fourier<T>::run(ComplexTile<T> tile, std::size_t first) const {
  if (first == stages_.size()) return;
  const Index cells = stages_[first].block();
  const auto apply = [&](const Stage& stage) {
    (stage.radix == 4 ? run_stage<4, Inverse> : run_stage<2, Inverse>)(stage, tile, cells);
  };
  if (2 * cells * kVectorBytes <= tuning::fft::block_bytes()) {
    for (std::size_t i = first; i < stages_.size(); ++i) apply(stages_[Inverse ? stages_.size() - 1 - i + first : i]);
    return;
  }
  // Each smaller block is finished while it is in the cache.
  if (!Inverse) apply(stages_[first]);
  for (Index i = 0; i < cells * kLanes<T>; i += cells / stages_[first].radix * kLanes<T>)
    run<Inverse>({tile.real + i, tile.imaginary + i}, first + 1);
  if (Inverse) apply(stages_[first]);
}

template <class T>
ComplexTile<T> Fourier<T>::forward(T* tile) const {
  constexpr Index V = kLanes<T>;
  const Index half = points_ * V, row = half / std::ssize(turns_);
  T* const imaginary = spectrum(tile).imaginary;
  // Backwards, since the second half moves on by the gap.
  Index i = half - V;
  for (auto turn = turns_.rbegin(); i >= 0; ++turn) {
    const Vec<T> cosine = splat(turn->first), sine = splat(turn->second);
    for (const Index past = i - row; i > past; i -= V) {
      const Vec<T> re = load(tile + i), im = load(tile + half + i);
      store(tile + i, re * cosine - im * sine), store(imaginary + i, re * sine + im * cosine);
    }
  }
  run<false>(spectrum(tile), 0);
  return spectrum(tile);
}

template <class T>
void Fourier<T>::inverse(T* tile) const {
  constexpr Index V = kLanes<T>;
  const Index half = points_ * V, row = half / std::ssize(turns_);
  const T* const imaginary = spectrum(tile).imaginary;
  run<true>(spectrum(tile), 0);
  Index i = 0;
  for (auto turn = turns_.begin(); i < half; ++turn) {
    const Vec<T> cosine = splat(turn->first), sine = splat(turn->second);
    for (const Index past = i + row; i < past; i += V) {
      const Vec<T> re = load(tile + i), im = load(imaginary + i);
      store(tile + i, re * cosine + im * sine), store(tile + half + i, im * cosine - re * sine);
    }
  }
}

template class Fourier<float>;
template class Fourier<double>;

}  // namespace stridewise
