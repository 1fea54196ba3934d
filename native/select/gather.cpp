#include <atomic>

#include "runtime/threads.h"
#include "select/select.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

class Gather : public Kernel {
 public:
  Gather(const GatherProblem& problem, int threads) : p_(problem) {
    algorithm = "gather";
    for (const Index size : p_.sizes) plane_bytes_ *= size;
    for (const Index size : p_.shape) count_ *= size;
    input_bytes = {p_.outer * plane_bytes_}, output_bytes = {p_.outer * count_ * p_.row_bytes};
    for (const std::vector<Index>& shape : p_.index_shapes) {
      std::vector<Index>& strides = strides_.emplace_back(shape.size());
      Index elements = 1;
      for (std::size_t a = shape.size(); a--; elements *= shape[a]) strides[a] = shape[a] == 1 ? 0 : elements;
      input_bytes.push_back(elements * sizeof(Index));
    }
    using namespace tuning;
    block_ = even_piece(count_, std::min(kMostRows, copies::kTaskBytes / p_.row_bytes));
    planes_ = even_piece(p_.outer, copies::kClearedTaskBytes / (block_ * p_.row_bytes));
    const double each = selection::kGatherCycles + double(p_.row_bytes) / copies::kBytesPerCycle;
    threads_ = threads_for(double(p_.outer) * double(count_) * each, threads);
  }

  void run(void* const* buffers) const override {
    const Index blocks = ceil_div(count_, block_);
    std::atomic<bool> is_valid = true;
    parallel_for(blocks * ceil_div(p_.outer, planes_), threads_, [&](Index task) {
      const Span rows = piece(task % blocks, block_, count_), planes = piece(task / blocks, planes_, p_.outer);
      Index places[kMostRows];
      if (!find_places(buffers + 1, rows, places)) return is_valid.store(false);
      for (Index plane = planes.begin; plane < planes.end; ++plane)
        copy(static_cast<const char*>(buffers[0]) + plane * plane_bytes_, places, rows.size(),
             static_cast<char*>(buffers[strides_.size() + 1]) + (plane * count_ + rows.begin) * p_.row_bytes);
    });
    if (!is_valid) refuse(buffers + 1);
  }

 protected:
  static constexpr Index kMostRows = 1024;

  bool is_inside(Index index, Index size) const { return index < size && index >= (p_.from_end ? -size : 0); }

  // The row of a plane that each of the result's `rows` copies. False if an index is out of range.
  bool find_places(void* const* indices, Span rows, Index* places) const {
    std::fill_n(places, rows.size(), 0);
    const Index width = p_.shape.back();
    for (Index first = rows.begin, count; first < rows.end; first += count, places += count) {
      count = std::min(rows.end - first, width - first % width);
      for (std::size_t k = 0; k < strides_.size(); ++k) {
        const Index* line = static_cast<const Index*>(indices[k]);
        Index rest = first;
        for (std::size_t a = p_.shape.size(); a-- && rest; rest /= p_.shape[a]) line += rest % p_.shape[a] * strides_[k][a];
        const Index step = strides_[k].back(), size = p_.sizes[k];
        for (Index i = 0; i < count; ++i) {
          const Index index = line[i * step];
          if (!is_inside(index, size)) return false;
          places[i] = places[i] * size + (index < 0 ? index + size : index);
        }
      }
    }
    return true;
  }

  void copy(const char* from, const Index* places, Index count, char* to) const {
    const auto each = [&](Index bytes) SW_LAMBDA {
      for (Index i = 0; i < count; ++i) std::memcpy(to + i * bytes, from + places[i] * bytes, bytes);
    };
    p_.row_bytes == 4 ? each(4) : p_.row_bytes == 8 ? each(8) : p_.row_bytes == 1 ? each(1) : each(p_.row_bytes);
  }

  // The message does not depend on which thread met a bad index first.
  void refuse(void* const* indices) const {
    for (std::size_t k = 0; k < strides_.size(); ++k) {
      const Index* const all = static_cast<const Index*>(indices[k]);
      const Index count = input_bytes[input_bytes.size() - strides_.size() + k] / sizeof(Index);
      const auto [least, most] = std::minmax_element(all, all + count);
      for (const Index index : {*least, *most})
        if (!is_inside(index, p_.sizes[k]))
          throw OutOfRange("gather: index " + std::to_string(index) + " is out of range for an axis of size " +
                           std::to_string(p_.sizes[k]) + p_.where);
    }
    throw OutOfRange("gather: the indices changed while they were read");
  }

