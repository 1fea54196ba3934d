// The Python face of fused/fused.h. Sizes and source numbers are checked here.
#include "fused/fused.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "fused/sliced.h"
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

void make_bytecode(Bytecode* self, Element element, const Shape& shape,
                   const std::vector<std::pair<Shape, bool>>& operands, const std::vector<bool>& boolean_results,
                   int temporaries, const std::vector<double>& constants,
                   const std::vector<std::tuple<std::string, int, int, bool>>& instructions) {
  const Index arrays = std::ssize(operands) + std::ssize(boolean_results);
  require(!boolean_results.empty() && arrays <= Bytecode::kMostArrays,
          "the bytecode has no result, or too many arrays");
  require(temporaries >= 0 && temporaries <= Bytecode::kMostTemporaries, "the bytecode has too many temporaries");
  require(!instructions.empty() && std::get<0>(instructions.back()) == "store", "bytecode ends with a store");
  check_shape(shape);
  Bytecode bytecode{floating(element), {}, {}, temporaries, constants, {}};
  for (const auto& [sizes, boolean] : operands) {
    require(sizes.size() == shape.size(), "an operand has another rank than the results");
    for (std::size_t a = 0; a < shape.size(); ++a)
      require(sizes[a] == 1 || sizes[a] == shape[a], "an operand does not broadcast");
    bytecode.operands.push_back({sizes, boolean});
  }
  for (const bool boolean : boolean_results) bytecode.results.push_back({shape, boolean});
  for (const auto& [operation, a, b, swapped] : instructions) {
    for (const int source : {a, b})
      require(source >= 0 && source < arrays + temporaries + std::ssize(constants), "no such source");
    require(operation != "store" || (a >= std::ssize(operands) && a < arrays + temporaries),
            "only results and temporaries are written");
    bytecode.instructions.push_back({operation, a, b, swapped});
  }
  new (self) Bytecode(std::move(bytecode));
}

KernelPtr checked_sliced(const Bytecode& bytecode, const std::vector<std::tuple<Index, Index, Shape>>& views,
                         const Options& options) {
  const Shape& shape = bytecode.results[0].shape;
  require(bytecode.results.size() == 1 && !bytecode.results[0].boolean && views.size() == bytecode.operands.size(),
          "there is one float result, and a view of each operand");
  require(!shape.empty() && shape.back() * size_of(bytecode.element) >= kLeastSlicedRowBytes, "the rows are too short");
  std::vector<SlicedOperand> operands;
  for (const auto& [elements, offset, strides] : views) {
    const BytecodeArray& operand = bytecode.operands[operands.size()];
    require(!operand.boolean && strides.size() + 1 == shape.size(), "an operand holds bools, or has another rank");
    double first = double(offset), last = first + double(operand.is_uniform() ? 0 : shape.back() - 1);
    for (std::size_t a = 0; a < strides.size(); ++a)
      (strides[a] < 0 ? first : last) += double(strides[a]) * double(shape[a] - 1);
    require(first >= 0 && last < double(elements) && elements < Index(1) << 50, "a view leaves its array");
    operands.push_back({elements, offset, strides});
  }
  return plan_sliced(bytecode, std::move(operands), options);
}

using ActivationTuple = std::tuple<std::string, double, double, double, double, bool, double, double, int, int, int>;

std::shared_ptr<Epilogue> checked_epilogue(const Bytecode& bytecode, const std::optional<ActivationTuple>& activation) {
  const std::vector<BytecodeArray>&operands = bytecode.operands, &results = bytecode.results;
  require(results.size() == 1 && !operands.empty() && operands[0].shape == results[0].shape && !operands[0].boolean &&
              !results[0].boolean,
          "an epilogue's one result must replace its first operand");
  if (!activation) return plan_epilogue(bytecode, std::nullopt);
  const auto& [name, scale, shift, low, high, multiplies, gain, offset, residual, gain_at, offset_at] = *activation;
  using enum Activation::Function;
  require(name == "clamp" || (bytecode.element == Element::float32 && (name == "sigmoid" || name == "normal_cdf")),
          "no such activation");
  for (const int n : {residual, gain_at, offset_at})
    require(n >= 0 && n < std::ssize(operands) && !operands[n].boolean, "an activation reads only float operands");
  const auto function = name == "clamp" ? clamp : name == "sigmoid" ? sigmoid : normal_cdf;
  return plan_epilogue(
      bytecode,
      ActivationForm{{function, scale, shift, low, high, multiplies, gain, offset}, residual, gain_at, offset_at});
}

void bind_elementwise(nb::module_& module) {
  nb::class_<Bytecode>(module, "Bytecode").def("__init__", make_bytecode);
  module.attr("most_arrays") = Bytecode::kMostArrays;
  module.attr("most_temporaries") = Bytecode::kMostTemporaries;
  module.def("plan_elementwise", plan_elementwise);
  module.attr("least_sliced_row_bytes") = kLeastSlicedRowBytes;
  module.def("plan_sliced", checked_sliced);
  module.def("plan_epilogue", checked_epilogue, nb::arg("bytecode"), nb::arg("activation").none());
}

