// Copies as kernels, so that a replay need not stop for them.
#include <numeric>

#include "fused/fused.h"
#include "runtime/threads.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

class Concatenate final : public Kernel {
 public:
  Concatenate(Index rows, const std::vector<Index>& widths, int threads)
      : rows_(rows), width_(std::accumulate(widths.begin(), widths.end(), Index(0))), widths_(widths) {
    algorithm = "copy";
    for (const Index width : widths) input_bytes.push_back(rows * width);
    output_bytes = {rows * width_};
    threads_ = threads_for(double(rows * width_) / 8, threads);
  }

  void run(void* const* buffers) const override {
    // A task writes a block of the result: many short rows, or a piece of a long one.
    constexpr Index kTaskBytes = 32768;
    const Index across = ceil_div(width_, kTaskBytes), height = even_piece(rows_, kTaskBytes / width_);
    char* const joined = static_cast<char*>(buffers[widths_.size()]);
    parallel_for(across * ceil_div(rows_, height), threads_, [&](Index task) {
      const Span rows = piece(task / across, height, rows_), columns = piece(task % across, kTaskBytes, width_);
      for (Index part = 0, start = 0; start < columns.end; start += widths_[part++]) {
        const Index width = widths_[part], first = std::max(start, columns.begin),
                    count = std::min(start + width, columns.end) - first;
        const auto copy_rows = [&, from = static_cast<const char*>(buffers[part]),
                                pitch = width_](Index bytes) SW_LAMBDA {
          for (Index row = rows.begin; row < rows.end; ++row)
            std::memcpy(joined + row * pitch + first, from + row * width + (first - start), bytes);
        };
        if (count == 4)
          copy_rows(4);  // A single channel of channels-last images.
        else if (count > 0)
          copy_rows(count);
      }
    });
  }

 private:
  Index rows_, width_;
  std::vector<Index> widths_;
  int threads_;
};

class Copy final : public Kernel {
 public:
  Copy(Element element, const std::vector<Index>& shape, const View& source, const View& target, int threads)
      : element_(element), shape_(shape), source_(source), target_(target), threads_(threads) {
    algorithm = "copy";
    input_bytes = {source.bytes}, output_bytes = {target.bytes};
    has_gaps_ = std::accumulate(shape.begin(), shape.end(), size_of(element), std::multiplies()) < target.bytes;
  }

  void run(void* const* buffers) const override {
    constexpr Index kTaskBytes = 65536;
    char *const from = static_cast<char*>(buffers[0]), *const to = static_cast<char*>(buffers[1]);
    if (has_gaps_)
      parallel_for(ceil_div(target_.bytes, kTaskBytes), threads_for(double(target_.bytes) / 16, threads_),
                   [&](Index task) {
                     const Span span = piece(task, kTaskBytes, target_.bytes);
                     std::memset(to + span.begin, 0, span.size());
                   });
    convert({from + source_.offset, element_, source_.strides}, {to + target_.offset, element_, target_.strides},
            shape_, threads_);
  }

 private:
  Element element_;
  std::vector<Index> shape_;
  View source_, target_;
  int threads_;
  bool has_gaps_;
};

}  // namespace

KernelPtr plan_concatenate(Index rows, const std::vector<Index>& widths, const Options& options) {
  return std::make_shared<Concatenate>(rows, widths, options.threads);
}

KernelPtr plan_copy(Element element, const std::vector<Index>& shape, const View& source, const View& target,
                    const Options& options) {
  return std::make_shared<Copy>(element, shape, source, target, options.threads);
}

}  // namespace stridewise