  GatherProblem p_;
  std::vector<std::vector<Index>> strides_;
  Index plane_bytes_ = p_.row_bytes, count_ = 1, block_, planes_;
  int threads_;
};

// One thread goes through the updates in order, so that the last for a cell stays.
class Scatter final : public Gather {
 public:
  explicit Scatter(const GatherProblem& problem) : Gather(problem, 1) {
    algorithm = "scatter";
    input_bytes.insert(input_bytes.begin() + 1, output_bytes[0]), output_bytes = {input_bytes[0]};
  }

  void run(void* const* buffers) const override {
    char* const y = static_cast<char*>(buffers[input_bytes.size()]);
    const char* const updates = static_cast<const char*>(buffers[1]);
    if (y != buffers[0]) std::memcpy(y, buffers[0], plane_bytes_);
    for (Index block = 0; block < ceil_div(count_, block_); ++block) {
      const Span rows = piece(block, block_, count_);
      Index places[kMostRows];
      if (!find_places(buffers + 2, rows, places)) refuse(buffers + 2);
      const auto each = [&](Index bytes) SW_LAMBDA {
        for (Index i = 0; i < rows.size(); ++i)
          std::memcpy(y + places[i] * bytes, updates + (rows.begin + i) * bytes, bytes);
      };
      p_.row_bytes == 4 ? each(4) : each(p_.row_bytes);
    }
  }
};

template <class Word, class Place>
class PlanePick final : public Kernel {
 public:
  PlanePick(Index planes, Index cells, Index count, Index channels, int threads)
      : planes_(planes), cells_(cells), count_(count), channels_(channels) {
    algorithm = "gather";
    const Index picked = planes * count * channels;
    input_bytes = {planes * cells * channels * Index(sizeof(Word)), picked * Index(sizeof(Place))};
    output_bytes = {picked * Index(sizeof(Word))};
    threads_ = threads_for(double(picked) * tuning::selection::kGatherCycles, threads);
  }

  void run(void* const* buffers) const override {
    const Index each = count_ * channels_, together = ceil_div(tuning::threads::kTaskElements, each);
    const Index height = even_piece(planes_, together), cells = cells_, channels = channels_;
    std::atomic<bool> is_valid = true;
    parallel_for(ceil_div(planes_, height), threads_, [&](Index task) {
      const Span planes = piece(task, height, planes_);
      bool is_outside = false;
      for (Index plane = planes.begin; plane < planes.end; ++plane) {
        const Word* const x = static_cast<const Word*>(buffers[0]) + plane * cells * channels;
        const Place* const places = static_cast<const Place*>(buffers[1]) + plane * each;
        Word* const y = static_cast<Word*>(buffers[2]) + plane * each;
        for (Index i = 0, channel = 0; i < each; ++i, channel = channel + 1 == channels ? 0 : channel + 1) {
          const Index place = places[i];
          is_outside |= place >= cells;
          y[i] = std::uint64_t(place) < std::uint64_t(cells) ? x[place * channels + channel] : 0;
        }
      }
      if (is_outside) is_valid = false;
    });
    if (!is_valid) throw OutOfRange("pick: an index is out of range for " + std::to_string(cells) + " cells");
  }

 private:
  Index planes_, cells_, count_, channels_;
  int threads_;
};

}  // namespace

KernelPtr plan_plane_pick(bool wide, bool wide_places, Index planes, Index cells, Index count, Index channels,
                          const Options& options) {
  const auto make = [&]<class Word>(Word) -> KernelPtr {
    if (wide_places) return std::make_shared<PlanePick<Word, Index>>(planes, cells, count, channels, options.threads);
    return std::make_shared<PlanePick<Word, std::int32_t>>(planes, cells, count, channels, options.threads);
  };
  return wide ? make(double()) : make(float());
}

KernelPtr plan_scatter(const GatherProblem& problem) { return std::make_shared<Scatter>(problem); }

KernelPtr plan_gather(const GatherProblem& problem, const Options& options) {
  return std::make_shared<Gather>(problem, options.threads);
}

}  // namespace stridewise
