#include "conv/fft.h"

#include "conv/fourier.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

constexpr int kMaxFftRank = 3;

// How all passes cut the images into stacks of boxes, and where cells and taps lie in a tile.
template <class T>
struct FftTiles {
  static constexpr Index V = kLanes<T>;

  FftTiles(const ConvJob& job, const FftDesign& design)
      : tiling(cut(job, design)),
        source{job.source, tiling.source, job.source_slots(Lanes::boxes, V)},
        target{job.target, tiling.target, job.target_slots(Lanes::boxes, V)},
        fourier(design.sweep.rank(), design.sizes),
        points(fourier.points()),
        stacks(ceil_div(tiling.boxes, V)),
        steps(tiling.box_steps()),
        taps(job.taps) {
    const int rank = design.sweep.rank();
    const Coord strides = dense_strides(rank, design.sizes, V);
    list_offsets(rank, tiling.steps, strides, 0, steps.data());
    list_offsets(rank, design.sweep.of(&SweepAxis::kernel), strides, 0, taps.data());
    if (job.transposed) std::reverse(taps.begin(), taps.end());
    for (int a = 0; a < rank; ++a) source.layout.size[a] = design.sweep.axes[a].cells_in_reach();
  }

  static Tiling cut(const ConvJob& job, const FftDesign& design) {
    Coord steps{};
    for (int a = 0; a < design.sweep.rank(); ++a) steps[a] = design.sizes[a] - design.sweep.axes[a].kernel + 1;
    Tiling tiling(design.sweep, job.batch, steps, design.sweep.of(&SweepAxis::kernel));
    tiling.shrink(0, [](const Tiling&) { return false; });
    return tiling;
  }

  T* take(Scratch& scratch) const { return scratch.take<T>(fourier.room()); }
  void clear(T* tile) const { std::fill_n(tile, fourier.room(), T(0)); }
  void locate(Index i, Stack& stack) const { stack.locate(tiling, piece(i, V, tiling.boxes)); }

  ComplexTile<T> transform_source(const T* array, Index group, const Stack& stack, T* tile) const {
    source.load(array, stack.source_places(), {group, group + 1}, tile, 0, 0);
    return fourier.forward(tile);
  }

  Tiling tiling;
  Stage<T> source, target;
  Fourier<T> fourier;
  Index points, stacks;
  std::vector<Index> steps, taps;  // Their offsets in a tile.
};

template <class T>
class Fft final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  Fft(const ConvJob& job, const FftDesign& design, int threads)
      : job_(job), tiles_(job, design), threads_(threads_for(design.cycles, threads)) {
    this->name = "fft";
    this->packing = this->name + describe_order({design.sizes.begin(), design.sizes.begin() + design.sweep.rank()});
    this->packed_size = job.groups * 2 * tiles_.points;
    this->may_spread_nan = true;
  }

  // [group][real or imaginary][point]
  void pack(const T* w, T* packed) const override {
    const Index points = tiles_.points;
    parallel_for(ceil_div(job_.groups, V), threads_, [&](Index task) {
      const Span groups = piece(task, V, job_.groups);
      Scratch scratch;
      T* const tile = tiles_.take(scratch);
      tiles_.clear(tile);
      for (Index l = 0; l < groups.size(); ++l)
        for (Index t = 0; t < job_.taps; ++t)
          tile[tiles_.taps[t] + l] = w[(groups.begin + l) * job_.taps + t] / T(points);
      const ComplexTile<T> spectrum = tiles_.fourier.forward(tile);
      const EvenRows spectra(packed + groups.begin * 2 * points, 2 * points, groups.size());
      lanes_to_rows(spectrum.real, V, points, spectra.rows, groups.size(), 0, 1);
      lanes_to_rows(spectrum.imaginary, V, points, spectra.rows, groups.size(), points, 1);
    });
  }

  void run(const ConvBuffers<T>& buffers) const override {
    parallel_for(job_.groups * tiles_.stacks, threads_,
                 [&](Index task) { run_task(buffers, task / tiles_.stacks, task % tiles_.stacks); });
  }

 private:
  void run_task(const ConvBuffers<T>& buffers, Index group, Index number) const {
    Scratch scratch;
    Stack stack(V, scratch);
    tiles_.locate(number, stack);
    if (buffers.non_finite.has_all(stack, group)) return;
    T* const tile = tiles_.take(scratch);
    const ComplexTile<T> input = tiles_.transform_source(buffers.source, group, stack, tile);
    const T *const real = buffers.packed + group * 2 * tiles_.points, *const imaginary = real + tiles_.points;
    for (Index i = 0; i < tiles_.points; ++i) {
      const Vec<T> re = load(input.real + i * V), im = load(input.imaginary + i * V);
      store(input.real + i * V, re * real[i] + im * imaginary[i]),
          store(input.imaginary + i * V, im * real[i] - re * imaginary[i]);
    }
    tiles_.fourier.inverse(tile);
    const Vec<T> bias = splat(buffers.bias ? buffers.bias[group] : T(0));
    FiniteCheck<T> check;
    T* kept = tile;
    for (const Index step : tiles_.steps) {
      const Vec<T> value = load(tile + step);
      check(value), store(kept, value + bias), kept += V;
    }
    const Mask<T> seen = check.seen;
    for (Index l = 0; l < stack.size; ++l)
      if (seen[l]) buffers.non_finite.mark(stack.targets[l].image, group);
    tiles_.target.store(buffers.target, stack.target_places(), {group, group + 1}, tile, 0);
    if (buffers.post_ops) tiles_.target.for_each_run(stack.target_places(), {group, group + 1}, buffers.post_ops);
  }

  ConvJob job_;
  FftTiles<T> tiles_;
  int threads_;
};

