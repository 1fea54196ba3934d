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
  explicit Evaluator(const Program& program)
      : machine_(program, uniform_operands(program)), operands_(std::ssize(program.operands)) {
    for (const auto* arrays : {&program.operands, &program.results})
      for (const ProgramArray& array : *arrays) broadcasts_.emplace_back(array, program.results[0].shape);
    room_ = kBuffer / std::ssize(broadcasts_) / kSlack * kSlack;
    chunk_ = std::min<Index>(room_ - kSlack, tuning::elementwise::kChunkBytes / sizeof(T)) / kBlock * kBlock;
    all_in_place_ = true;
    for (Index a = 0; a < std::ssize(broadcasts_); ++a) all_in_place_ &= is_uniform(a) || lies_ready(a);
  }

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
  static constexpr Index kBuffer = Program::kMostArrays * (512 / sizeof(T) + kSlack);

  // On the stack, since a convolution holds the thread's scratch while its epilogue runs.
  struct Buffers {
    alignas(64) T elements[kBuffer];
    T* pointers[Program::kMostArrays + 2];
    Index stretches[Program::kMostArrays];  // Which stretch of an operand its buffer holds the start of, or -1.
  };

  // `reusing` keeps repeating operands from one pass for the next. `packed` puts every array through its buffer.
  enum class Mode { plain, reusing, packed };

  static std::vector<bool> uniform_operands(const Program& program) {
    std::vector<bool> uniform;
    for (const ProgramArray& operand : program.operands)
      uniform.push_back(!operand.boolean && std::ranges::all_of(operand.shape, [](Index size) { return size == 1; }));
    return uniform;
  }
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

// Roughly the cycles that a vector takes.
double cycles_of(const Program& program) {
  using namespace tuning::elementwise;
  double cycles = kArrayCycles * double(program.operands.size() + program.results.size());
  for (const Instruction& instruction : program.instructions)
    cycles += sources_of(instruction.opcode) ? kInstructionCycles : kFunctionCycles;
  return cycles;
}

// Whether it only compares or picks values, which is no slower on subnormal ones.
bool only_picks(Opcode opcode) {
  return opcode == Opcode::absolute || opcode == Opcode::sign || opcode == Opcode::load || opcode == Opcode::store ||
         opcode == Opcode::select || (Opcode::maximum <= opcode && opcode <= Opcode::greater_equal);
}

template <class T>
class ProgramKernel final : public Kernel {
 public:
  ProgramKernel(const Program& program, int threads)
      : evaluator_(program),
        threads_(threads_for(cycles_of(program) * double(evaluator_.elements()) / kLanes<T>, threads)) {
    const Index operands = std::ssize(program.operands);
    algorithm = "fused";
    input_bytes = evaluator_.bytes(0, operands),
    output_bytes = evaluator_.bytes(operands, operands + std::ssize(program.results));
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
class ProgramEpilogue final : public Epilogue {
 public:
  ProgramEpilogue(const Program& program, bool exact) : evaluator_(program), program_(program), exact_(exact) {
    operand_bytes = evaluator_.bytes(1, std::ssize(program.operands));
  }

  std::optional<Gate> gate(void* const* operands) const override {
    return exact_ ? std::nullopt : as_gate(program_, operands);
  }

  void apply(void* const* operands, void* result, const Runs& runs) const override {
    void* arrays[Program::kMostArrays];
    const Index others = std::ssize(operand_bytes);
    for (Index a = 0; a < others; ++a) arrays[a + 1] = operands[a];
    arrays[0] = arrays[others + 1] = result;
    evaluator_.evaluate(arrays, runs);
  }

 private:
  Evaluator<T> evaluator_;
  Program program_;
  bool exact_;
};

}  // namespace

KernelPtr plan_program(const Program& program, const Options& options) {
  const KernelPtr kernel = with_float(program.element, [&]<class T>(T) -> KernelPtr {
    return std::make_shared<ProgramKernel<T>>(program, options.threads);
  });
  return std::ranges::all_of(program.instructions, only_picks, &Instruction::opcode) ? kernel
                                                                                     : arithmetic(kernel, options);
}

std::shared_ptr<Epilogue> plan_epilogue(const Program& program, bool exact) {
  return with_float(program.element, [&]<class T>(T) -> std::shared_ptr<Epilogue> {
    return std::make_shared<ProgramEpilogue<T>>(program, exact);
  });
}

}  // namespace stridewise
