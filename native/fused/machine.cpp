#include "fused/machine.h"

#include <span>

#include "fused/functions.h"

namespace stridewise {
namespace {

// What is known of an instruction's sources. A bound is a constant `a` that is not NaN.
enum Form { kVaried = 0, kUniformA = 1, kUniformB = 2, kUniformBoth = 3, kBound = 2 };

constexpr int code_of(Opcode opcode, int form) { return 4 * int(opcode) + form; }
constexpr Opcode opcode_of(int code) { return Opcode(code / 4); }

// A source as a function from a vector's place in the block to that vector.
template <bool Uniform, class T>
SW_INLINE auto reader(const T* source) {
  if constexpr (Uniform) return [value = splat(*source)](int) SW_LAMBDA { return value; };
  else return [source](int k) SW_LAMBDA { return load(source + k * kLanes<T>); };
}

}  // namespace

template <class T>
Machine<T>::Machine(const Program& program, const std::vector<bool>& uniform)
    : arrays_(int(program.operands.size() + program.results.size())), constants_(program.constants.begin(), program.constants.end()) {
  const int first_constant = arrays_ + program.temporaries;
  const auto is_uniform = [&](int n) { return n >= first_constant || (n < std::ssize(uniform) && uniform[n]); };
  const auto source = [&](int n) {
    if (n >= first_constant) return Source{arrays_ + 1, n - first_constant, 0};
    return n >= arrays_ ? Source{arrays_, (n - arrays_) * int(kBlock), 0} : Source{n, 0, is_uniform(n) ? 0 : -1};
  };
  for (const auto& [opcode, a, b] : program.instructions) {
    int form = (sources_of(opcode) > 0 && is_uniform(a)) * kUniformA + (sources_of(opcode) > 1 && is_uniform(b)) * kUniformB;
    if ((opcode == Opcode::maximum || opcode == Opcode::minimum) && a >= first_constant && !std::isnan(constants_[a - first_constant]))
      form = kBound;
    steps_.push_back({code_of(opcode, form), source(a), source(b)});
  }
}

// The cases of an opcode. `value` is the register's next vector, from its last, x, and the sources', a and b.
#define SW_EACH_VECTOR _Pragma("GCC unroll 8") for (int k = 0; k < kVectors; ++k)
#define SW_UNARY(opcode, value)                             \
  case code_of(Opcode::opcode, kVaried):                    \
    SW_EACH_VECTOR {                                        \
      const V x = r[k];                                     \
      r[k] = value;                                         \
    }                                                       \
    break;
#define SW_BINARY_FORM(opcode, form, value)                 \
  case code_of(Opcode::opcode, form): {                     \
    const auto from_a = reader<form != kVaried>(at(step.a)); \
    SW_EACH_VECTOR {                                        \
      [[maybe_unused]] const V x = r[k], a = from_a(k);     \
      r[k] = value;                                         \
    }                                                       \
    break;                                                  \
  }
#define SW_TERNARY_FORM(opcode, form, value)                            \
  case code_of(Opcode::opcode, form): {                                 \
    const auto from_a = reader<(form & kUniformA) != 0>(at(step.a));    \
    const auto from_b = reader<(form & kUniformB) != 0>(at(step.b));    \
    SW_EACH_VECTOR {                                                    \
      const V x = r[k], a = from_a(k), b = from_b(k);                   \
      r[k] = value;                                                     \
    }                                                                   \
    break;                                                              \
  }
#define SW_BINARY(opcode, value) SW_BINARY_FORM(opcode, kVaried, value) SW_BINARY_FORM(opcode, kUniformA, value)
#define SW_TERNARY(opcode, value)                                                     \
  SW_TERNARY_FORM(opcode, kVaried, value) SW_TERNARY_FORM(opcode, kUniformA, value)   \
  SW_TERNARY_FORM(opcode, kUniformB, value) SW_TERNARY_FORM(opcode, kUniformBoth, value)

template <class T>
void Machine<T>::run(T** arrays, const Runs& runs) const {
  using V = Vec<T>;
  alignas(64) T temporaries[Program::kMostTemporaries * kBlock], spilled[kBlock];
  arrays[arrays_] = temporaries, arrays[arrays_ + 1] = const_cast<T*>(constants_.data());
  const auto truth = [](Mask<T> holds) SW_LAMBDA { return V(holds & Mask<T>(splat(T(1)))); };
  const std::span<const Step> steps = steps_;
  V r[kVectors] = {};
  for (Index i = runs.first, end = i + runs.count, rows = runs.rows; rows;) {
    const auto at = [&](const Source& source) SW_LAMBDA { return arrays[source.array] + source.offset + (i & source.moves); };
    for (const Step& step : steps) {
      switch (step.code) {
        SW_UNARY(absolute, magnitude<T>(x))
        SW_UNARY(square, x * x)
        SW_BINARY(load, a)
        SW_BINARY(add, x + a)
        SW_BINARY(subtract, x - a)
        SW_BINARY(reversed_subtract, a - x)
        SW_BINARY(multiply, x * a)
        SW_BINARY(divide, x / a)
        SW_BINARY(reversed_divide, a / x)
        SW_BINARY(maximum, a != a ? a : at_least(x, a))
        SW_BINARY(minimum, a != a ? a : at_most(x, a))
        SW_BINARY_FORM(maximum, kBound, at_least(x, a))
        SW_BINARY_FORM(minimum, kBound, at_most(x, a))
        SW_BINARY(equal, truth(x == a))
        SW_BINARY(not_equal, truth(x != a))
        SW_BINARY(less, truth(x < a))
        SW_BINARY(less_equal, truth(x <= a))
        SW_BINARY(greater, truth(x > a))
        SW_BINARY(greater_equal, truth(x >= a))
        SW_TERNARY(multiply_add, x * a + b)
        SW_TERNARY(add_product, x + a * b)
        SW_TERNARY(select, x != 0 ? a : b)
        case code_of(Opcode::store, kVaried): {
          T* const target = at(step.a);
          SW_EACH_VECTOR store(target + k * kLanes<T>, r[k]);
          break;
        }
        default:
          SW_EACH_VECTOR store(spilled + k * kLanes<T>, r[k]);
          apply_function(opcode_of(step.code), spilled, kBlock);
          SW_EACH_VECTOR r[k] = load(spilled + k * kLanes<T>);
      }
    }
    if ((i += kBlock) == end) end += runs.pitch, i = end - runs.count, --rows;
  }
}

template class Machine<float>;
template class Machine<double>;

}  // namespace stridewise
