#include "fused/sliced.h"

#include "fused/machine.h"
#include "runtime/threads.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

template <class T>
class SlicedKernel final : public Kernel {
 public:
  SlicedKernel(const Bytecode& bytecode, std::vector<SlicedOperand> operands, const Options& options)
      : machine_(bytecode), operands_(std::move(operands)), shape_(bytecode.results[0].shape), width_(shape_.back()) {
    shape_.pop_back();
    for (const Index size : shape_) rows_ *= size;
    algorithm = "fused-slices";
    if (machine_.computes) arithmetic(this, options);
    for (const SlicedOperand& operand : operands_) input_bytes.push_back(operand.elements * sizeof(T));
    output_bytes = {rows_ * width_ * Index(sizeof(T))};
    threads_ = threads_for(machine_.cycles * double(rows_ * width_) / kLanes<T>, options.threads);
  }

  void run(void* const* buffers) const override {
    const Index share = std::min(tuning::threads::kTaskElements, ceil_div(rows_ * width_, threads_));
    const Index height = even_piece(rows_, ceil_div(share, width_)), parts = ceil_div(width_, std::max(share, 2 * kBlock));
    parallel_for(ceil_div(rows_, height) * parts, threads_, [&](Index task) {
      const Span rows = piece(task / parts, height, rows_);
      const Index part = task % parts, begin = width_ * part / parts, count = width_ * (part + 1) / parts - begin;
      for (Index row = rows.begin; row < rows.end; ++row) run_row(buffers, row, begin, count);
    });
  }

 private:
  static constexpr Index kBlock = Machine<T>::kBlock;
  static_assert(kBlock * sizeof(T) <= kLeastSlicedRowBytes);

  void run_row(void* const* buffers, Index row, Index begin, Index count) const {
    T* pointers[Bytecode::kMostArrays + 2];
    const std::size_t result = operands_.size();
    for (std::size_t k = 0; k < result; ++k) pointers[k] = static_cast<T*>(buffers[k]) + operands_[k].offset;
    pointers[result] = static_cast<T*>(buffers[result]) + row * width_;
    for (std::size_t a = shape_.size(); a-- && row; row /= shape_[a])
      for (std::size_t k = 0; k < result; ++k) pointers[k] += row % shape_[a] * operands_[k].strides[a];
    machine_.run(pointers, {begin, count / kBlock * kBlock});
    if (count % kBlock) machine_.run(pointers, {begin + count - kBlock, kBlock});  // It overlaps the one before.
  }

  Machine<T> machine_;
  std::vector<SlicedOperand> operands_;
  std::vector<Index> shape_;
  Index width_, rows_ = 1;
  int threads_;
};

}  // namespace

KernelPtr plan_sliced(const Bytecode& bytecode, std::vector<SlicedOperand> operands, const Options& options) {
  return with_float(bytecode.element, [&]<class T>(T) -> KernelPtr {
    return std::make_shared<SlicedKernel<T>>(bytecode, std::move(operands), options);
  });
}

}  // namespace stridewise
