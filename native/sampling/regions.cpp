// Pooling over the bins of boxes. A bin's terms are the products of one short list for each axis.
#include <limits>
#include <stdexcept>

#include "runtime/threads.h"
#include "sampling/terms.h"

namespace stridewise {
namespace {

template <class T>
class Bins {
  using Kind = RegionProblem::Kind;
  using Slope = RegionProblem::Slope;
  using Terms = std::vector<Term<T>>;

 public:
  explicit Bins(const RegionProblem& problem) : problem_(problem), rank_(std::ssize(problem.out)), axes_(rank_) {
    for (Index a = 0; a < rank_; ++a) axes_[a].resize(problem.out[a]);
  }

  // False if the box is not finite.
  bool cut(const T* box) {
    for (Index a = 0; a < rank_; ++a) {
      const T start = box[rank_ - 1 - a] * T(problem_.scale), end = box[2 * rank_ - 1 - a] * T(problem_.scale);
      if (!std::isfinite(end - start)) return false;
      for (Index bin = 0; bin < problem_.out[a]; ++bin) {
        axes_[a][bin].clear();
        problem_.kind == Kind::max_cell ? add_cells(a, bin, start, end) : add_samples(a, bin, start, end);
      }
    }
    return true;
  }

  // A term of cell -1 stands for the samples that lie outside, whose value is 0. Only `max_term` has it.
  std::span<const Term<T>> terms(Index bin, bool& has_outside) {
    terms_.assign(1, {0, T(1)}), has_outside = false;
    for (Index a = rank_ - 1, stride = 1; a >= 0; stride *= problem_.images.sizes[a], bin /= problem_.out[a--]) {
      std::swap(terms_, inner_), terms_.clear();
      for (const Term<T>& tap : axes_[a][bin % problem_.out[a]]) {
        has_outside |= tap.cell < 0;
        if (tap.cell < 0) continue;
        const std::size_t done = terms_.size();
        terms_.resize(done + inner_.size());
        std::ranges::transform(inner_, terms_.begin() + done, [&](const Term<T>& term) {
          return Term<T>{term.cell + tap.cell * stride, term.weight * tap.weight};
        });
      }
    }
    return terms_;
  }

 private:
  void add_cells(Index a, Index bin, T start, T end) {
    const T first = std::round(start), size = T(problem_.images.sizes[a]);
    const T step = std::max(std::round(end) - first + 1, T(1)) / T(problem_.out[a]);
    const auto past = Index(std::clamp(std::ceil(T(bin + 1) * step) + first, T(0), size));
    for (auto cell = Index(std::clamp(std::floor(T(bin) * step) + first, T(0), size)); cell < past; ++cell)
      if (cell < problem_.images.sizes[a]) axes_[a][bin].push_back({cell, T(1)});
  }

  void add_samples(Index a, Index bin, T start, T end) {
    const Index size = problem_.images.sizes[a];
    if (problem_.aligned) start -= T(0.5), end -= T(0.5);
    const T step = (problem_.aligned ? end - start : std::max(end - start, T(1))) / T(problem_.out[a]);
    const T count = problem_.samples ? T(problem_.samples) : std::ceil(step), origin = start + T(bin) * step;
    // Adaptive samples of a long bin lie at least half a cell apart, so few of them can be inside, however long it is.
    const bool is_long = !problem_.samples && count > 1;
    const double skipped = is_long ? std::clamp(std::floor((-2.0 - origin) * count / step), 0.0, double(count)) : 0;
    const auto tried = Index(std::clamp(count - skipped, 0.0, problem_.samples ? double(count) : 2.0 * size + 10));
    Terms& taps = axes_[a][bin];
    Index inside = 0;
    for (Index i = 0; i < tried; ++i) {
      const T sample = T(skipped + double(i)) + T(0.5), at = origin + sample * step / count;
      if (!(at >= -1 && at <= T(size))) continue;
      const bool is_clamped = at < 0 || at >= T(size - 1);
      const Index low = at < 0 ? 0 : is_clamped ? size - 1 : Index(at), high = std::min(low + 1, size - 1);
      const T share = is_clamped ? 0 : at - T(low);
      ++inside;
      if (problem_.kind == Kind::max_term) {
        taps.push_back({low, 1 - share}), taps.push_back({high, share});
      } else if (problem_.slopes[a] == Slope::none) {
        merge(taps, low, (1 - share) / count), merge(taps, high, share / count);
      } else if (!is_clamped) {
        const T slope = problem_.slopes[a] == Slope::start ? 1 : (T(bin) + sample / count) / T(problem_.out[a]);
        merge(taps, low, -slope / count), merge(taps, high, slope / count);
      }
    }
    if (problem_.kind == Kind::max_term && T(inside) < count) taps.push_back({-1, T(0)});
  }

