// Feeds a machine. Arrays that it cannot use where they lie pass through a buffer that fits the L1 cache.
#include <algorithm>

#include "fused/machine.h"
#include "runtime/threads.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

// Where an array's elements lie, by flat position in the program's shape.
struct Placement {
  struct Axis {
    Index size, stride;
  };
  std::vector<Axis> axes;  // The fastest first, with neighbours merged.
  Index elements = 1;
  bool boolean;

  Placement(const ProgramArray& array, const std::vector<Index>& shape) : boolean(array.boolean) {
    for (Index a = std::ssize(shape) - 1; a >= 0; elements *= array.shape[a], --a) {
      if (shape[a] == 1) continue;
      const Index stride = array.shape[a] == 1 ? 0 : elements;
      if (!axes.empty() && !axes.back().stride == !stride) axes.back().size *= shape[a];
      else axes.push_back({shape[a], stride});
    }
    if (axes.empty()) axes.push_back({1, 1});
  }
  bool dense() const { return axes.size() == 1 && axes[0].stride; }
};

// These three may write up to a vector past `count`.
template <class T>
SW_INLINE void fill(T* target, T value, Index count) {
  for (Index i = 0; i < count; i += kLanes<T>) store(target + i, splat(value));
}

template <class T>
SW_INLINE void fetch(T* target, const T* source, Index count, const T* end) {
  Index i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) {
    store(target + i, load(source + i));
    asm("");  // Or this may become a call of memcpy, which is slow for short runs.
  }
  if (i < count) store(target + i, load_some(source + i, count - i, end));
}

template <class T>
SW_INLINE void fetch(T* __restrict target, const std::uint8_t* source, Index count, const std::uint8_t*) {
  for (Index i = 0; i < count; ++i) target[i] = source[i] != 0;
}

template <class T, class Stored>
void gather(T* target, const Stored* array, const Placement& placement, const Runs runs) {
  const Stored* const end = array + placement.elements;
  if (placement.dense()) {
    for (Index row = 0; row < runs.rows; ++row) fetch(target + row * runs.count, array + runs.first + row * runs.pitch, runs.count, end);
    return;
  }
  const auto* const axes = placement.axes.data();
  const Index rank = std::ssize(placement.axes);
  for (Index row = 0; row < runs.rows; ++row) {
    Index at[64], rest = runs.first + row * runs.pitch;
    const Stored* source = array;
    for (Index a = 0; a < rank; ++a) {
      at[a] = a + 1 < rank ? rest % axes[a].size : rest;
      if (a + 1 < rank) rest /= axes[a].size;
      if (a) source += at[a] * axes[a].stride;
    }
    for (Index left = runs.count, start = at[0];; start = 0) {
      const Index count = std::min(left, axes[0].size - start);
      if (axes[0].stride) fetch(target, source + start, count, end);
      else fill(target, std::is_same_v<Stored, T> ? T(*source) : T(*source != 0), count);
      target += count, left -= count;
      if (!left) break;
      Index a = 1;
      for (; ++at[a] == axes[a].size; ++a) source -= (axes[a].size - 1) * axes[a].stride, at[a] = 0;
      source += axes[a].stride;
    }
  }
}

template <class T>
void scatter(T* array, const T* source, const Runs runs) {
  for (Index row = 0; row < runs.rows; ++row, source += runs.count)
    for (Index i = 0; i < runs.count; i += kLanes<T>) store_some(array + runs.first + row * runs.pitch + i, load(source + i), runs.count - i);
}

template <class T>
void scatter(std::uint8_t* __restrict array, const T* source, const Runs runs) {
  for (Index row = 0; row < runs.rows; ++row, source += runs.count)
    for (Index i = 0; i < runs.count; ++i) array[runs.first + row * runs.pitch + i] = source[i] != 0;
}

template <class T>
class Evaluator {
 public:
  explicit Evaluator(const Program& program) : machine_(program, uniform_operands(program)), operands_(std::ssize(program.operands)) {
    for (const auto* arrays : {&program.operands, &program.results})
      for (const ProgramArray& array : *arrays) placements_.emplace_back(array, program.results[0].shape);
    chunk_ = std::min<Index>(kBuffer / std::ssize(placements_) - kSlack, 4096 / sizeof(T)) / kBlock * kBlock;
    all_in_place_ = true;
    for (Index a = 0; a < std::ssize(placements_); ++a) all_in_place_ &= is_uniform(a) || lies_ready(a);
  }

  Index elements() const { return placements_.back().elements; }
  std::vector<Index> bytes(Index first, Index past) const {
    std::vector<Index> sizes;
    for (Index a = first; a < past; ++a) sizes.push_back(placements_[a].elements * (placements_[a].boolean ? 1 : sizeof(T)));
    return sizes;
  }

