// Values at real coordinates, and the adjoint. Vectors run across the trailing channels, or without any, across points.
#include "runtime/threads.h"
#include "sampling/locator.h"

namespace stridewise {
namespace {

// A task locates `block` points at a time, which lie in one row of the `width` that the points are cut into.
template <class T>
class Sampler : public Kernel {
 protected:
  Sampler(const SampleProblem& problem, bool adjoint, int threads) : stencil_(problem), images_(problem.images) {
    const Index channels = images_.lead * images_.trail, points = stencil_.points;
    const bool is_affine = problem.points == SampleProblem::Points::affine;
    const Index x = images_.batch * channels * images_.cells(), y = images_.batch * channels * points;
    const Index coordinates = images_.batch * stencil_.rank * (is_affine ? std::ssize(problem.out) + 1 : points);
    input_bytes = {(adjoint ? y : x) * Index(sizeof(T)), coordinates * size_of(problem.coordinate)};
    output_bytes = {(adjoint ? x : y) * Index(sizeof(T))};
    const Index most = stencil_.rank == 1 ? tuning::sampling::kLinePoints : tuning::sampling::kTilePoints;
    width_ = is_affine || (!problem.out.empty() && problem.out.back() >= most) ? problem.out.back() : points;
    const Index fitting =
        std::min(tuning::sampling::kBlockTerms / stencil_.terms, tuning::sampling::kBlockElements / images_.trail);
    segment_ = even_piece(width_, std::min(most, fitting));
    block_ = round_up(segment_, kLanes<T>);
    if (images_.trail == 1) segment_ = block_;
    const double located = double(images_.batch * points * stencil_.rank) * tuning::sampling::kLocateCycles;
    threads_ = threads_for(located + double(y) * double(stencil_.terms) * tuning::sampling::kTermCycles, threads);
  }

  Stencil<T> stencil_;
  Images images_;
  Index width_, segment_, block_;
  int threads_;
};

template <class T>
class Sample final : public Sampler<T> {
  using Sampler<T>::stencil_, Sampler<T>::images_, Sampler<T>::width_, Sampler<T>::segment_, Sampler<T>::block_;
  static constexpr Index V = kLanes<T>;

 public:
  Sample(const SampleProblem& problem, int threads) : Sampler<T>(problem, false, threads) {
    this->algorithm = images_.trail > 1 ? "sample_channels" : "sample_points";
    const Index elements = tuning::threads::kTaskElements, run = segment_ * images_.trail;
    leads_ = even_piece(images_.lead, std::max(elements / run, images_.trail > 1 ? 1 : tuning::sampling::kTaskLeads));
    rows_ = even_piece(stencil_.points / width_, std::min(elements / (run * leads_), tuning::sampling::kTileRows));
  }

  void run(void* const* buffers) const override {
    const Index points = stencil_.points, rows = points / width_, trail = images_.trail;
    const Index plane = images_.cells() * trail;
    const Index segments = ceil_div(width_, segment_), bands = ceil_div(rows, rows_);
    const Index shares = ceil_div(images_.lead, leads_);
    const T* const end = static_cast<const T*>(buffers[0]) + images_.batch * images_.lead * plane;
    parallel_for(images_.batch * shares * bands * segments, this->threads_, [&](Index task) {
      const Index column = task % segments * segment_, count = std::min(segment_, width_ - column);
      const Index top = task / segments % bands * rows_, share = task / segments / bands;
      const Index image = share / shares, lead = share % shares * leads_, leads = std::min(leads_, images_.lead - lead);
      const T* const x = static_cast<const T*>(buffers[0]) + (image * images_.lead + lead) * plane;
      T* const y = static_cast<T*>(buffers[2]) + (image * images_.lead + lead) * points * trail;
      Scratch scratch;
      Locator<T> locator(stencil_, block_, scratch);
      const Spare spare{scratch.take<Term<T>>(stencil_.terms * (trail > 1 ? 1 : block_)), scratch.take<Odd>(block_),
                        scratch.take<const T*>(block_), scratch.take<bool>(block_ / V)};
      for (Index row = top; row < std::min(top + rows_, rows); ++row) {
        const Index first = row * width_ + column;
        locator.locate(buffers[1], image, first, count);
        if (trail > 1)
          across_channels(locator, count, x, leads, end, y + first * trail, spare.terms);
        else
          across_points(locator, count, x, leads, y + first, spare);
      }
    });
  }

