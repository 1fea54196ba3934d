// Separable resampling. A task makes a band of the outermost resampled axis, with every step's result in the cache.
#include <algorithm>
#include <numeric>
#include <span>

#include "fused/fused.h"
#include "fused/map.h"
#include "runtime/memory.h"
#include "runtime/threads.h"
#include "tiles/grid.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

// A blend of the middle axis of [outer][cells][inner], without its taps of no weight.
template <class T>
struct Step {
  struct Tap {
    Index cell;
    T weight;
  };
  Index outer, cells, outputs, inner;
  std::vector<Tap> taps;
  std::vector<Index> starts{0};  // Of each output's taps.

  Step(const Blend& blend, Index outer, Index cells, Index inner)
      : outer(outer), cells(cells), outputs(std::ssize(blend.cells) / blend.taps), inner(inner) {
    taps.reserve(blend.weights.size() - std::ranges::count(blend.weights, 0.0)), starts.reserve(outputs + 1);
    for (Index i = 0; i < std::ssize(blend.cells); ++i) {
      if (blend.weights[i] != 0) taps.push_back({blend.cells[i], T(blend.weights[i])});
      if ((i + 1) % blend.taps == 0) starts.push_back(std::ssize(taps));
    }
  }

  Span cells_under(Span band) const {
    if (starts[band.begin] == starts[band.end]) return {0, 0};
    const auto [least, most] = std::ranges::minmax(
        std::span(&taps[starts[band.begin]], starts[band.end] - starts[band.begin]), {}, &Tap::cell);
    return {least.cell, most.cell + 1};
  }

  // Writes the outputs in `band` from the cells at `x`, the first of which is `origin`.
  void blend(const T* x, Index origin, Span band, T* y) const {
    const Index count = inner;
    for (Index o = band.begin; o < band.end; ++o, y += count) {
      const Tap *const first = taps.data() + starts[o], *const past = taps.data() + starts[o + 1];
      const auto row = [&](const Tap* tap) SW_LAMBDA { return x + (tap->cell - origin) * count; };
      if (first == past) {
        std::fill_n(y, count, T(0));
      } else if (count > 1 && past - first == 1) {
        map_run(y, count, [a = row(first), u = first->weight](auto at) SW_LAMBDA { return at(a) * u; });
      } else if (count > 1 && past - first == 2) {
        map_run(y, count,
                [a = row(first), b = row(first + 1), u = first[0].weight, v = first[1].weight](auto at)
                    SW_LAMBDA { return at(a) * u + at(b) * v; });
      } else {
        map_run(y, count, [&](auto at) SW_LAMBDA {
          auto total = at(row(first)) * first->weight;
          for (const Tap* tap = first + 1; tap < past; ++tap) total += at(row(tap)) * tap->weight;
          return total;
        });
      }
    }
  }

  // The same for whole slices. Along the last axis, the lanes of a vector run over the slices.
  void blend_slices(const T* x, Index slices, T* y, T* lanes) const {
    constexpr Index V = kLanes<T>;
    for (; inner == 1 && slices >= V / 2; slices -= V, x += V * cells, y += V * outputs) {
      const Index used = std::min(slices, V);
      T* const blended = lanes + cells * V;
      rows_to_lanes(EvenRows(x, cells, used).rows, 0, 1, cells, 0, lanes, V);
      for (Index o = 0; o < outputs; ++o) {
        Vec<T> total = splat(T(starts[o] < starts[o + 1] ? -0.0 : 0.0));
        for (Index t = starts[o]; t < starts[o + 1]; ++t) total += load(lanes + taps[t].cell * V) * taps[t].weight;
        store(blended + o * V, total);
      }
      lanes_to_rows(blended, V, outputs, EvenRows(y, outputs, used).rows, used, 0, 1);
      if (slices <= V) return;
    }
    for (Index s = 0; s < slices; ++s) blend(x + s * cells * inner, 0, {0, outputs}, y + s * outputs * inner);
  }
};

Index product(const std::vector<Index>& shape, Index first, Index past) {
  return std::accumulate(shape.begin() + first, shape.begin() + past, Index(1), std::multiplies());
}

