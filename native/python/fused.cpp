// The Python face of fused/fused.h. Sizes and source numbers are checked here.
#include "fused/fused.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

using Shape = std::vector<Index>;

void check_shape(const Shape& shape) {
  double elements = 1;
  for (const Index size : shape) require(size > 0, "the native core takes no empty array"), elements *= double(size);
  require(elements < 0x1p56, "the arrays are too large for 64-bit offsets");
}

void make_program(Program* self, Element element, const Shape& shape, const std::vector<std::pair<Shape, bool>>& operands,
                  const std::vector<bool>& boolean_results, int temporaries, const std::vector<double>& constants,
                  const std::vector<std::tuple<Opcode, int, int>>& instructions) {
  const Index arrays = std::ssize(operands) + std::ssize(boolean_results);
  require(!boolean_results.empty() && arrays <= Program::kMostArrays, "the program has no result, or too many arrays");
  require(temporaries >= 0 && temporaries <= Program::kMostTemporaries, "the program has too many temporaries");
  check_shape(shape);
  Program program{floating(element), {}, {}, temporaries, constants, {}};
  for (const auto& [sizes, boolean] : operands) {
    require(sizes.size() == shape.size(), "an operand has another rank than the results");
    for (std::size_t a = 0; a < shape.size(); ++a) require(sizes[a] == 1 || sizes[a] == shape[a], "an operand does not broadcast");
    program.operands.push_back({sizes, boolean});
  }
  for (const bool boolean : boolean_results) program.results.push_back({shape, boolean});
  for (const auto& [opcode, a, b] : instructions) {
    for (const int source : {a, b}) require(source >= 0 && source < arrays + temporaries + std::ssize(constants), "no such source");
    require(opcode != Opcode::store || (a >= std::ssize(operands) && a < arrays + temporaries), "only results and temporaries are written");
    program.instructions.push_back({opcode, a, b});
  }
  new (self) Program(std::move(program));
}

void bind_programs(nb::module_& module) {
  nb::enum_<Opcode> opcodes(module, "Opcode");
#define SW_OPCODE(name) opcodes.value(#name, Opcode::name);
  SW_OPCODE(absolute) SW_OPCODE(square) SW_OPCODE(sign) SW_OPCODE(sqrt) SW_OPCODE(exp) SW_OPCODE(log) SW_OPCODE(tanh)
  SW_OPCODE(sigmoid) SW_OPCODE(erf) SW_OPCODE(floor) SW_OPCODE(ceil) SW_OPCODE(rint) SW_OPCODE(load) SW_OPCODE(store)
  SW_OPCODE(add) SW_OPCODE(subtract) SW_OPCODE(reversed_subtract) SW_OPCODE(multiply) SW_OPCODE(divide)
  SW_OPCODE(reversed_divide) SW_OPCODE(maximum) SW_OPCODE(minimum) SW_OPCODE(equal) SW_OPCODE(not_equal) SW_OPCODE(less)
  SW_OPCODE(less_equal) SW_OPCODE(greater) SW_OPCODE(greater_equal) SW_OPCODE(multiply_add) SW_OPCODE(add_product) SW_OPCODE(select)
#undef SW_OPCODE
  nb::class_<Program>(module, "Program").def("__init__", make_program);
  module.attr("most_arrays") = Program::kMostArrays;
  module.attr("most_temporaries") = Program::kMostTemporaries;
  module.def("plan_program", plan_program);
  module.def("plan_epilogue", [](const Program& program) {
    require(program.results.size() == 1 && !program.operands.empty() && program.operands[0].shape == program.results[0].shape &&
            !program.operands[0].boolean && !program.results[0].boolean, "an epilogue's one result must replace its first operand");
    return plan_epilogue(program);
  });
}

}  // namespace

void bind_fused(nb::module_& module) {
  bind_programs(module);
}

}  // namespace stridewise
