#include "fused/machine.h"

namespace stridewise {
namespace {

// How a source is read: not at all, as a block, or as one value.
enum class Form { unused, varied, uniform };

// Whether an operation does arithmetic, or only compares and picks.
enum class Effect { computes, picks };

template <class T, class Bits>
SW_INLINE Vec<T> truth(Bits holds) {
  return Vec<T>(holds & Mask<T>(splat(T(1))));
}

// The operations that are short enough to work on the register itself. A truth value is 1 or 0.
template <class T, class Row>
void list_operations(Row&& row) {
  using V = Vec<T>;
  using enum Effect;
  row("absolute", picks, [](V x) SW_LAMBDA { return magnitude<T>(x); });
  row("sign", picks, [](V x) SW_LAMBDA { return x > 0 ? splat(T(1)) : x < 0 ? splat(T(-1)) : magnitude<T>(x); });
  row("square", computes, [](V x) SW_LAMBDA { return x * x; });
  row("add", computes, [](V x, V y) SW_LAMBDA { return x + y; });
  row("subtract", computes, [](V x, V y) SW_LAMBDA { return x - y; });
  row("multiply", computes, [](V x, V y) SW_LAMBDA { return x * y; });
  row("divide", computes, [](V x, V y) SW_LAMBDA { return x / y; });
  row("maximum", picks, [](V x, V y) SW_LAMBDA { return y != y ? y : at_least(x, y); });
  row("minimum", picks, [](V x, V y) SW_LAMBDA { return y != y ? y : at_most(x, y); });
  row("equal", picks, [](V x, V y) SW_LAMBDA { return truth<T>(x == y); });
  row("not_equal", picks, [](V x, V y) SW_LAMBDA { return truth<T>(x != y); });
  row("less", picks, [](V x, V y) SW_LAMBDA { return truth<T>(x < y); });
  row("less_equal", picks, [](V x, V y) SW_LAMBDA { return truth<T>(x <= y); });
  row("greater", picks, [](V x, V y) SW_LAMBDA { return truth<T>(x > y); });
  row("greater_equal", picks, [](V x, V y) SW_LAMBDA { return truth<T>(x >= y); });
  row("where", picks, [](V condition, V x, V y) SW_LAMBDA { return condition != 0 ? x : y; });
  // The assembler's own. The bounds are not NaN.
  row("load", picks, [](V, V x) SW_LAMBDA { return x; });
  row("at_least", picks, [](V x, V bound) SW_LAMBDA { return at_least(x, bound); });
  row("at_most", picks, [](V x, V bound) SW_LAMBDA { return at_most(x, bound); });
  row("multiply_add", computes, [](V x, V y, V z) SW_LAMBDA { return x * y + z; });
  row("add_product", computes, [](V x, V y, V z) SW_LAMBDA { return x + y * z; });
}

template <class Op, bool Swapped, Form A, Form B, class V>
SW_INLINE V next_value(V r, V a, V b) {
  if constexpr (A == Form::unused)
    return Op{}(r);
  else if constexpr (B == Form::unused)
    return Swapped ? Op{}(a, r) : Op{}(r, a);
  else
    return Op{}(r, a, b);
}

template <Form How, class T>
SW_INLINE Vec<T> read(const T* source, int k) {
  if constexpr (How == Form::unused)
    return Vec<T>{};
  else if constexpr (How == Form::varied)
    return load(source + k * kLanes<T>);
  else
    return splat(*source);
}

// The functions of steps. K counts the vectors of the register, r.
template <class T, class = std::make_integer_sequence<int, kBlockVectors>>
struct Steps;

template <class T, int... K>
struct Steps<T, std::integer_sequence<int, K...>> {
  using Step = MachineStep<T>;
  using Function = typename Step::Function;
  template <int>
  using V = Vec<T>;

  template <class Op, bool Swapped = false, Form A = Form::unused, Form B = Form::unused>
  static void compute(const Step* step, T* const* arrays, Index position, V<K>... r) {
    const T *const a = step->a.at(arrays, position), *const b = step->b.at(arrays, position);
    step[1].function(step + 1, arrays, position, next_value<Op, Swapped, A, B>(r, read<A>(a, K), read<B>(b, K))...);
  }

