// The recursive filter that turns cells into a spline's coefficients. The lanes of a vector are separate lines.
#include "runtime/memory.h"
#include "runtime/threads.h"
#include "sampling/terms.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

template <class T>
class SplineFilter final : public Kernel {
  static constexpr Index V = kLanes<T>, kVectors = tuning::sampling::kRecursedVectors;

 public:
  SplineFilter(const Images& images, const std::vector<Pole>& poles, bool adjoint, int threads)
      : poles_(poles),
        adjoint_(adjoint),
        size_(images.cells()),
        trail_(images.trail),
        lines_(images.batch * images.lead * images.trail) {
    algorithm = "recursion";
    input_bytes = output_bytes = {lines_ * size_ * Index(sizeof(T))};
    if (adjoint) std::ranges::reverse(poles_);
    threads_ = threads_for(double(lines_ * size_) * tuning::sampling::kRecursionCycles, threads);
  }

  void run(void* const* buffers) const override {
    const T* const x = static_cast<const T*>(buffers[0]);
    T* const y = static_cast<T*>(buffers[1]);
    if (lines_ < V / 2)
      return parallel_for(lines_, threads_, [&](Index line) {
        const Index first = start(line);
        for (Index i = 0; i < size_; ++i) y[first + i * trail_] = x[first + i * trail_];
        filter<1>(y + first, trail_);
      });
    // Several vectors hide the latency of the recursion, as long as their lines stay in the cache.
    if (lines_ >= kVectors * V && size_ * kVectors * kVectorBytes <= caches().l2)
      run_groups<kVectors>(x, y);
    else
      run_groups<1>(x, y);
  }

 private:
  Index start(Index line) const { return line / trail_ * size_ * trail_ + line % trail_; }

  template <int Width>
  void run_groups(const T* x, T* y) const {
    const Index size = size_, trail = trail_;
    parallel_for(ceil_div(lines_, Width * V), threads_, [&](Index task) {
      Scratch scratch;
      T* const lanes = scratch.take<T>(size * Width * V);
      const Index first = task * Width * V, offset = start(first);
      const bool is_run = first % trail + Width * V <= trail;
      const T* sources[Width * V];
      T* targets[Width * V];
      for (Index l = 0; l < Width * V && !is_run; ++l) {
        const Index at = start(std::min(first + l, lines_ - 1));
        sources[l] = x + at, targets[l] = y + at;
      }
      for (Index i = 0; i < size && is_run; ++i) {
        SW_EACH(w, Width) {
          prefetch(x + offset + i * trail + w * V, tuning::sampling::kRowsAhead * trail * sizeof(T));
          store(lanes + (i * Width + w) * V, load(x + offset + i * trail + w * V));
        }
      }
      for (Index w = 0; w < Width && !is_run; ++w)
        rows_to_lanes(sources + w * V, 0, trail, size, 0, lanes + w * V, Width * V);
      filter<Width>(reinterpret_cast<Vec<T>*>(lanes), Width);
      for (Index i = 0; i < size && is_run; ++i) {
        SW_EACH(w, Width) {
          prefetch(y + offset + i * trail + w * V, tuning::sampling::kRowsAhead * trail * sizeof(T));
          store(y + offset + i * trail + w * V, load(lanes + (i * Width + w) * V));
        }
      }
      for (Index w = 0; w < Width && !is_run && first + w * V < lines_; ++w)
        lanes_to_rows(lanes + w * V, Width * V, size, targets + w * V, std::min(V, lines_ - first - w * V), 0, trail);
    });
  }

  // In place, on `Width` lines side by side.
  template <int Width, class Cell>
  void filter(Cell* c, Index pitch) const {
    Cell* const last = c + (size_ - 1) * pitch;
    for (const Pole& pole : poles_) {
      const T z = T(pole.z), gain = T((1 - pole.z) * (1 - 1 / pole.z));
      Cell carried[Width];
      const auto sum_to = [&](Cell* target, const Pole::Start& terms, T factor) {
        SW_EACH(w, Width) carried[w] = Cell{};
        for (const auto& [cell, weight] : terms)
          SW_EACH(w, Width) carried[w] += c[cell * pitch + w] * T(weight * factor);
        SW_EACH(w, Width) target[w] = carried[w];
      };
      const auto spread_from = [&](Cell* source, const Pole::Start& terms, T factor) {
        SW_EACH(w, Width) source[w] = Cell{};
        for (const auto& [cell, weight] : terms)
          SW_EACH(w, Width) c[cell * pitch + w] += carried[w] * T(weight * factor);
      };
      if (!adjoint_) {
        sum_to(c, pole.causal, gain);
        for (Cell* at = c; at != last;) {
          at += pitch;
          SW_EACH(w, Width) at[w] = carried[w] = carried[w] * z + in_register(at[w] * gain);
        }
        sum_to(last, pole.anticausal, 1);
        for (Cell* at = last; at != c;) {
          at -= pitch;
          SW_EACH(w, Width) at[w] = carried[w] = carried[w] * z - in_register(at[w] * z);
        }
        continue;
      }
      SW_EACH(w, Width) carried[w] = Cell{};
      for (Index i = 0; i < size_; ++i)
        SW_EACH(w, Width) carried[w] = carried[w] * z + c[i * pitch + w], c[i * pitch + w] = carried[w] * -z;
      spread_from(last, pole.anticausal, 1);
      SW_EACH(w, Width) carried[w] = Cell{};
      for (Index i = size_ - 1; i >= 0; --i)
        SW_EACH(w, Width) carried[w] = carried[w] * z + c[i * pitch + w], c[i * pitch + w] = carried[w] * gain;
      spread_from(c, pole.causal, gain);
    }
  }

  std::vector<Pole> poles_;
  bool adjoint_;
  Index size_, trail_, lines_;
  int threads_;
};

}  // namespace

KernelPtr plan_spline_filter(const Images& images, const std::vector<Pole>& poles, bool adjoint,
                             const Options& options) {
  return with_float(images.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<SplineFilter<T>>(images, poles, adjoint, options.threads), options);
  });
}

}  // namespace stridewise
