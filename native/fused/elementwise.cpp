// Feeds a machine. Arrays that it cannot use where they lie pass through a buffer that fits the L1 cache.
#include <algorithm>

#include "fused/machine.h"
#include "fused/broadcast.h"
#include "runtime/threads.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

template <class T>
class Evaluator {
 public:
  explicit Evaluator(const Bytecode& bytecode) : machine_(bytecode), operands_(std::ssize(bytecode.operands)) {
    for (const auto* arrays : {&bytecode.operands, &bytecode.results})
      for (const BytecodeArray& array : *arrays) broadcasts_.emplace_back(array, bytecode.results[0].shape);
    room_ = kBuffer / std::ssize(broadcasts_) / kSlack * kSlack;
    chunk_ = std::min<Index>(room_ - kSlack, tuning::elementwise::kChunkBytes / sizeof(T)) / kBlock * kBlock;
    all_in_place_ = true;
    for (Index a = 0; a < std::ssize(broadcasts_); ++a) all_in_place_ &= is_uniform(a) || lies_ready(a);
  }

  const Machine<T>& machine() const { return machine_; }
  Index elements() const { return broadcasts_.back().elements; }
  std::vector<Index> bytes(Index first, Index past) const {
    std::vector<Index> sizes;
    for (Index a = first; a < past; ++a)
      sizes.push_back(broadcasts_[a].elements * (broadcasts_[a].boolean ? 1 : sizeof(T)));
    return sizes;
  }

  void evaluate(void* const* arrays, const Runs& runs) const {
    Buffers buffers;
    // Whole blocks are read where they lie. What remains of each row is packed together with the others.
    const Index whole = runs.count / kBlock * kBlock, rest = runs.count - whole;
    if (whole && all_in_place_) {
      for (Index a = 0; a < std::ssize(broadcasts_); ++a) buffers.pointers[a] = static_cast<T*>(arrays[a]);
      machine_.run(buffers.pointers, {runs.first, whole, runs.rows, runs.pitch});
    } else if (whole) {
      std::fill_n(buffers.stretches, operands_, -1);
      const Mode mode = whole * runs.rows > 2 * chunk_ ? Mode::reusing : Mode::plain;
      for (Index row = 0; row < runs.rows; ++row)
        for (Index i = 0; i < whole; i += chunk_)
          pass(arrays, {runs.first + row * runs.pitch + i, std::min(chunk_, whole - i)}, mode, buffers);
    }
    if (!rest) return;
    const Index together = runs.rows > 1 ? chunk_ / rest : 1;
    for (Index row = 0; row < runs.rows; row += together)
      pass(arrays, {runs.first + row * runs.pitch + whole, rest, std::min(together, runs.rows - row), runs.pitch},
           Mode::packed, buffers);
  }

 private:
  static constexpr Index kBlock = Machine<T>::kBlock, kSlack = 64 / sizeof(T);
  static constexpr Index kBuffer = Bytecode::kMostArrays * (512 / sizeof(T) + kSlack);

  // On the stack, since a convolution holds the thread's scratch while its epilogue runs.
  struct Buffers {
    alignas(64) T elements[kBuffer];
    T* pointers[Bytecode::kMostArrays + 2];
    Index stretches[Bytecode::kMostArrays];  // Which stretch of an operand its buffer holds the start of, or -1.
  };

  // `reusing` keeps repeating operands from one pass for the next. `packed` puts every array through its buffer.
  enum class Mode { plain, reusing, packed };

  bool is_uniform(Index a) const { return a < operands_ && !broadcasts_[a].boolean && broadcasts_[a].elements == 1; }
  bool lies_ready(Index a) const { return !broadcasts_[a].boolean && broadcasts_[a].dense(); }

  // Where the elements of `runs` now lie.
  T* buffered(const void* array, const Broadcast& broadcast, const Runs& runs, Mode mode, T* buffer,
              Index& held) const {
    const auto fill_from = [&](const Runs& wanted) {
      if (broadcast.boolean)
        gather(buffer, static_cast<const std::uint8_t*>(array), broadcast, wanted);
      else
        gather(buffer, static_cast<const T*>(array), broadcast, wanted);
    };
    if (mode == Mode::reusing && broadcast.stretch && broadcast.period + chunk_ + kSlack <= room_) {
      const Index stretch = runs.first / broadcast.stretch, within = runs.first % broadcast.stretch;
      if (within + runs.count <= broadcast.stretch) {
        if (held != stretch) fill_from({runs.first - within, std::min(broadcast.stretch, broadcast.period + chunk_)});
        held = stretch;
        return buffer + within % broadcast.period;
      }
    }
    held = -1;
    // Leftovers in the unused lanes might be subnormal, and so slow.
    if (mode == Mode::packed) fill(buffer + round_up(runs.count * runs.rows, kBlock) - kBlock, T(0), kBlock);
    fill_from(runs);
    return buffer;
  }