  // Neighbouring samples share cells.
  static void merge(Terms& taps, Index cell, T weight) {
    for (std::size_t i = taps.size() - std::min<std::size_t>(taps.size(), 2); i < taps.size(); ++i)
      if (taps[i].cell == cell) return void(taps[i].weight += weight);
    taps.push_back({cell, weight});
  }

  const RegionProblem& problem_;
  Index rank_;
  std::vector<std::vector<Terms>> axes_;  // [axis][bin]
  Terms terms_, inner_;
};

// A guess that needs no box: a bin that adapts to its box is a few cells wide.
double terms_of(const RegionProblem& problem) {
  double terms = double(problem.count);
  for (const Index bins : problem.out)
    terms *= double(bins * (problem.samples ? problem.samples + 1 : tuning::sampling::kBinCells));
  return terms;
}

template <class T>
class Regions final : public Kernel {
  static constexpr T kNan = std::numeric_limits<T>::quiet_NaN(), kInf = std::numeric_limits<T>::infinity();

 public:
  Regions(const RegionProblem& problem, RegionPass pass, int threads)
      : problem_(problem), images_(problem.images), pass_(pass), box_(2 * std::ssize(problem.out)) {
    for (const Index bins : problem.out) bins_ *= bins;
    const Index channels = images_.lead * images_.trail, size = sizeof(T);
    const Index x = images_.batch * channels * images_.cells() * size, y = problem.count * channels * bins_;
    algorithm = "regions";
    input_bytes = {pass == RegionPass::adjoint ? y * size : x, problem.count * box_ * size, problem.count * 8};
    output_bytes = {pass == RegionPass::adjoint ? x : y * size};
    if (pass == RegionPass::winners) output_bytes.insert(output_bytes.begin(), y * 8);
    threads_ = threads_for(terms_of(problem) * (double(channels) * tuning::sampling::kTermCycles + 2), threads);
  }

  void run(void* const* buffers) const override {
    const T *const source = static_cast<const T*>(buffers[0]), *const boxes = static_cast<const T*>(buffers[1]);
    const std::span images(static_cast<const Index*>(buffers[2]), problem_.count);
    for (const Index image : images) {
      if (image < 0 || image >= images_.batch)
        throw std::invalid_argument("a box names image " + std::to_string(image) + ", but the batch has " +
                                    std::to_string(images_.batch));
    }
    if (pass_ == RegionPass::adjoint) return spread(source, boxes, images, static_cast<T*>(buffers[3]));
    const Index image = images_.lead * images_.cells() * images_.trail, result = images_.lead * bins_ * images_.trail;
    const Index each = even_piece(problem_.count, ceil_div(problem_.count, threads_ * tuning::threads::kManyTasks));
    parallel_for(ceil_div(problem_.count, each), threads_, [&](Index task) {
      Bins<T> bins(problem_);
      for (Index k = task * each; k < std::min((task + 1) * each, problem_.count); ++k) {
        const T* const x = source + images[k] * image;
        T* const y = static_cast<T*>(buffers[pass_ == RegionPass::pool ? 3 : 4]) + k * result;
        Index* const cells = pass_ == RegionPass::pool ? nullptr : static_cast<Index*>(buffers[3]) + k * result;
        if (cells) std::fill_n(cells, result, 0);
        if (!bins.cut(boxes + k * box_))
          std::fill_n(y, result, kNan);
        else
          pool(bins, x, source + images_.batch * image, y, cells);
      }
    });
  }