void bind_groups(nb::module_& module) {
  nb::class_<Grouping>(module, "Grouping")
      .def("__init__", [](Grouping* self, Element element, Index outer, Index rows, Index kept, Index run) {
        check_shape({outer, rows, kept, run});
        new (self) Grouping{floating(element), outer, rows, kept, run};
      });
  nb::enum_<Normalization>(module, "Normalization")
      .value("layer", Normalization::layer)
      .value("layer_grad", Normalization::layer_grad)
      .value("batch", Normalization::batch)
      .value("fixed", Normalization::fixed)
      .value("batch_grad", Normalization::batch_grad);
  module.def("plan_sum", plan_sum);
  module.def("plan_sum_of_products", plan_sum_of_products);
  module.def(
      "plan_normalization",
      [](const Grouping& grouping, Normalization kind, double eps, std::shared_ptr<Epilogue> epilogue,
         const Options& options) {
        require(kind != Normalization::layer_grad || ((grouping.rows == 1 || grouping.run == 1) && !epilogue),
                "layer norm's gradient is along one axis, and takes no epilogue");
        return plan_normalization(grouping, kind, eps, std::move(epilogue), options);
      },
      nb::arg("grouping"), nb::arg("kind"), nb::arg("eps"), nb::arg("epilogue").none(), nb::arg("options"));
  module.def("plan_softmax", [](const Grouping& grouping, bool log, const Options& options) {
    require(grouping.rows == 1 || grouping.run == 1, "a softmax is along one axis");
    return plan_softmax(grouping, log, options);
  });
}

using ViewTuple = std::tuple<Index, Index, Shape>;

View checked_view(const ViewTuple& given, const Shape& shape, Element element) {
  const auto& [bytes, offset, strides] = given;
  require(strides.size() == shape.size(), "a view has another rank than the copy");
  double least = double(offset), most = least;
  for (std::size_t a = 0; a < shape.size(); ++a)
    (strides[a] < 0 ? least : most) += double(shape[a] - 1) * double(strides[a]);
  require(least >= 0 && most + double(size_of(element)) <= double(bytes), "a view reaches outside its array");
  return {bytes, offset, strides};
}

void bind_movement(nb::module_& module) {
  module.def("plan_resample", [](Element element, const Shape& shape,
                                 const std::vector<std::tuple<Index, Index, Shape, std::vector<double>>>& tables,
                                 const Options& options) {
    check_shape(shape);
    require(!tables.empty(), "there is nothing to blend");
    std::vector<Blend> blends;
    for (const auto& [axis, taps, cells, weights] : tables) {
      require(axis >= 0 && axis < std::ssize(shape), "no such axis");
      for (const Blend& earlier : blends) require(earlier.axis != axis, "an axis is blended twice");
      require(taps > 0 && !cells.empty() && std::ssize(cells) % taps == 0 && cells.size() == weights.size(),
              "a blend's rows are uneven");
      for (const Index cell : cells) require(cell >= 0 && cell < shape[axis], "a blend reads outside its axis");
      blends.push_back({axis, taps, cells, weights});
    }
    return plan_resample(floating(element), shape, blends, options);
  });
  // Here the widths and the pieces count elements.
  module.def("plan_pick", [](Index size, Index rows, Shape widths,
                             const std::vector<std::tuple<Index, Index, Index>>& given, const Options& options) {
    for (const Index width : widths) check_shape({size, rows, width + 1});
    std::vector<Piece> pieces;
    Index total = 0;
    for (const auto& [part, start, count] : given) {
      require(part >= 0 && part < std::ssize(widths), "no such part");
      require(start >= 0 && count >= 0 && count <= widths[part] - start, "a piece lies outside its row");
      pieces.push_back({part, start * size, count * size}), total += count;
    }
    check_shape({size, rows, total});
    for (Index& width : widths) width *= size;
    return plan_pick(rows, widths, pieces, options);
  });
  module.def("plan_update", [](Element element, const std::vector<std::pair<Shape, ViewTuple>>& targets,
                               const Options& options) {
    require(!targets.empty(), "an update needs a piece");
    std::vector<Patch> patches;
    for (const auto& [shape, target] : targets) {
      check_shape(shape);
      patches.push_back({shape, checked_view(target, shape, element)});
      require(patches.back().target.bytes == patches[0].target.bytes, "the pieces go into arrays of different sizes");
    }
    return plan_update(element, patches, options);
  });
  module.def("plan_copy", [](Element element, const Shape& shape, const ViewTuple& source, const ViewTuple& target,
                             const Options& options) {
    check_shape(shape);
    return plan_copy(element, shape, checked_view(source, shape, element), checked_view(target, shape, element),
                     options);
  });
}

}  // namespace

void bind_fused(nb::module_& module) {
  bind_elementwise(module);
  bind_groups(module);
  bind_movement(module);
}

}  // namespace stridewise
