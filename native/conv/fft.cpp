#include "conv/fft.h"

#include "conv/fourier.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

constexpr int kMaxFftRank = 3;
constexpr Index kMaxFftCells = 1 << 17;

// How all passes cut the images into pairs of stacks, and where cells and taps lie in a tile.
template <class T>
struct FftTiles {
  static constexpr Index V = kLanes<T>;

  FftTiles(const ConvJob& job, const FftDesign& design)
      : tiling(cut(job, design)),
        source{job.source, tiling.source, job.source_slots(Lanes::boxes, V)},
        target{job.target, tiling.target, job.target_slots(Lanes::boxes, V)},
        fourier(design.sweep.rank(), design.sizes),
        cells(tiling.source.volume()),
        image_boxes(tiling.boxes / job.batch),
        lanes(job.batch * ceil_div(image_boxes, 2)),
        pairs(ceil_div(lanes, V)),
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

  // The odd gap keeps the two parts out of each other's cache sets.
  ComplexTile<T> take(Scratch& scratch) const {
    return {scratch.take<T>(cells * V + 17 * 64 / sizeof(T)), scratch.take<T>(cells * V + 17 * 64 / sizeof(T))};
  }

  void clear(ComplexTile<T> tile) const {
    std::fill_n(tile.real, cells * V, T(0)), std::fill_n(tile.imaginary, cells * V, T(0));
  }

  // The boxes of the real part, or with `half` at 1, of the imaginary part.
  void locate(Index pair, Index half, Stack& stack) const {
    const Index image_lanes = ceil_div(image_boxes, 2);
    stack.size = piece(pair, V, lanes).size();
    for (Index l = 0; l < stack.size; ++l) {
      const Index image = (pair * V + l) / image_lanes, box = (pair * V + l) % image_lanes + half * image_lanes;
      Place &from = stack.sources[l], &to = stack.targets[l];
      tiling.locate(image * image_boxes + box % image_boxes, from, to, stack.steps[l]);
      // The partner of an odd box lies outside the image, where zeros are read and nothing is written.
      if (box == image_boxes) from.origin[0] = source.layout.size[0], to.origin[0] = target.layout.size[0];
    }
  }

  // Calls `body` with each part of a tile, once `stack` holds its boxes.
  template <class Body>
  void for_each_half(ComplexTile<T> tile, Index pair, Stack& stack, Body&& body) const {
    for (const Index half : {0, 1}) {
      locate(pair, half, stack);
      body(half ? tile.imaginary : tile.real);
    }
  }

  void transform_source(const T* array, Index group, Index pair, Stack& stack, ComplexTile<T> tile) const {
    for_each_half(tile, pair, stack,
                  [&](T* part) { source.load(array, stack.source_places(), {group, group + 1}, part, 0, 0); });
    fourier.forward(tile);
  }

