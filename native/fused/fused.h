// The kernels between the convolutions: elementwise chains, sums, normalisation, resampling and copies.
#pragma once

#include <algorithm>

#include "kernel.h"

namespace stridewise {

// For a machine with one register, r. machine.cpp and functions.cpp list the operations.
// Sources are numbered through the operands, the results, the temporaries and then the constants.
struct Instruction {
  std::string operation;
  int a, b;
  bool swapped;  // Whether an operation of two values takes (a, r), and not (r, a).
};

struct BytecodeArray {
  std::vector<Index> shape;  // Of the results' rank. An operand's sizes may be 1, and are then stretched.
  bool boolean;              // Whether it holds a byte for each element.

  bool is_uniform() const {
    return !boolean && std::ranges::all_of(shape, [](Index size) { return size == 1; });
  }
};

struct Bytecode {
  static constexpr int kMostArrays = 48, kMostTemporaries = 24;

  Element element;
  std::vector<BytecodeArray> operands, results;
  int temporaries;
  std::vector<double> constants;
  std::vector<Instruction> instructions;  // The last is a store.
};

// (operands...) -> (results...). A lone result may lie exactly on an operand of its shape and type.
KernelPtr plan_elementwise(const Bytecode&, const Options&);

// An activation, and the operands that hold its residual, multiply its gain and add to its offset. 0 stands for none.
struct ActivationForm {
  Activation numbers;
  int residual, gain, offset;
};

// Operand 0 is what the convolution gave, and the one result replaces it. An activation does the same work faster.
std::shared_ptr<Epilogue> plan_epilogue(const Bytecode&, const std::optional<ActivationForm>&);

// An array [outer][rows][kept][run], in groups: one for each position along `outer` and `kept`.
struct Grouping {
  Element element;
  Index outer, rows, kept, run;

  Index groups() const { return outer * kept; }
  Index members() const { return rows * run; }
  Index bytes() const { return groups() * members() * size_of(element); }
};

// x -> each group's sum, or its mean
KernelPtr plan_sum(const Grouping&, bool mean, const Options&);

// (x, y) -> the same of x * y
KernelPtr plan_sum_of_products(const Grouping&, bool mean, const Options&);

// x -> y, within each group. Either `rows` or `run` is 1.
KernelPtr plan_softmax(const Grouping&, bool log, const Options&);

enum class Normalization {
  layer,       // x -> y
  layer_grad,  // (dy, x) -> dx
  batch,       // (x, scale, bias) -> (y, mean, variance)
  fixed,       // (x, scale, bias, mean, variance) -> y
  batch_grad,  // (dy, x, scale, mean, variance) -> (dx, dscale, dbias)
};

// An epilogue, if there is one, works on the first result, and its operands follow the other inputs.
KernelPtr plan_normalization(const Grouping&, Normalization, double eps, std::shared_ptr<const Epilogue>,
                             const Options&);

// Along `axis`, output o is the sum of weights[o][t] * x[cells[o][t]] over the taps t whose weight is not 0.
struct Blend {
  Index axis, taps;
  std::vector<Index> cells;
  std::vector<double> weights;
};

// x -> y, by one blend after another, each along an axis of its own.
KernelPtr plan_resample(Element, const std::vector<Index>& shape, const std::vector<Blend>&, const Options&);

// Some neighbours in each row of one part.
struct Piece {
  Index part, start, count;
};

// (parts...) -> rows that are `pieces` of theirs, side by side. `widths` are those of the parts' rows. All is in bytes.
KernelPtr plan_pick(Index rows, const std::vector<Index>& widths, const std::vector<Piece>&, const Options&);

// Some elements of an array. All is in bytes.
struct View {
  Index bytes, offset;
  std::vector<Index> strides;
};

// x -> y, whose `target` takes the `source` of x. Both views have `shape`. The rest of y is zero.
KernelPtr plan_copy(Element, const std::vector<Index>& shape, const View& source, const View& target, const Options&);

struct Patch {
  std::vector<Index> shape;
  View target;
};

// (x, *pieces) -> y: x with each piece in the `target` of its patch. If y is x, nothing else is copied.
KernelPtr plan_update(Element, const std::vector<Patch>&, const Options&);

}  // namespace stridewise