  void pass(void* const* arrays, const Runs& runs, Mode mode, Buffers& buffers) const {
    T** const pointers = buffers.pointers;
    const Index total = std::ssize(broadcasts_);
    for (Index a = 0; a < total; ++a) {
      T *const array = static_cast<T*>(arrays[a]), *const buffer = buffers.elements + a * room_;
      if (is_uniform(a))
        pointers[a] = array;
      else if (mode != Mode::packed && lies_ready(a))
        pointers[a] = array + runs.first;
      else
        pointers[a] =
            a < operands_ ? buffered(array, broadcasts_[a], runs, mode, buffer, buffers.stretches[a]) : buffer;
    }
    machine_.run(pointers, {0, round_up(runs.count * runs.rows, kBlock)});
    for (Index a = operands_; a < total; ++a) {
      if (broadcasts_[a].boolean)
        scatter(static_cast<std::uint8_t*>(arrays[a]), pointers[a], runs);
      else if (mode == Mode::packed)
        scatter(static_cast<T*>(arrays[a]), pointers[a], runs);
    }
  }

  Machine<T> machine_;
  Index operands_;
  Index room_, chunk_;  // Elements in each array's buffer, and in a pass.
  std::vector<Broadcast> broadcasts_;
  bool all_in_place_;
};

template <class T>
class ElementwiseKernel final : public Kernel {
 public:
  ElementwiseKernel(const Bytecode& bytecode, const Options& options)
      : evaluator_(bytecode),
        threads_(
            threads_for(evaluator_.machine().cycles * double(evaluator_.elements()) / kLanes<T>, options.threads)) {
    const Index operands = std::ssize(bytecode.operands);
    algorithm = "fused";
    if (evaluator_.machine().computes) arithmetic(this, options);
    input_bytes = evaluator_.bytes(0, operands),
    output_bytes = evaluator_.bytes(operands, operands + std::ssize(bytecode.results));
  }

  void run(void* const* buffers) const override {
    const Index total = evaluator_.elements(),
                most = std::min(tuning::threads::kTaskElements, ceil_div(total, threads_));
    const Index size = round_up(even_piece(total, most), Machine<T>::kBlock);
    parallel_for(ceil_div(total, size), threads_, [&](Index task) {
      const Span span = piece(task, size, total);
      evaluator_.evaluate(buffers, {span.begin, span.size()});
    });
  }

 private:
  Evaluator<T> evaluator_;
  int threads_;
};

template <class T>
class ElementwiseEpilogue final : public Epilogue {
 public:
  ElementwiseEpilogue(const Bytecode& bytecode, const std::optional<ActivationForm>& form)
      : evaluator_(bytecode), form_(form) {
    operand_bytes = evaluator_.bytes(1, std::ssize(bytecode.operands));
    // Only now are the sizes known. A residual that is broadcast is left to the machine.
    if (form && bytecode.operands[form->residual].shape != bytecode.operands[0].shape) form_.reset();
  }

  std::optional<Activation> activation(void* const* operands) const override {
    if (!form_) return std::nullopt;
    Activation resolved = form_->numbers;
    if (form_->residual) resolved.residual = operands[form_->residual - 1];
    if (form_->gain) resolved.gain *= *static_cast<const T*>(operands[form_->gain - 1]);
    if (form_->offset) resolved.offset += *static_cast<const T*>(operands[form_->offset - 1]);
    return resolved;
  }

  void apply(void* const* operands, void* result, const Runs& runs) const override {
    void* arrays[Bytecode::kMostArrays];
    const Index others = std::ssize(operand_bytes);
    for (Index a = 0; a < others; ++a) arrays[a + 1] = operands[a];
    arrays[0] = arrays[others + 1] = result;
    evaluator_.evaluate(arrays, runs);
  }

 private:
  Evaluator<T> evaluator_;
  std::optional<ActivationForm> form_;
};

}  // namespace

KernelPtr plan_elementwise(const Bytecode& bytecode, const Options& options) {
  return with_float(bytecode.element,
                    [&]<class T>(T) -> KernelPtr { return std::make_shared<ElementwiseKernel<T>>(bytecode, options); });
}

std::shared_ptr<Epilogue> plan_epilogue(const Bytecode& bytecode, const std::optional<ActivationForm>& form) {
  return with_float(bytecode.element, [&]<class T>(T) -> std::shared_ptr<Epilogue> {
    return std::make_shared<ElementwiseEpilogue<T>>(bytecode, form);
  });
}

}  // namespace stridewise
