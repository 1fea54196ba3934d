// Finding out whether a program is a gate, by running it on gates in place of numbers.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <variant>

#include "fused/fused.h"

namespace stridewise {
namespace {

// What is known of a value: nothing, that it is one number, or that it is a gate of the convolution's sum.
using Known = std::variant<std::monostate, double, Gate>;

// Merging a larger number with others could lose digits that the program keeps.
bool is_modest(double number) { return std::abs(number) <= 1024; }

bool is_unbounded(const Gate& gate) { return gate.low == -HUGE_VAL && gate.high == HUGE_VAL; }
bool is_linear(const Gate& gate) {
  return gate.curve == Curve::none && !gate.multiplies && gate.shift == 0 && is_unbounded(gate);
}

// On the way to a gate, a curve may also be shifted: erf(u) is 2 normal(u sqrt(2)) - 1.
Known curved(Opcode function, const Known& value) {
  const Gate* const gate = std::get_if<Gate>(&value);
  if (!gate || !is_linear(*gate) || gate->addend) return {};
  if (function == Opcode::sigmoid) return Gate{.curve = Curve::logistic, .rate = gate->scale};
  if (function != Opcode::erf) return {};
  return Gate{.scale = 2, .shift = -1, .curve = Curve::normal, .rate = gate->scale * std::numbers::sqrt2};
}

Known scaled(Gate gate, double factor) {
  if (!is_modest(factor) || std::abs(factor) < 1e-4) return {};
  for (double* part : {&gate.scale, &gate.shift, &gate.low, &gate.high, &gate.offset}) *part *= factor;
  if (factor < 0) std::swap(gate.low, gate.high);
  return gate;
}

Known shifted(Gate gate, double term) {
  if (!is_modest(term)) return {};
  if (gate.multiplies)
    gate.offset += term;
  else
    gate.shift += term, gate.low += term, gate.high += term;
  return gate;
}

Known product(const Gate& a, const Gate& b) {
  for (auto [linear, other] : {std::pair(a, b), std::pair(b, a)}) {
    if (!is_linear(linear) || other.multiplies) continue;
    other.multiplies = true;
    return scaled(other, linear.scale);
  }
  return {};
}

Known combine(Opcode opcode, Known a, Known b) {
  const bool commutes = opcode != Opcode::subtract && opcode != Opcode::divide;
  if (commutes && std::holds_alternative<double>(a)) std::swap(a, b);
  if (!std::holds_alternative<Gate>(a)) return {};
  Gate gate = std::get<Gate>(a);
  if (const Gate* other = std::get_if<Gate>(&b); other && opcode == Opcode::multiply) return product(gate, *other);
  if (!std::holds_alternative<double>(b)) return {};
  const double number = std::get<double>(b);
  if (opcode == Opcode::add || opcode == Opcode::subtract) return shifted(gate, commutes ? number : -number);
  if (opcode == Opcode::multiply || opcode == Opcode::divide) return scaled(gate, commutes ? number : 1 / number);
  if ((opcode != Opcode::maximum && opcode != Opcode::minimum) || gate.multiplies || std::isnan(number)) return {};
  for (double* bound : {&gate.low, &gate.high})
    *bound = opcode == Opcode::maximum ? std::max(*bound, number) : std::min(*bound, number);
  return gate;
}

}  // namespace

std::optional<Gate> as_gate(const Program& program, void* const* operands) {
  const int result = int(program.operands.size());
  std::vector<Known> values(result + 1 + program.temporaries);
  values.insert(values.end(), program.constants.begin(), program.constants.end());
  for (int n = 1; n < result; ++n) {
    const ProgramArray& operand = program.operands[n];
    if (operand.boolean || !std::ranges::all_of(operand.shape, [](Index size) { return size == 1; })) continue;
    values[n] = program.element == Element::float32 ? *static_cast<const float*>(operands[n - 1])
                                                    : *static_cast<const double*>(operands[n - 1]);
  }

  const std::vector<Instruction>& code = program.instructions;
  Known held;
  std::size_t next = 0;
  values[0] = Gate{};
  if (code.size() > 2 && code[0].opcode == Opcode::load && code[1].opcode == Opcode::add) {
    const auto [sum, other] = std::minmax(code[0].a, code[1].a);
    const bool is_array = sum == 0 && other > 0 && other < result && !program.operands[other].boolean;
    if (is_array && program.operands[other].shape == program.operands[0].shape)
      held = Gate{.addend = operands[other - 1]}, values[0] = {}, next = 2;
  }
  for (; next < code.size(); ++next) {
    const auto [opcode, a, b] = code[next];
    if (opcode == Opcode::load)
      held = values[a];
    else if (opcode == Opcode::store)
      values[a] = held;
    else if (opcode == Opcode::multiply_add)
      held = combine(Opcode::add, combine(Opcode::multiply, held, values[a]), values[b]);
    else if (opcode == Opcode::add_product)
      held = combine(Opcode::add, held, combine(Opcode::multiply, values[a], values[b]));
    else
      held = sources_of(opcode) == 1 ? combine(opcode, held, values[a])
             : sources_of(opcode)    ? Known{}
                                     : curved(opcode, held);
  }
  const Gate* const gate = std::get_if<Gate>(&values[result]);
  if (!gate) return std::nullopt;
  const bool has_kernel =
      program.element == Element::float32 && gate->multiplies && gate->shift == 0 && is_unbounded(*gate);
  return gate->curve == Curve::none || has_kernel ? std::optional(*gate) : std::nullopt;
}

}  // namespace stridewise
