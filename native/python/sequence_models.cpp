// The Python face of sequences/sequences.h. Sizes and the cells' descriptions are checked here.
#include "sequences/sequences.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

using Functions = std::vector<std::tuple<GateFunction::Kind, double, double>>;

void check_sizes(std::initializer_list<Index> sizes) {
  double elements = 1;
  for (const Index size : sizes) require(size > 0, "the native core takes no empty array"), elements *= double(size);
  require(elements < 0x1p52, "the arrays are too large for 64-bit offsets");
}

void make_recurrent_problem(RecurrentProblem* self, Element element, const std::array<Index, 4>& sizes, bool time_major,
                            bool has_lengths, CellKind cell, const std::vector<Index>& places,
                            const std::vector<std::pair<bool, Functions>>& given, double clip, bool peepholes,
                            bool coupled) {
  const auto [steps, batch, features, units] = sizes;
  check_sizes({steps, batch, features}), check_sizes({steps, batch, units});
  check_sizes({units, features}), check_sizes({units, units});
  const Index gates = cell == CellKind::rnn ? 1 : cell == CellKind::lstm ? 4 : 3;
  unsigned taken = 0;
  for (const Index place : places) taken |= place >= 0 && place < gates ? 1u << place : 0;
  require(std::ssize(places) == gates && taken + 1 == 1u << gates, "each gate needs a place of its own");
  require(gates != 3 || places[2] == 2, "a GRU's candidate comes last");
  require(cell == CellKind::lstm || !(peepholes || coupled), "only an LSTM has peepholes or coupled gates");
  require(given.size() == 1 || given.size() == 2, "a layer has one or two directions");
  std::vector<Direction> directions;
  for (const auto& [reverse, functions] : given) {
    require(std::ssize(functions) == std::max<Index>(gates - 1, 1), "the cell takes another number of functions");
    directions.push_back({reverse, {}});
    for (const auto& [kind, alpha, beta] : functions) directions.back().functions.push_back({kind, alpha, beta});
  }
  new (self) RecurrentProblem{floating(element), steps, batch,  features,   units, time_major, has_lengths,
                              cell,              places, directions, clip,       peepholes, coupled};
}

// An array's number of elements, and the shape, strides and offset of a view of it.
using Viewed = std::tuple<Index, std::vector<Index>, std::vector<Index>, Index>;

Matrices as_matrices(const Viewed& viewed, Index count, Index rows, Index columns, bool may_repeat_columns = false) {
  const auto& [elements, shape, strides, offset] = viewed;
  const Index rank = std::ssize(shape);
  check_sizes({elements}), check_sizes({count, rows}), check_sizes({columns});
  require(rank >= 2 && std::ssize(strides) == rank && shape[rank - 2] == rows && shape[rank - 1] == columns,
          "a view's matrices have the wrong shape");
  Matrices matrices{elements, offset, {}, strides[rank - 2], columns > 1 ? strides[rank - 1] : 1};
  double lowest = double(offset), highest = lowest, stacked = 1;
  for (Index a = 0; a < rank; ++a) {
    check_sizes({shape[a]});
    (strides[a] < 0 ? lowest : highest) += double(shape[a] - 1) * double(strides[a]);
    if (a < rank - 2) matrices.axes.push_back({shape[a], strides[a]}), stacked *= double(shape[a]);
  }
  require(stacked == double(count), "a view has the wrong number of matrices");
  require(lowest >= 0 && highest < double(elements), "a view reaches outside its array");
  require(matrices.column == 1 || (may_repeat_columns && !matrices.column), "a view's rows must be contiguous");
  return matrices;
}

void make_attention_problem(AttentionProblem* self, Element element, const std::array<Index, 6>& sizes,
                            const std::array<Viewed, 4>& views, const std::vector<std::pair<bool, Viewed>>& given,
                            double scale, double softcap, Index first, Index last, double fill) {
  const auto [heads, group, queries, keys, depth, value_depth] = sizes;
  check_sizes({heads, group, queries, value_depth});
  const Matrices q = as_matrices(views[0], heads * group, queries, depth), k = as_matrices(views[1], heads, keys, depth);
  const Matrices v = as_matrices(views[2], heads, keys, value_depth);
  const Matrices y = as_matrices(views[3], heads * group, queries, value_depth);
  require(y.elements == heads * group * queries * value_depth, "the result must fill its array");
  std::vector<AttentionMask> masks;
  for (const auto& [is_boolean, view] : given)
    masks.push_back({is_boolean, as_matrices(view, heads * group, queries, keys, true)});
  for (const Index bound : {first, last}) require(bound >= -queries && bound <= keys, "a bound lies beyond the keys");
  new (self) AttentionProblem{
      floating(element), heads, group, queries, keys, depth, value_depth, q, k, v, y, masks, scale, softcap, first, last, fill};
}

void bind_recurrence(nb::module_& module) {
  nb::enum_<CellKind>(module, "CellKind")
      .value("rnn", CellKind::rnn)
      .value("lstm", CellKind::lstm)
      .value("gru", CellKind::gru)
      .value("gru_linear", CellKind::gru_linear);
  // In the order of their declaration.
  static constexpr const char* kNames[] = {"sigmoid",     "tanh",         "relu", "affine",   "leaky_relu", "thresholded_relu",
                                           "scaled_tanh", "hard_sigmoid", "elu",  "softsign", "softplus"};
  static_assert(std::ssize(kNames) == int(GateFunction::Kind::softplus) + 1);
  nb::enum_<GateFunction::Kind> kinds(module, "GateFunction");
  for (int n = 0; n < std::ssize(kNames); ++n) kinds.value(kNames[n], GateFunction::Kind(n));
  nb::class_<RecurrentProblem>(module, "RecurrentProblem").def("__init__", make_recurrent_problem);
  module.def("plan_gate_packing", [](Element element, Index gates, Index units, Index depth, const Options& options) {
    return check_sizes({gates, units, depth}), plan_gate_packing(floating(element), gates, units, depth, options);
  });
  module.def("plan_recurrence", plan_recurrence);
  module.def("plan_recurrence_grad",
             [](const RecurrentProblem& problem, const std::vector<bool>& wanted, const Options& options) {
               require(std::ssize(wanted) == 4 + problem.states(), "each float input is wanted or not");
               return plan_recurrence_grad(problem, wanted, options);
             });
}

void bind_attention(nb::module_& module) {
  nb::class_<AttentionProblem>(module, "AttentionProblem").def("__init__", make_attention_problem);
  module.def("plan_attention", plan_attention);
  module.def("plan_attention_grad", plan_attention_grad);
}

}  // namespace

void bind_sequence_models(nb::module_& module) {
  bind_recurrence(module);
  bind_attention(module);
}

}  // namespace stridewise