 private:
  // A point that a vector cannot read, with the number of its terms.
  struct Odd {
    Index point, count;
    T constant;
  };

  struct Spare {
    Term<T>* terms;
    Odd* odd;
    const T** corners;
    bool* is_read;  // For each vector of points.
  };

  void across_channels(const Locator<T>& locator, Index count, const T* x, Index leads, const T* end, T* y,
                       Term<T>* terms) const {
    const Index trail = images_.trail, plane = images_.cells() * trail, result = stencil_.points * trail;
    for (Index p = 0; p < count; ++p) {
      T constant;
      const std::span<const Term<T>> found(terms, locator.terms_of(p, terms, constant));
      for (Index l = 0; l < leads; ++l)
        sum_terms(found, constant, x + l * plane, trail, end, y + l * result + p * trail);
    }
  }

  void across_points(const Locator<T>& locator, Index count, const T* x, Index leads, T* y, const Spare& spare) const {
    using Cells = Vec<std::int32_t, V * sizeof(std::int32_t)>;
    const Index taps = stencil_.problem.taps, plane = images_.cells();
    // Taps are loaded in whole blocks, which must not pass the end of the plane.
    const auto last = std::int32_t(std::max<Index>(plane - stencil_.rows.back() - round_up(taps, kBlock<T>), -1));
    Odd* odd = spare.odd;
    Term<T>* terms = spare.terms;
    for (Index p = 0; p < count; p += V) {
      const Cells corner = load<sizeof(Cells)>(locator.corners + p), is_odd = (corner | (last - corner)) >> 31;
      const Cells is_live = __builtin_convertvector(load(locator.gains + p) != 0, Cells);
      const Cells is_read = is_live & ~is_odd, cell = corner & is_read;
      if ((spare.is_read[p / V] = any(is_read))) point_at(x, cell, spare.corners + p);
      if (!any(is_live & is_odd)) continue;
      for (Index l = 0; l < std::min(V, count - p); ++l) {
        if (!is_odd[l] || !is_live[l]) continue;
        odd->point = p + l, odd->count = locator.terms_of(p + l, terms, odd->constant);
        terms += odd++->count;
      }
    }
    for (Index l = 0; l < leads; ++l, y += stencil_.points) {
      with_constant<kMostSampleTaps>(taps, [&](auto n) { sum_vectors<n>(locator, count, spare, l * plane, y); });
      terms = spare.terms;
      for (const Odd* point = spare.odd; point < odd; terms += point++->count)
        sum_terms<T>({terms, std::size_t(point->count)}, point->constant, x + l * plane, 1, nullptr, y + point->point);
    }
  }

  template <class Cells>
  static SW_INLINE void point_at(const T* x, Cells cells, const T** pointers) {
    using Addresses = Vec<std::intptr_t, V * sizeof(std::intptr_t)>;
    const Addresses bytes = __builtin_convertvector(cells, Addresses) * std::intptr_t(sizeof(T));
    store(reinterpret_cast<std::intptr_t*>(pointers), bytes + reinterpret_cast<std::intptr_t>(x));
  }