  void evaluate(void* const* arrays, const Runs& runs) const {
    // Whole blocks are read where they lie. What remains of each row is packed together with the others.
    const Index whole = runs.count / kBlock * kBlock, rest = runs.count - whole;
    if (whole && all_in_place_) {
      T* pointers[Program::kMostArrays + 2];
      for (Index a = 0; a < std::ssize(placements_); ++a) pointers[a] = static_cast<T*>(arrays[a]);
      machine_.run(pointers, {runs.first, whole, runs.rows, runs.pitch});
    } else if (whole) {
      for (Index row = 0; row < runs.rows; ++row)
        for (Index i = 0; i < whole; i += chunk_) pass(arrays, {runs.first + row * runs.pitch + i, std::min(chunk_, whole - i)}, false);
    }
    if (!rest) return;
    const Index together = runs.rows > 1 ? chunk_ / rest : 1;
    for (Index row = 0; row < runs.rows; row += together)
      pass(arrays, {runs.first + row * runs.pitch + whole, rest, std::min(together, runs.rows - row), runs.pitch}, true);
  }

 private:
  static constexpr Index kBlock = Machine<T>::kBlock, kSlack = 64 / sizeof(T);
  // On the stack, since a convolution holds the thread's scratch while its epilogue runs.
  static constexpr Index kBuffer = Program::kMostArrays * (512 / sizeof(T) + kSlack);

  static std::vector<bool> uniform_operands(const Program& program) {
    std::vector<bool> uniform;
    for (const ProgramArray& operand : program.operands)
      uniform.push_back(!operand.boolean && std::ranges::all_of(operand.shape, [](Index size) { return size == 1; }));
    return uniform;
  }
  bool is_uniform(Index a) const { return a < operands_ && !placements_[a].boolean && placements_[a].elements == 1; }
  bool lies_ready(Index a) const { return !placements_[a].boolean && placements_[a].dense(); }

  void pass(void* const* arrays, const Runs& runs, bool packed) const {
    alignas(64) T buffer[kBuffer];
    T* pointers[Program::kMostArrays + 2];
    const Index count = runs.count * runs.rows, padded = round_up(count, kBlock), total = std::ssize(placements_);
    T* free = buffer;
    for (Index a = 0; a < total; ++a) {
      if (is_uniform(a) || (!packed && lies_ready(a))) {
        pointers[a] = static_cast<T*>(arrays[a]) + (is_uniform(a) ? 0 : runs.first);
        continue;
      }
      pointers[a] = free, free += padded + kSlack;
      if (a >= operands_) continue;
      // Leftovers in the unused lanes might be subnormal, and so slow.
      if (padded > count) fill(pointers[a] + padded - kBlock, T(0), kBlock);
      if (placements_[a].boolean) gather(pointers[a], static_cast<const std::uint8_t*>(arrays[a]), placements_[a], runs);
      else gather(pointers[a], static_cast<const T*>(arrays[a]), placements_[a], runs);
    }
    machine_.run(pointers, {0, padded});
    for (Index a = operands_; a < total; ++a) {
      if (placements_[a].boolean) scatter(static_cast<std::uint8_t*>(arrays[a]), pointers[a], runs);
      else if (packed) scatter(static_cast<T*>(arrays[a]), pointers[a], runs);
    }
  }

  Machine<T> machine_;
  Index operands_, chunk_;
  std::vector<Placement> placements_;
  bool all_in_place_;
};

// Roughly the cycles that a vector takes.
double cycles_of(const Program& program) {
  double cycles = 1.5 * double(program.operands.size() + program.results.size());
  for (const Instruction& instruction : program.instructions) cycles += sources_of(instruction.opcode) ? 0.5 : 10;
  return cycles;
}

template <class T>
class ProgramKernel final : public Kernel {
 public:
  ProgramKernel(const Program& program, int threads)
      : evaluator_(program), threads_(threads_for(cycles_of(program) * double(evaluator_.elements()) / kLanes<T>, threads)) {
    const Index operands = std::ssize(program.operands);
    algorithm = "fused";
    input_bytes = evaluator_.bytes(0, operands), output_bytes = evaluator_.bytes(operands, operands + std::ssize(program.results));
  }

  void run(void* const* buffers) const override {
    const Index total = evaluator_.elements(), size = round_up(even_piece(total, std::min<Index>(16384, ceil_div(total, threads_))), Machine<T>::kBlock);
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
class ProgramEpilogue final : public Epilogue {
 public:
  explicit ProgramEpilogue(const Program& program) : evaluator_(program) { operand_bytes = evaluator_.bytes(1, std::ssize(program.operands)); }

  void apply(void* const* operands, void* result, const Runs& runs) const override {
    void* arrays[Program::kMostArrays];
    const Index others = std::ssize(operand_bytes);
    for (Index a = 0; a < others; ++a) arrays[a + 1] = operands[a];
    arrays[0] = arrays[others + 1] = result;
    evaluator_.evaluate(arrays, runs);
  }

 private:
  Evaluator<T> evaluator_;
};

}  // namespace

KernelPtr plan_program(const Program& program, const Options& options) {
  return with_float(program.element, [&]<class T>(T) -> KernelPtr { return std::make_shared<ProgramKernel<T>>(program, options.threads); });
}

std::shared_ptr<Epilogue> plan_epilogue(const Program& program) {
  return with_float(program.element, [&]<class T>(T) -> std::shared_ptr<Epilogue> { return std::make_shared<ProgramEpilogue<T>>(program); });
}

}  // namespace stridewise