template <class T>
class Resample final : public Kernel {
 public:
  Resample(std::vector<Index> shape, const std::vector<Blend>& blends, int threads) {
    const Index rank = std::ssize(shape), outermost = std::ranges::min(blends, {}, &Blend::axis).axis;
    algorithm = "blend";
    input_bytes = {product(shape, 0, rank) * Index(sizeof(T))};
    // A blend of the last axis alone has no bands: slices take their place.
    sliced_ = outermost == rank - 1;
    slices_ = product(shape, 0, outermost), source_row_ = widest_row_ = product(shape, outermost + 1, rank);
    for (const Blend& blend : blends) {
      if (blend.axis == outermost) banded_ = std::ssize(steps_);
      const Index outer = blend.axis == outermost ? 1 : product(shape, outermost + 1, blend.axis);
      const Step<T>& step = steps_.emplace_back(blend, outer, shape[blend.axis], product(shape, blend.axis + 1, rank));
      shape[blend.axis] = step.outputs;
      table_bytes += std::span(step.taps).size_bytes() + std::span(step.starts).size_bytes();
      widest_row_ = std::max(widest_row_, target_row_ = product(shape, outermost + 1, rank));
      if (step.inner == 1) lanes_ = std::max(lanes_, (step.cells + step.outputs) * kLanes<T>);
    }
    output_bytes = {product(shape, 0, rank) * Index(sizeof(T))};
    const Step<T>& step = steps_[banded_];
    // Neighbouring bands blend some cells twice, so they are not made too thin.
    const Index stretch = ceil_div(step.outputs, step.cells);
    band_ = sliced_ ? round_up(ceil_div(kTaskElements, step.outputs), 16)
                    : round_up(even_piece(step.outputs, std::max(kTaskElements / widest_row_,
                                                                 std::ssize(step.taps) > step.outputs
                                                                     ? tuning::copies::kBandCells * stretch
                                                                     : 1)),
                               stretch);
    threads_ = threads_for(double(input_bytes[0] + output_bytes[0]) / tuning::copies::kBytesPerCycle, threads);
  }

  void run(void* const* buffers) const override {
    const T* const x = static_cast<const T*>(buffers[0]);
    T* const y = static_cast<T*>(buffers[1]);
    const Step<T>& step = steps_[banded_];
    const Index bands = ceil_div(sliced_ ? slices_ : step.outputs, band_);
    parallel_for(sliced_ ? bands : slices_ * bands, threads_, [&](Index task) {
      if (sliced_) {
        const Span slices = piece(task, band_, slices_);
        return step.blend_slices(x + slices.begin * step.cells, slices.size(), y + slices.begin * step.outputs,
                                 Scratch().take<T>(lanes_));
      }
      const Span band = piece(task % bands, band_, step.outputs);
      run_band(x + task / bands * step.cells * source_row_, band,
               y + (task / bands * step.outputs + band.begin) * target_row_);
    });
  }

 private:
  static constexpr Index kTaskElements = tuning::threads::kTaskElements;

  void run_band(const T* x, Span band, T* y) const {
    const Span cells = steps_[banded_].cells_under(band);
    const Index count = std::ssize(steps_), room = std::max(band.size(), banded_ ? cells.size() : 0) * widest_row_;
    Scratch scratch;
    T *const lanes = scratch.take<T>(lanes_), *const spare[] = {scratch.take<T>(count > 1 ? room : 0),
                                                                scratch.take<T>(count > 2 ? room : 0)};
    x += cells.begin * source_row_;
    for (Index s = 0; s < count; ++s) {
      T* const target = s + 1 < count ? spare[s % 2] : y;
      if (s == banded_)
        steps_[s].blend(x, cells.begin, band, target);
      else
        steps_[s].blend_slices(x, (s < banded_ ? cells : band).size() * steps_[s].outer, target, lanes);
      x = target;
    }
  }

  std::vector<Step<T>> steps_;
  bool sliced_;
  Index banded_ = 0;  // Which step is along the outermost axis.
  Index slices_, source_row_, target_row_ = 0, widest_row_, lanes_ = 0, band_;
  int threads_;
};

}  // namespace

KernelPtr plan_resample(Element element, const std::vector<Index>& shape, const std::vector<Blend>& blends,
                        const Options& options) {
  const KernelPtr kernel = with_float(
      element, [&]<class T>(T) -> KernelPtr { return std::make_shared<Resample<T>>(shape, blends, options.threads); });
  const auto only_picks = [](const Blend& blend) {
    return std::ranges::all_of(blend.weights, [](double weight) { return weight == 0 || weight == 1; });
  };
  return std::ranges::all_of(blends, only_picks) ? kernel : arithmetic(kernel, options);
}

}  // namespace stridewise
