#include "fused/machine.h"

#include "fused/functions.h"

namespace stridewise {
namespace {

// How a source is read: not at all, as a block, as one value, or as a constant that is not NaN.
enum class Form { unused, varied, uniform, bound };

template <Opcode Op, Form A, class T, class V = Vec<T>>
SW_INLINE V next_value(V r, V a, V b) {
  const Mask<T> one = Mask<T>(splat(T(1)));
  if constexpr (Op == Opcode::absolute)
    return magnitude<T>(r);
  else if constexpr (Op == Opcode::square)
    return r * r;
  else if constexpr (Op == Opcode::load)
    return a;
  else if constexpr (Op == Opcode::add)
    return r + a;
  else if constexpr (Op == Opcode::subtract)
    return r - a;
  else if constexpr (Op == Opcode::reversed_subtract)
    return a - r;
  else if constexpr (Op == Opcode::multiply)
    return r * a;
  else if constexpr (Op == Opcode::divide)
    return r / a;
  else if constexpr (Op == Opcode::reversed_divide)
    return a / r;
  else if constexpr (Op == Opcode::maximum)
    return A == Form::bound ? at_least(r, a) : a != a ? a : at_least(r, a);
  else if constexpr (Op == Opcode::minimum)
    return A == Form::bound ? at_most(r, a) : a != a ? a : at_most(r, a);
  else if constexpr (Op == Opcode::equal)
    return V((r == a) & one);
  else if constexpr (Op == Opcode::not_equal)
    return V((r != a) & one);
  else if constexpr (Op == Opcode::less)
    return V((r < a) & one);
  else if constexpr (Op == Opcode::less_equal)
    return V((r <= a) & one);
  else if constexpr (Op == Opcode::greater)
    return V((r > a) & one);
  else if constexpr (Op == Opcode::greater_equal)
    return V((r >= a) & one);
  else if constexpr (Op == Opcode::multiply_add)
    return r * a + b;
  else if constexpr (Op == Opcode::add_product)
    return r + a * b;
  else
    return r != 0 ? a : b;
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

  template <Opcode Op, Form A = Form::unused, Form B = Form::unused>
  static void compute(const Step* step, T* const* arrays, Index position, V<K>... r) {
    const T *const a = step->a.at(arrays, position), *const b = step->b.at(arrays, position);
    step[1].function(step + 1, arrays, position, next_value<Op, A, T>(r, read<A>(a, K), read<B>(b, K))...);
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
    apply_function(step->opcode, block, Machine<T>::kBlock);
    step[1].function(step + 1, arrays, position, load(block + K * kLanes<T>)...);
  }

  static SW_INLINE void start(const Step* step, T* const* arrays, Index position) {
    step->function(step, arrays, position, V<K>{}...);
  }

  template <Opcode Op>
  static Function* choose(Form a, Form b, bool last) {
    constexpr Form varied = Form::varied, uniform = Form::uniform;
    if constexpr (Op == Opcode::store) {
      return last ? write<true> : write<false>;
    } else if constexpr (Op == Opcode::absolute || Op == Opcode::square) {
      return compute<Op>;
    } else if constexpr (sources_of(Op) == 0) {
      return call;
    } else if constexpr (sources_of(Op) == 1) {
      constexpr Form bound = Op == Opcode::maximum || Op == Opcode::minimum ? Form::bound : uniform;
      return a == varied ? compute<Op, varied> : a == uniform ? compute<Op, uniform> : compute<Op, bound>;
    } else {
      if (a == varied) return b == varied ? compute<Op, varied, varied> : compute<Op, varied, uniform>;
      return b == varied ? compute<Op, uniform, varied> : compute<Op, uniform, uniform>;
    }
  }
};

}  // namespace

template <class T>
Machine<T>::Machine(const Program& program, const std::vector<bool>& uniform)
    : arrays_(int(program.operands.size() + program.results.size())),
      constants_(program.constants.begin(), program.constants.end()) {
  using Source = typename MachineStep<T>::Source;
  const int first_constant = arrays_ + program.temporaries;
  const auto form = [&](int n) {
    if (n >= first_constant) return std::isnan(constants_[n - first_constant]) ? Form::uniform : Form::bound;
    return n < std::ssize(uniform) && uniform[n] ? Form::uniform : Form::varied;
  };
  const auto source = [&](int n) {
    if (n >= first_constant) return Source{arrays_ + 1, n - first_constant, 0};
    return n >= arrays_ ? Source{arrays_, (n - arrays_) * int(kBlock), 0}
                        : Source{n, 0, form(n) == Form::varied ? -1 : 0};
  };
  const Source spare{arrays_, program.temporaries * int(kBlock), 0};
  for (const Instruction& given : program.instructions) {
    MachineStep<T> step{nullptr, sources_of(given.opcode) ? source(given.a) : spare, source(given.b), given.opcode};
    const Form a = form(given.a), b = form(given.b);
    unroll<int(Opcode::select) + 1>([&](auto op) SW_LAMBDA {
      if (op == int(given.opcode))
        step.function = Steps<T>::template choose<Opcode(op())>(a, b, &given == &program.instructions.back());
    });
    steps_.push_back(step);
  }
}

template <class T>
void Machine<T>::run(T** arrays, const Runs& runs) const {
  alignas(64) T temporaries[(Program::kMostTemporaries + 1) * kBlock];
  arrays[arrays_] = temporaries, arrays[arrays_ + 1] = const_cast<T*>(constants_.data());
  const MachineStep<T>* const first = steps_.data();
  for (Index row = 0; row < runs.rows; ++row)
    for (Index i = runs.first + row * runs.pitch, end = i + runs.count; i < end; i += kBlock)
      Steps<T>::start(first, arrays, i);
}

template class Machine<float>;
template class Machine<double>;

}  // namespace stridewise