// The spectrum of x times the conjugate of dy's, summed over the boxes and then transformed back once.
template <class T>
class FftWeightGrad final : public WeightGradMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  FftWeightGrad(const ConvJob& job, const FftDesign& design, int threads)
      : job_(job), tiles_(job, design), threads_(threads_for(design.cycles, threads)) {
    this->name = "fft";
    this->chunks =
        std::min(tiles_.stacks, count_chunks(double(tiles_.stacks), tuning::weight_grad::kFftStacks, job.groups));
    this->may_spread_nan = true;
  }

  void run(const T* x, const T* dy, T* partials) const override {
    const Index chunks = this->chunks;
    parallel_for(chunks * job_.groups, threads_, [&](Index task) {
      const Index chunk = task / job_.groups;
      run_task(x, dy, partials + task * job_.taps, task % job_.groups,
               {tiles_.stacks * chunk / chunks, tiles_.stacks * (chunk + 1) / chunks});
    });
  }

 private:
  void run_task(const T* x, const T* dy, T* dw, Index group, Span stacks) const {
    Scratch scratch;
    Stack stack(V, scratch);
    T *const x_tile = tiles_.take(scratch), *const dy_tile = tiles_.take(scratch), *const sums = tiles_.take(scratch);
    const ComplexTile<T> sum = tiles_.fourier.spectrum(sums);
    LongSum<T> total(stacks.size());
    for (Index s = stacks.begin; s < stacks.end; ++s) {
      if (!total.accumulates(s - stacks.begin, sums, tiles_.fourier.room())) tiles_.clear(sums);
      tiles_.locate(s, stack);
      tiles_.clear(dy_tile);
      tiles_.target.load(dy, stack.target_places(), {group, group + 1}, x_tile, 0, 0);
      const T* staged = x_tile;
      for (const Index step : tiles_.steps) store(dy_tile + step, load(staged)), staged += V;
      const ComplexTile<T> gradient = tiles_.fourier.forward(dy_tile);
      const ComplexTile<T> input = tiles_.transform_source(x, group, stack, x_tile);
      for (Index i = 0; i < tiles_.points * V; i += V) {
        const Vec<T> re = load(input.real + i), im = load(input.imaginary + i);
        const Vec<T> real = load(gradient.real + i), imaginary = load(gradient.imaginary + i);
        store(sum.real + i, load(sum.real + i) + (re * real + im * imaginary));
        store(sum.imaginary + i, load(sum.imaginary + i) + (im * real - re * imaginary));
      }
    }
    tiles_.fourier.inverse(sums);
    for (Index t = 0; t < job_.taps; ++t) dw[t] = sum_lanes<T>(load(sums + tiles_.taps[t])) / T(tiles_.points);
  }

  ConvJob job_;
  FftTiles<T> tiles_;
  int threads_;
};

}  // namespace

std::optional<FftDesign> design_fft(const ConvJob& job, Index width) {
  const int rank = int(job.axes.size());
  using namespace tuning::fft;
  const auto is_plain = [](const Axis& axis) { return axis.stride == 1 && axis.dilation == 1; };
  if (job.inputs != 1 || job.outputs != 1 || job.taps == 1 || job.taps > kMostCells || rank > kMaxFftRank ||
      !std::all_of(job.axes.begin(), job.axes.end(), is_plain))
    return std::nullopt;
  FftDesign best{job.sweep(), {}, HUGE_VAL};
  const double staging = staging_cycles(job.source, job.source_slots(Lanes::boxes, width));
  Coord doublings{};
  std::fill_n(doublings.begin(), rank, kSizes);
  for_each_point(rank, doublings, [&](const Coord& doubled) {
    Coord sizes{};
    double boxes = job.batch, cells = 1, steps = 1, stages = 0;
    for (int a = 0; a < rank; ++a) {
      const SweepAxis& axis = best.sweep.axes[a];
      sizes[a] = Index(std::bit_ceil(std::uint64_t(axis.kernel))) << doubled[a];
      boxes *= ceil_div(axis.steps, sizes[a] - axis.kernel + 1), cells *= sizes[a], steps *= sizes[a] - axis.kernel + 1;
      if (a > 0 || sizes[a] > 2) stages += std::bit_width(std::uint64_t(sizes[a])) / 2;
    }
    const double crowding = 1 + kCrowdingFactor * std::log2(1 + cells * kVectorBytes / tuning::staging::box_bytes());
    const double transform = kStageCycles * cells * stages * crowding, rows = (cells + steps) / double(sizes[rank - 1]);
    const double stack = 2 * transform + (cells + steps) * (staging + 1) + kRowCycles * rows + kStackCycles;
    const double cycles = job.groups * std::ceil(boxes / width) * stack + ceil_div(job.groups, width) * 2 * transform;
    if (sizes[0] > 1 && cells <= kMostCells && cycles < best.cycles) best.sizes = sizes, best.cycles = cycles;
  });
  return best.cycles < HUGE_VAL ? std::optional(best) : std::nullopt;
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_fft(const ConvJob& job, const FftDesign& design, int threads) {
  return std::make_unique<Fft<T>>(job, design, threads);
}

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_fft_weight_grad(const ConvJob& job, const FftDesign& design, int threads) {
  return std::make_unique<FftWeightGrad<T>>(job, design, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_fft(const ConvJob&, const FftDesign&, int);
template std::unique_ptr<ConvMethod<double>> plan_fft(const ConvJob&, const FftDesign&, int);
template std::unique_ptr<WeightGradMethod<float>> plan_fft_weight_grad(const ConvJob&, const FftDesign&, int);
template std::unique_ptr<WeightGradMethod<double>> plan_fft_weight_grad(const ConvJob&, const FftDesign&, int);

}  // namespace stridewise