  Tiling tiling;
  Stage<T> source, target;
  Fourier<T> fourier;
  Index cells, image_boxes, lanes, pairs;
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
    this->packed_size = job.groups * 2 * tiles_.cells;
    this->may_spread_nan = true;
  }

  // [group][real or imaginary][cell]
  void pack(const T* w, T* packed) const override {
    const Index cells = tiles_.cells;
    parallel_for(ceil_div(job_.groups, V), threads_, [&](Index task) {
      const Span groups = piece(task, V, job_.groups);
      Scratch scratch;
      const ComplexTile<T> tile = tiles_.take(scratch);
      tiles_.clear(tile);
      for (Index l = 0; l < groups.size(); ++l)
        for (Index t = 0; t < job_.taps; ++t)
          tile.real[tiles_.taps[t] + l] = w[(groups.begin + l) * job_.taps + t] / T(cells);
      tiles_.fourier.forward(tile);
      const EvenRows spectra(packed + groups.begin * 2 * cells, 2 * cells, groups.size());
      lanes_to_rows(tile.real, V, cells, spectra.rows, groups.size(), 0, 1);
      lanes_to_rows(tile.imaginary, V, cells, spectra.rows, groups.size(), cells, 1);
    });
  }

  void run(const ConvBuffers<T>& buffers) const override {
    parallel_for(job_.groups * tiles_.pairs, threads_,
                 [&](Index task) { run_task(buffers, task / tiles_.pairs, task % tiles_.pairs); });
  }

 private:
  void run_task(const ConvBuffers<T>& buffers, Index group, Index pair) const {
    Scratch scratch;
    Stack stack(V, scratch);
    tiles_.locate(pair, 0, stack);
    if (buffers.spoiled.has_all(stack, group)) return;
    const ComplexTile<T> tile = tiles_.take(scratch);
    tiles_.transform_source(buffers.source, group, pair, stack, tile);
    const T *const real = buffers.packed + group * 2 * tiles_.cells, *const imaginary = real + tiles_.cells;
    for (Index i = 0; i < tiles_.cells; ++i) {
      const Vec<T> re = load(tile.real + i * V), im = load(tile.imaginary + i * V);
      store(tile.real + i * V, re * real[i] + im * imaginary[i]),
          store(tile.imaginary + i * V, im * real[i] - re * imaginary[i]);
    }
    tiles_.fourier.inverse(tile);
    const Vec<T> bias = splat(buffers.bias ? buffers.bias[group] : T(0));
    tiles_.for_each_half(tile, pair, stack, [&](T* part) {
      FiniteCheck<T> check;
      T* kept = part;
      for (const Index step : tiles_.steps) {
        const Vec<T> value = load(part + step);
        check(value), store(kept, value + bias), kept += V;
      }
      const Mask<T> seen = check.seen;
      for (Index l = 0; l < stack.size; ++l)
        if (seen[l]) buffers.spoiled.mark(stack.targets[l].image, group);
      tiles_.target.store(buffers.target, stack.target_places(), {group, group + 1}, part, 0);
      if (buffers.finish) tiles_.target.for_each_run(stack.target_places(), {group, group + 1}, buffers.finish);
    });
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
    this->chunks = std::min(tiles_.pairs, count_chunks(double(tiles_.pairs), 2, job.groups));
    this->may_spread_nan = true;
  }

  void run(const T* x, const T* dy, T* partials) const override {
    const Index chunks = this->chunks;
    parallel_for(chunks * job_.groups, threads_, [&](Index task) {
      const Index chunk = task / job_.groups;
      run_task(x, dy, partials + task * job_.taps, task % job_.groups,
               {tiles_.pairs * chunk / chunks, tiles_.pairs * (chunk + 1) / chunks});
    });
  }

 private:
  void run_task(const T* x, const T* dy, T* dw, Index group, Span pairs) const {
    Scratch scratch;
    Stack stack(V, scratch);
    const ComplexTile<T> input = tiles_.take(scratch), gradient = tiles_.take(scratch), sum = tiles_.take(scratch);
    const auto each_sum = [&](auto&& visit) {
      for (Index i = 0; i < tiles_.cells * V; i += V) visit(sum.real + i), visit(sum.imaginary + i);
    };
    LongSum<T> total(pairs.size());
    for (Index pair = pairs.begin; pair < pairs.end; ++pair) {
      if (!total.accumulates(pair - pairs.begin, each_sum)) tiles_.clear(sum);
      tiles_.clear(gradient);
      tiles_.for_each_half(gradient, pair, stack, [&](T* part) {
        const T* staged = input.real;
        tiles_.target.load(dy, stack.target_places(), {group, group + 1}, input.real, 0, 0);
        for (const Index step : tiles_.steps) store(part + step, load(staged)), staged += V;
      });
      tiles_.fourier.forward(gradient);
      tiles_.transform_source(x, group, pair, stack, input);
      for (Index i = 0; i < tiles_.cells * V; i += V) {
        const Vec<T> re = load(input.real + i), im = load(input.imaginary + i);
        const Vec<T> real = load(gradient.real + i), imaginary = load(gradient.imaginary + i);
        store(sum.real + i, load(sum.real + i) + (re * real + im * imaginary));
        store(sum.imaginary + i, load(sum.imaginary + i) + (im * real - re * imaginary));
      }
    }
    tiles_.fourier.inverse(sum);
    for (Index t = 0; t < job_.taps; ++t) dw[t] = sum_lanes<T>(load(sum.real + tiles_.taps[t])) / T(tiles_.cells);
  }

  ConvJob job_;
  FftTiles<T> tiles_;
  int threads_;
};

}  // namespace

std::optional<FftDesign> design_fft(const ConvJob& job, Index width) {
  const int rank = int(job.axes.size());
  const auto is_plain = [](const Axis& axis) { return axis.stride == 1 && axis.dilation == 1; };
  if (job.inputs != 1 || job.outputs != 1 || job.taps == 1 || job.taps > kMaxFftCells || rank > kMaxFftRank ||
      !std::all_of(job.axes.begin(), job.axes.end(), is_plain))
    return std::nullopt;
  FftDesign best{job.sweep(), {}, HUGE_VAL};
  const double staging = staging_cycles(job.source, job.source_slots(Lanes::boxes, width));
  Coord doublings{};
  std::fill_n(doublings.begin(), rank, 5);
  for_each_point(rank, doublings, [&](const Coord& doubled) {
    Coord sizes{};
    double boxes = 1, cells = 1, steps = 1, stages = 0;
    for (int a = 0; a < rank; ++a) {
      const SweepAxis& axis = best.sweep.axes[a];
      sizes[a] = Index(std::bit_ceil(std::uint64_t(axis.kernel))) << doubled[a];
      boxes *= ceil_div(axis.steps, sizes[a] - axis.kernel + 1), cells *= sizes[a], steps *= sizes[a] - axis.kernel + 1;
      stages += std::bit_width(std::uint64_t(sizes[a])) / 2;
    }
    const double crowding = 1 + 0.15 * std::log2(1 + 8 * cells * kVectorBytes / caches().l2);
    const double transform = 4 * cells * stages * crowding, rows = (cells + steps) / double(sizes[rank - 1]);
    const double pair = 2 * transform + 2 * (cells + steps) * (staging + 1) + 200 * rows + 3000;
    const double pairs = std::ceil(job.batch * std::ceil(boxes / 2) / width);
    const double cycles = job.groups * pairs * pair + ceil_div(job.groups, width) * 2 * transform;
    if (cells <= kMaxFftCells && cycles < best.cycles) best.sizes = sizes, best.cycles = cycles;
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