  template <bool Last>
  static void write(const Step* step, T* const* arrays, Index position, V<K>... r) {
    T* const target = step->a.at(arrays, position);
    (store(target + K * kLanes<T>, r), ...);
    if constexpr (!Last) step[1].function(step + 1, arrays, position, r...);
  }

  // Long functions work in memory, at source `a`, so that there is one copy of each.
  static void call(const Step* step, T* const* arrays, Index position, V<K>... r) {
    T* const block = step->a.at(arrays, position);
    (store(block + K * kLanes<T>, r), ...);
    step->in_memory(block, Machine<T>::kBlock);
    step[1].function(step + 1, arrays, position, load(block + K * kLanes<T>)...);
  }

  static SW_INLINE void start(const Step* step, T* const* arrays, Index position) {
    step->function(step, arrays, position, V<K>{}...);
  }

  template <class Op>
  static Function* choose(bool swapped, Form a, Form b) {
    using enum Form;
    if constexpr (std::is_invocable_v<Op, Vec<T>>) {
      return compute<Op>;
    } else if constexpr (std::is_invocable_v<Op, Vec<T>, Vec<T>>) {
      if (swapped) return a == varied ? compute<Op, true, varied> : compute<Op, true, uniform>;
      return a == varied ? compute<Op, false, varied> : compute<Op, false, uniform>;
    } else {
      if (a == varied) return b == varied ? compute<Op, false, varied, varied> : compute<Op, false, varied, uniform>;
      return b == varied ? compute<Op, false, uniform, varied> : compute<Op, false, uniform, uniform>;
    }
  }
};

}  // namespace

template <class T>
Machine<T>::Machine(const Bytecode& bytecode)
    : arrays_(int(bytecode.operands.size() + bytecode.results.size())),
      constants_(bytecode.constants.begin(), bytecode.constants.end()) {
  using namespace tuning::elementwise;
  using Source = typename MachineStep<T>::Source;
  const int first_constant = arrays_ + bytecode.temporaries;
  const auto form = [&](int n) {
    const bool is_operand = n < std::ssize(bytecode.operands);
    return n >= first_constant || (is_operand && bytecode.operands[n].is_uniform()) ? Form::uniform : Form::varied;
  };
  const auto source = [&](int n) {
    if (n >= first_constant) return Source{arrays_ + 1, n - first_constant, 0};
    return n >= arrays_ ? Source{arrays_, (n - arrays_) * int(kBlock), 0}
                        : Source{n, 0, form(n) == Form::varied ? -1 : 0};
  };
  const Source spare{arrays_, bytecode.temporaries * int(kBlock), 0};
  cycles = kArrayCycles * arrays_;
  for (const Instruction& given : bytecode.instructions) {
    MachineStep<T> step{nullptr, source(given.a), source(given.b), nullptr};
    if (given.operation == "store")
      step.function =
          &given == &bytecode.instructions.back() ? Steps<T>::template write<true> : Steps<T>::template write<false>;
    list_operations<T>([&]<class Op>(std::string_view name, Effect effect, Op) {
      if (name != given.operation) return;
      step.function = Steps<T>::template choose<Op>(given.swapped, form(given.a), form(given.b));
      computes |= effect == Effect::computes;
    });
    if (!step.function) step = {Steps<T>::call, spare, spare, find_function<T>(given.operation)}, computes = true;
    cycles += step.in_memory ? kFunctionCycles : kInstructionCycles;
    steps_.push_back(step);
  }
}

template <class T>
void Machine<T>::run(T** arrays, const Runs& runs) const {
  alignas(64) T temporaries[(Bytecode::kMostTemporaries + 1) * kBlock];
  arrays[arrays_] = temporaries, arrays[arrays_ + 1] = const_cast<T*>(constants_.data());
  const MachineStep<T>* const first = steps_.data();
  for (Index row = 0; row < runs.rows; ++row)
    for (Index i = runs.first + row * runs.pitch, end = i + runs.count; i < end; i += kBlock)
      Steps<T>::start(first, arrays, i);
}

template class Machine<float>;
template class Machine<double>;

}  // namespace stridewise
