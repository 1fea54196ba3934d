// Copies as kernels, so that a sequence of them need not stop for them.
#include <numeric>

#include "fused/fused.h"
#include "runtime/threads.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

class Pick final : public Kernel {
 public:
  Pick(Index rows, const std::vector<Index>& widths, const std::vector<Piece>& pieces, int threads)
      : rows_(rows), widths_(widths), pieces_(pieces) {
    algorithm = "copy";
    for (const Index width : widths) input_bytes.push_back(rows * width);
    for (const Piece& piece : pieces) width_ += piece.count;
    output_bytes = {rows * width_};
    threads_ =
        threads_for(double(rows) * (double(width_) / tuning::copies::kBytesPerCycle + double(pieces.size())), threads);
  }

  void run(void* const* buffers) const override {
    // A task writes a block of the result, piece by piece: some short rows, or a part of a long one.
    using tuning::copies::kTaskBytes;
    const Index across = ceil_div(width_, kTaskBytes), height = even_piece(rows_, kTaskBytes / width_);
    parallel_for(across * ceil_div(rows_, height), threads_, [&](Index task) {
      const Span rows = piece(task / across, height, rows_), columns = piece(task % across, kTaskBytes, width_);
      char* const joined = static_cast<char*>(buffers[widths_.size()]) + rows.begin * width_;
      Index at = 0;
      for (auto each = pieces_.begin(); at < columns.end; at += each++->count) {
        const Index pitch = widths_[each->part], first = std::max(at, columns.begin);
        const Index count = std::min(at + each->count, columns.end) - first;
        if (count <= 0) continue;
        const char* const from = static_cast<const char*>(buffers[each->part]) + rows.begin * pitch + each->start;
        copy_rows(joined + first, width_, from + (first - at), pitch, rows.size(), count);
      }
    });
  }

 private:
  static SW_INLINE void copy_rows(char* to, Index to_pitch, const char* from, Index from_pitch, Index rows,
                                  Index bytes) {
    const auto each_row = [&](auto&& copy) SW_LAMBDA {
      for (Index row = 0; row < rows; ++row) copy(to + row * to_pitch, from + row * from_pitch);
    };
    if (bytes == 4)  // A single channel of channels-last images.
      each_row([](char* target, const char* source) SW_LAMBDA { std::memcpy(target, source, 4); });
    else if (bytes >= kVectorBytes && bytes <= tuning::copies::kInlineBytes)
      each_row([&](char* target, const char* source) SW_LAMBDA {
        for_each_vector<char>(bytes, [&](Index i) SW_LAMBDA { store(target + i, in_register(load(source + i))); });
      });
    else
      each_row([&](char* target, const char* source) SW_LAMBDA { std::memcpy(target, source, bytes); });
  }

  Index rows_, width_ = 0;
  std::vector<Index> widths_;
  std::vector<Piece> pieces_;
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
    constexpr Index kTaskBytes = tuning::copies::kClearedTaskBytes;
    char *const from = static_cast<char*>(buffers[0]), *const to = static_cast<char*>(buffers[1]);
    if (has_gaps_)
      parallel_for(ceil_div(target_.bytes, kTaskBytes),
                   threads_for(double(target_.bytes) / tuning::copies::kClearedBytesPerCycle, threads_),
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

class Update final : public Kernel {
 public:
  Update(Element element, const std::vector<Patch>& patches, int threads)
      : element_(element), patches_(patches), threads_(threads) {
    algorithm = "copy";
    input_bytes = output_bytes = {patches[0].target.bytes};
    for (const Patch& patch : patches) {
      std::vector<Index>& strides = dense_strides_.emplace_back(patch.shape.size());
      Index bytes = size_of(element);
      for (Index axis = std::ssize(strides) - 1; axis >= 0; --axis) strides[axis] = bytes, bytes *= patch.shape[axis];
      input_bytes.push_back(bytes);
    }
    table_bytes = patches.size() * 4 * sizeof(Patch);
  }

  void run(void* const* buffers) const override {
    char *const x = static_cast<char*>(buffers[0]), *const y = static_cast<char*>(buffers[input_bytes.size()]);
    const Index size = size_of(element_);
    if (x != y) convert({x, element_, {size}}, {y, element_, {size}}, {output_bytes[0] / size}, threads_);
    for (std::size_t p = 0; p < patches_.size(); ++p) {
      const auto& [shape, target] = patches_[p];
      convert({static_cast<char*>(buffers[p + 1]), element_, dense_strides_[p]},
              {y + target.offset, element_, target.strides}, shape, threads_);
    }
  }

 private:
  Element element_;
  std::vector<Patch> patches_;
  std::vector<std::vector<Index>> dense_strides_;
  int threads_;
};

}  // namespace

KernelPtr plan_update(Element element, const std::vector<Patch>& patches, const Options& options) {
  return std::make_shared<Update>(element, patches, options.threads);
}

KernelPtr plan_pick(Index rows, const std::vector<Index>& widths, const std::vector<Piece>& pieces,
                    const Options& options) {
  return std::make_shared<Pick>(rows, widths, pieces, options.threads);
}

KernelPtr plan_copy(Element element, const std::vector<Index>& shape, const View& source, const View& target,
                    const Options& options) {
  return std::make_shared<Copy>(element, shape, source, target, options.threads);
}

}  // namespace stridewise
