#include "fourier/fourier.h"

#include <complex>

#include "fourier/butterflies.h"
#include "runtime/threads.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

constexpr int kWidestRadix = kRegisters >= 32 ? 8 : 4;

std::complex<double> on_unit_circle(double turns) {
  return std::polar(1.0, 2 * std::numbers::pi * (turns - std::round(turns)));
}

}  // namespace

std::vector<int> radices_of(Index size) {
  std::vector<int> radices;
  for (const int radix : {5, 3})
    for (; size % radix == 0; size /= radix) radices.push_back(radix);
  for (; size > 1; size /= radices.back()) radices.push_back(size == 16 ? 4 : std::min<Index>(size, kWidestRadix));
  return radices;
}

template <class T>
void Fourier<T>::split(Index size, Index inner, std::vector<double>& angles, std::vector<Stage>& stages) {
  for (const int radix : radices_of(size)) {
    Stage& stage = stages.emplace_back(Stage{radix, (size /= radix) * inner, std::ssize(angles), {}});
    const bool is_plain = angles.size() == 1 && angles[0] == 0;
    for (const double angle : std::exchange(angles, {})) {
      for (int p = 0; p < radix; ++p) angles.push_back((angle - p) / radix);
      for (int q = 1; q < radix && !is_plain; ++q) {
        const std::complex<double> twiddle = on_unit_circle(angle * q / radix);
        stage.twiddles.push_back(T(twiddle.real())), stage.twiddles.push_back(T(twiddle.imag()));
      }
    }
  }
}

template <class T>
Fourier<T>::Fourier(int rank, Coord sizes) : points_(volume(rank, sizes) / 2) {
  constexpr Index V = kLanes<T>;
  const int first = int(std::ranges::find_if(sizes, [](Index size) { return size > 1; }) - sizes.begin());
  sizes[first] /= 2, sizes[rank - 1] /= V;
  const Coord inner = dense_strides(rank, sizes, V);
  std::vector<double> angles;
  for (int a = first; a < rank; ++a) split(sizes[a], inner[a], angles = {a == first ? 0.25 : 0}, stages_);

  lane_twiddles_.resize(2 * V * angles.size());
  for (std::size_t v = 0; v < angles.size(); ++v) {
    std::complex<double> powers[V] = {1, on_unit_circle(angles[v] / V)};
    for (Index l = 2; l < V; ++l) powers[l] = powers[l / 2] * powers[l - l / 2];
    for (Index l = 0; l < V; ++l)
      lane_twiddles_[2 * v * V + l] = T(powers[l].real()), lane_twiddles_[(2 * v + 1) * V + l] = T(powers[l].imag());
  }
  split(V, V, angles = {0}, lane_stages_);

  const auto is_leaf = [](const Stage& stage) {
    return 2 * stage.block() * Index(sizeof(T)) <= tuning::fft::block_bytes() || stage.part % (V * V);
  };
  leaf_ = std::ranges::find_if(stages_, is_leaf) - stages_.begin();
}

// Swapping the parts conjugates a transform, so the inverse is the same steps in the other order.
template <class T>
template <int Radix, bool Inverse>
void Fourier<T>::run_butterflies(const Stage& stage, T* tile, Span blocks, Span columns) const {
  T *const real = tile + (Inverse ? apart() : 0), *const imaginary = tile + (Inverse ? 0 : apart());
  const Index part = stage.part;
  const auto run_all = [&](auto twists) SW_LAMBDA {
    const T *const table = stage.twiddles.data(), *const end = table + stage.twiddles.size();
    const T* twiddles = twists ? table + blocks.begin / stage.block() % stage.period * 2 * (Radix - 1) : nullptr;
    for (Index block = blocks.begin; block < blocks.end; block += Radix * part) {
      for (Index i = block + columns.begin; i < block + columns.end; i += kLanes<T>) {
        Complex<T> z[Radix];
        const auto twist = [&]() SW_LAMBDA {
          SW_EACH(q, Radix - 1) z[q + 1] = z[q + 1] * Complex<T>{splat(twiddles[2 * q]), splat(twiddles[2 * q + 1])};
        };
        SW_EACH(q, Radix) z[q] = Complex<T>::at(real + i + q * part, imaginary + i + q * part);
        if (twists && !Inverse) twist();
        butterfly(z);
        if (twists && Inverse) twist();
        SW_EACH(q, Radix) z[q].put(real + i + q * part, imaginary + i + q * part);
      }
      if (twists && (twiddles += 2 * (Radix - 1)) == end) twiddles = table;
    }
  };
  stage.twiddles.empty() ? run_all(std::false_type{}) : run_all(std::true_type{});
}

