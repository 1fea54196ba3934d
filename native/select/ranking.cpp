// Kernels that put elements in order: the top k, and non-maximum suppression.
#include <bit>

#include "runtime/threads.h"
#include "select/select.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

// Ranked by the key, and then by the position.
using Ranked = std::pair<Index, Index>;

// An integer that is ordered as the number is. The zeros are equal, and every NaN is the largest.
Index key_of(double value) {
  const Index size = std::bit_cast<Index>(value) & INT64_MAX;
  return value != value ? INT64_MAX : std::signbit(value) ? -size : size;
}

void order_first(std::vector<Ranked>& ranked, Index k) {
  const auto last = ranked.begin() + k;
  if (k * tuning::selection::kHeapShare < std::ssize(ranked)) return std::partial_sort(ranked.begin(), last, ranked.end());
  std::nth_element(ranked.begin(), last, ranked.end());
  std::sort(ranked.begin(), last);
}

class TopIndices final : public Kernel {
 public:
  TopIndices(Element element, Index outer, Index length, Index inner, Index k, bool largest, int threads)
      : element_(element), lines_(outer * inner), length_(length), inner_(inner), k_(k), flip_(largest ? -1 : 0) {
    algorithm = "top-k";
    input_bytes = {lines_ * length * size_of(element)}, output_bytes = {lines_ * k * Index(sizeof(Index))};
    threads_ = threads_for(double(lines_) * double(length) * tuning::selection::kRankCycles, threads);
  }

  void run(void* const* buffers) const override {
    const Index block = ceil_div(tuning::selection::kRankedTaskElements, length_);
    parallel_for(ceil_div(lines_, block), threads_, [&](Index task) {
      std::vector<Ranked> ranked(length_);
      const Span lines = piece(task, block, lines_);
      for (Index line = lines.begin; line < lines.end; ++line) {
        const Index outer = line / inner_ * inner_, inner = line % inner_;
        for (Index i = 0; i < length_; ++i) ranked[i] = {key(buffers[0], outer * length_ + i * inner_ + inner) ^ flip_, i};
        order_first(ranked, k_);
        for (Index i = 0; i < k_; ++i) static_cast<Index*>(buffers[1])[outer * k_ + i * inner_ + inner] = ranked[i].second;
      }
    });
  }

 private:
  SW_INLINE Index key(const void* x, Index at) const {
    if (element_ == Element::int64) return static_cast<const Index*>(x)[at];
    return key_of(element_ == Element::float32 ? static_cast<const float*>(x)[at] : static_cast<const double*>(x)[at]);
  }

  Element element_;
  Index lines_, length_, inner_, k_, flip_;
  int threads_;
};

template <class T>
class Suppression final : public Kernel {
 public:
  Suppression(Index images, Index classes, Index count, int threads) : lines_(images * classes), classes_(classes), count_(count) {
    constexpr Index size = sizeof(T), index = sizeof(Index);
    algorithm = "suppression";
    input_bytes = {images * count * 4 * size, lines_ * count * size, index, size, size};
    output_bytes = {lines_ * count * index};
    threads_ = threads_for(double(lines_) * double(count) * tuning::selection::kRankCycles, threads);
  }

  void run(void* const* buffers) const override {
    const Index most = *static_cast<const Index*>(buffers[2]);
    const T overlap = *static_cast<const T*>(buffers[3]), floor = *static_cast<const T*>(buffers[4]);
    parallel_for(lines_, threads_, [&](Index line) {
      const T* const boxes = static_cast<const T*>(buffers[0]) + line / classes_ * count_ * 4;
      const T* const scores = static_cast<const T*>(buffers[1]) + line * count_;
      std::vector<Ranked> ranked;
      for (Index i = 0; i < count_; ++i)
        if (scores[i] == scores[i] && !(scores[i] <= floor)) ranked.emplace_back(~key_of(scores[i]), i);
      order_first(ranked, std::ssize(ranked));
      Index *const chosen = static_cast<Index*>(buffers[5]) + line * count_, kept = 0;
      std::vector<T> table;  // A lane that holds no box yet is empty, and so overlaps nothing.
      for (auto next = ranked.begin(); next != ranked.end() && kept < most; ++next) {
        const T* const c = boxes + next->second * 4;
        Box box{std::min(c[0], c[2]), std::min(c[1], c[3]), std::max(c[0], c[2]), std::max(c[1], c[3])};
        box[4] = (box[2] - box[0]) * (box[3] - box[1]);
        if (c[2] != c[2] || c[3] != c[3]) box[4] = NAN;  // The minimum and the maximum have passed over it.
        if (overlaps_any(box, table, overlap)) continue;
        if (kept % V == 0) table.resize(table.size() + kFields * V);
        for (Index field = 0; field < kFields; ++field) table[(kept / V * kFields + field) * V + kept % V] = box[field];
        chosen[kept++] = next->second;
      }
      std::fill(chosen + kept, chosen + count_, -1);
    });
  }

 private:
  static constexpr Index V = kLanes<T>, kFields = 5;
  using Box = std::array<T, kFields>;  // Its low corner, its high corner and its area.

  static bool overlaps_any(const Box& box, const std::vector<T>& table, T threshold) {
    for (const T* kept = table.data(); kept < table.data() + table.size(); kept += kFields * V) {
      const auto side = [&](int a) SW_LAMBDA {
        const Vec<T> high = at_most(load(kept + (a + 2) * V), splat(box[a + 2]));
        return at_least(high - at_least(load(kept + a * V), splat(box[a])), Vec<T>{});
      };
      const Vec<T> shared = in_register(side(0) * side(1));
      if (any(shared / (load(kept + 4 * V) + box[4] - shared) > threshold)) return true;
    }
    return false;
  }

  Index lines_, classes_, count_;
  int threads_;
};

}  // namespace

KernelPtr plan_top_indices(Element element, Index outer, Index length, Index inner, Index k, bool largest,
                           const Options& options) {
  return std::make_shared<TopIndices>(element, outer, length, inner, k, largest, options.threads);
}

KernelPtr plan_suppression(Element element, Index images, Index classes, Index count, const Options& options) {
  return with_float(element, [&]<class T>(T) -> KernelPtr {
    return std::make_shared<Suppression<T>>(images, classes, count, options.threads);
  });
}

}  // namespace stridewise