 private:
  // With `cells`, y gets the weights of the winners.
  void pool(Bins<T>& bins, const T* x, const T* end, T* y, Index* cells) const {
    const Index trail = images_.trail, plane = images_.cells() * trail;
    for (Index bin = 0; bin < bins_; ++bin) {
      bool has_outside;
      const auto terms = bins.terms(bin, has_outside);
      const T least = has_outside || terms.empty() ? 0 : -kInf;
      for (Index l = 0; l < images_.lead; ++l) {
        const Index at = (l * bins_ + bin) * trail;
        if (problem_.kind == RegionProblem::Kind::mean) {
          sum_terms(terms, T(0), x + l * plane, trail, end, y + at);
        } else if (cells) {
          for (Index c = 0; c < trail; ++c) {
            const Term<T> best = winner(terms, least, x + l * plane + c);
            cells[at + c] = best.cell, y[at + c] = best.weight;
          }
        } else {
          fold_terms(terms, least, x + l * plane, trail, end, trail, y + at, [](auto most, auto value, T w) SW_LAMBDA {
            const auto term = value * w;
            return term == term ? at_least(most, term) : term;
          });
        }
      }
    }
  }

  // The first of the largest terms, or the first NaN.
  Term<T> winner(std::span<const Term<T>> terms, T most, const T* x) const {
    Term<T> best = most == 0 ? Term<T>{0, T(0)} : terms.front();
    for (const Term<T>& term : terms) {
      const T value = x[term.cell * images_.trail] * term.weight;
      if (value != value) return term;
      if (value > most) most = value, best = term;
    }
    return best;
  }

  void spread(const T* dy, const T* boxes, std::span<const Index> images, T* all) const {
    const ChannelShares shares(images_, threads_);
    const Index trail = images_.trail, plane = images_.cells() * trail;
    parallel_for(images_.batch * shares.count(), threads_, [&](Index task) {
      const Index image = task / shares.count();
      T* const dx = all + image * images_.lead * plane;
      Bins<T> bins(problem_);
      shares.clear_and_run(images_, task % shares.count(), dx, [&](Index lead, Index past, Index channel, Index width) {
        for (Index k = 0; k < problem_.count; ++k) {
          if (images[k] != image || !bins.cut(boxes + k * box_)) continue;
          for (Index bin = 0; bin < bins_; ++bin) {
            bool unused;
            const auto terms = bins.terms(bin, unused);
            for (Index l = lead; l < past; ++l)
              spread_terms(terms, dy + ((k * images_.lead + l) * bins_ + bin) * trail + channel, width,
                           dx + l * plane + channel, trail);
          }
        }
      });
    });
  }

  RegionProblem problem_;
  Images images_;
  RegionPass pass_;
  Index box_, bins_ = 1;
  int threads_;
};

}  // namespace

KernelPtr plan_regions(const RegionProblem& problem, RegionPass pass, const Options& options) {
  const Images& images = problem.images;
  if (const auto moved = pass == RegionPass::winners ? std::nullopt : interleaved(images, terms_of(problem))) {
    RegionProblem inner = problem;
    inner.images = *moved;
    const bool adjoint = pass == RegionPass::adjoint;
    return with_planar_channels(plan_regions(inner, pass, options), images, adjoint ? problem.count : images.batch,
                                adjoint ? images.batch : problem.count, options.threads);
  }
  const KernelPtr kernel = with_float(images.element, [&]<class T>(T) -> KernelPtr {
    return std::make_shared<Regions<T>>(problem, pass, options.threads);
  });
  return problem.kind == RegionProblem::Kind::max_cell ? kernel : arithmetic(kernel, options);
}

}  // namespace stridewise