template <class T>
template <bool Inverse>
void Fourier<T>::run_stage(const Stage& stage, T* tile, Span blocks, Span columns) const {
  switch (stage.radix) {
    case 2: return run_butterflies<2, Inverse>(stage, tile, blocks, columns);
    case 3: return run_butterflies<3, Inverse>(stage, tile, blocks, columns);
    case 4: return run_butterflies<4, Inverse>(stage, tile, blocks, columns);
    case 5: return run_butterflies<5, Inverse>(stage, tile, blocks, columns);
    default: return run_butterflies<kWidestRadix, Inverse>(stage, tile, blocks, columns);
  }
}

// Twists the lanes of each vector, and then gives each vector of a square a lane of its own.
template <class T>
template <bool Inverse>
void Fourier<T>::transpose(T* tile, Span span) const {
  constexpr Index V = kLanes<T>;
  T *const real = tile + (Inverse ? apart() : 0), *const imaginary = tile + (Inverse ? 0 : apart());
  const T *const table = lane_twiddles_.data(), *const end = table + lane_twiddles_.size();
  const T* twiddles = table + 2 * span.begin % std::ssize(lane_twiddles_);
  const auto twist = [&](const T* from_real, const T* from_imaginary, T* to_real, T* to_imaginary) SW_LAMBDA {
    for (Index i = 0; i < V * V; i += V) {
      (Complex<T>::at(from_real + i, from_imaginary + i) * Complex<T>::at(twiddles, twiddles + V))
          .put(to_real + i, to_imaginary + i);
      if ((twiddles += 2 * V) == end) twiddles = table;
    }
  };
  const auto flip = [&](const T* from, T* to) SW_LAMBDA {
    const T* rows[V];
    SW_EACH(l, V) rows[l] = from + l * V;
    rows_to_lanes(rows, 0, 1, V, 0, to, V);
  };
  for (Index i = span.begin; i < span.end; i += V * V) {
    alignas(64) T squares[2][V * V];
    if (Inverse) {
      flip(real + i, squares[0]), flip(imaginary + i, squares[1]);
      twist(squares[0], squares[1], real + i, imaginary + i);
    } else {
      twist(real + i, imaginary + i, squares[0], squares[1]);
      flip(squares[0], real + i), flip(squares[1], imaginary + i);
    }
  }
}

// Each smaller block is finished while it is in the cache.
template <class T>
template <bool Inverse>
void Fourier<T>::run_block(T* tile, std::size_t first, Span block, const Fill* fill) const {
  const auto apply = [&](const Stage& stage) { run_stage<Inverse>(stage, tile, block, {0, stage.part}); };
  if (first < leaf_) {
    const Index part = stages_[first].part;
    if (!Inverse) apply(stages_[first]);
    for (Index i = block.begin; i < block.end; i += part) run_block<Inverse>(tile, first + 1, {i, i + part}, fill);
    if (Inverse) apply(stages_[first]);
  } else if (Inverse) {
    (*fill)(block);
    std::for_each(lane_stages_.rbegin(), lane_stages_.rend(), apply);
    transpose<Inverse>(tile, block);
    std::for_each(stages_.rbegin(), stages_.rend() - first, apply);
  } else {
    std::for_each(stages_.begin() + first, stages_.end(), apply);
    transpose<Inverse>(tile, block);
    std::for_each(lane_stages_.begin(), lane_stages_.end(), apply);
  }
}

// The threads share the columns of each stage, until there are enough blocks to give each its own.
template <class T>
template <bool Inverse>
void Fourier<T>::run(T* tile, std::size_t first, int threads, const Fill* fill) const {
  const Index block = first ? stages_[first - 1].part : points_, blocks = points_ / block;
  const Index wanted = tuning::threads::kFewTasks * threads;
  if (first == leaf_ || blocks % threads == 0 || blocks >= wanted) {
    parallel_for(blocks, threads, [&](Index b) { run_block<Inverse>(tile, first, piece(b, block, points_), fill); });
    return;
  }
  if (Inverse) run<Inverse>(tile, first + 1, threads, fill);
  const Stage& stage = stages_[first];
  const Index columns = round_up(ceil_div(stage.part, wanted), kLanes<T>), pieces = ceil_div(stage.part, columns);
  parallel_for(blocks * pieces, threads, [&](Index task) {
    run_stage<Inverse>(stage, tile, piece(task / pieces, block, points_), piece(task % pieces, columns, stage.part));
  });
  if (!Inverse) run<Inverse>(tile, first + 1, threads, fill);
}

template <class T>
void Fourier<T>::forward(T* tile, int threads) const {
  run<false>(tile, 0, threads, nullptr);
}

template <class T>
void Fourier<T>::inverse(T* tile, int threads, const Fill& fill) const {
  run<true>(tile, 0, threads, &fill);
}

template class Fourier<float>;
template class Fourier<double>;

}  // namespace stridewise