  // A point's taps along the last axis lie together. Loading and transposing them is faster than any gather.
  template <int Taps>
  void sum_vectors(const Locator<T>& locator, Index count, const Spare& spare, Index offset, T* y) const {
    constexpr int B = kBlock<T>;
    const Index block = locator.block;
    const std::span<const Index> rows = stencil_.rows;
    const bool has_rows = stencil_.rank > 1;
    const Vec<T> outside = splat(stencil_.outside);
    for (Index p = 0; p < count; p += V) {
      Vec<T> total = splat(T(-0.0)), weights[Taps];
      SW_EACH(t, Taps) weights[t] = load(locator.last_weights + t * block + p);
      const T* row_weights = locator.row_weights + p;
      for (const Index row : spare.is_read[p / V] ? rows : rows.first(0)) {
        Vec<T> sum = splat(T(-0.0));
        unroll<(Taps + B - 1) / B>([&](auto part) SW_LAMBDA {
          Vec<T> v[B];
          unroll<B>([&](auto j) SW_LAMBDA {
            v[j] = load_blocks<T, kVectorBytes, j>(spare.corners + p, offset + row + part * B);
          });
          transpose_blocks<T>(v);
          constexpr int used = std::min(B, Taps - part * B);
          SW_EACH(j, used) sum += v[j] * weights[part * B + j];
        });
        total = has_rows ? total + sum * load(row_weights) : sum;
        row_weights += block;
      }
      const Vec<T> gain = load(locator.gains + p);
      store_some(y + p, gain == 0 ? outside : total * gain, count - p);
    }
  }

  Index leads_, rows_;  // In one task.
};

template <class T>
class SampleAdjoint final : public Sampler<T> {
  using Sampler<T>::stencil_, Sampler<T>::images_, Sampler<T>::width_, Sampler<T>::segment_, Sampler<T>::block_;

 public:
  SampleAdjoint(const SampleProblem& problem, int threads)
      : Sampler<T>(problem, true, threads), shares_(images_, this->threads_) {
    this->algorithm = "sample_adjoint";
  }

  void run(void* const* buffers) const override {
    const Index points = stencil_.points, trail = images_.trail, plane = images_.cells() * trail;
    parallel_for(images_.batch * shares_.count(), this->threads_, [&](Index task) {
      const Index image = task / shares_.count();
      const T* const dy = static_cast<const T*>(buffers[0]) + image * images_.lead * points * trail;
      T* const dx = static_cast<T*>(buffers[2]) + image * images_.lead * plane;
      Scratch scratch;
      Locator<T> locator(stencil_, block_, scratch);
      Term<T>* const terms = scratch.take<Term<T>>(stencil_.terms * segment_);
      Term<T>** const starts = scratch.take<Term<T>*>(segment_ + 1);
      starts[0] = terms;
      shares_.clear_and_run(
          images_, task % shares_.count(), dx, [&](Index lead, Index past, Index channel, Index width) {
            for (Index first = 0, count; first < points; first += count) {
              count = std::min(segment_, width_ - first % width_);
              locator.locate(buffers[1], image, first, count);
              T unused;
              for (Index p = 0; p < count; ++p) starts[p + 1] = starts[p] + locator.terms_of(p, starts[p], unused);
              for (Index l = lead; l < past; ++l) {
                const T* const source = dy + (l * points + first) * trail + channel;
                T* const target = dx + l * plane + channel;
                for (Index p = 0; p < count; ++p) {
                  if (trail == 1)
                    spread_terms<T>({starts[p], starts[p + 1]}, source + p, 1, target, 1);
                  else
                    spread_terms<T>({starts[p], starts[p + 1]}, source + p * trail, width, target, trail);
                }
              }
            }
          });
    });
  }

 private:
  ChannelShares shares_;
};

}  // namespace

KernelPtr plan_sample(const SampleProblem& problem, bool adjoint, const Options& options) {
  const Images& images = problem.images;
  double terms = double(images.batch) * std::pow(double(problem.taps), double(problem.axes.size()));
  for (const Index size : problem.out) terms *= double(size);
  // Along a single axis, vectors across points are about as fast as the transpositions alone.
  if (const auto moved = adjoint || problem.axes.size() > 1 ? interleaved(images, terms) : std::nullopt) {
    SampleProblem inner = problem;
    inner.images = *moved;
    return with_planar_channels(plan_sample(inner, adjoint, options), images, images.batch, images.batch,
                                options.threads);
  }
  const KernelPtr kernel = with_float(images.element, [&]<class T>(T) -> KernelPtr {
    if (adjoint) return std::make_shared<SampleAdjoint<T>>(problem, options.threads);
    return std::make_shared<Sample<T>>(problem, options.threads);
  });
  return problem.taps == 1 && !adjoint ? kernel : arithmetic(kernel, options);
}

}  // namespace stridewise
