// The kernels on sequences: recurrent layers and attention.
#pragma once

#include <array>

#include "kernel.h"

namespace stridewise {

// The gates' roles are, in order: for an LSTM input, forget, candidate and output; for a GRU reset, update and
// candidate. A `gru` resets the state before its product with the candidate's weights, and a `gru_linear` after it.
enum class CellKind { rnn, lstm, gru, gru_linear };

struct GateFunction {
  enum class Kind {
    sigmoid,
    tanh,
    relu,
    affine,
    leaky_relu,
    thresholded_relu,
    scaled_tanh,
    hard_sigmoid,
    elu,
    softsign,
    softplus,
  };
  Kind kind;
  double alpha, beta;
};

struct Direction {
  bool reverse;
  std::vector<GateFunction> functions;  // Of the gates, of the candidate, and of an LSTM's memory. An RNN has one.
};

// With D directions, G gates and H units, the inputs are
//   x [batch][steps][features], w [D][G * H][features], r [D][G * H][H], vectors [D][(G + extras) * H],
//   h [D][batch][H], for an LSTM c as h is, and if it `has_lengths`, int64 lengths [batch].
// `vectors` are the biases, and then an LSTM's three peepholes or the bias of a `gru_linear`'s recurrent candidate.
// The results are y [batch][steps][D * H], and the last h and c. With `time_major`, x and y have their steps first.
struct RecurrentProblem {
  Element element;
  Index steps, batch, features, units;
  bool time_major, has_lengths;
  CellKind cell;
  std::vector<Index> places;  // Where each role's gate lies in the weights. A GRU's candidate is last.
  std::vector<Direction> directions;
  double clip;
  bool peepholes, coupled;

  Index gates() const { return std::ssize(places); }
  Index extras() const { return peepholes ? 3 : cell == CellKind::gru_linear; }
  Index states() const { return cell == CellKind::lstm ? 2 : 1; }
  Index positions() const { return steps * batch; }

  // The workspace is [D][planes][positions][H]: each gate's input, the h before the step, and the cell's `operand`.
  Index planes() const { return gates() + 1 + (cell != CellKind::rnn); }
};

// weights [gates][units][depth] -> the same in the order in which a step reads them
KernelPtr plan_gate_packing(Element, Index gates, Index units, Index depth, const Options&);

// (inputs, [w and r as `plan_gate_packing` gives them]) -> results, and with `saves`, a workspace
KernelPtr plan_recurrence(const RecurrentProblem&, bool saves, bool prepacked, const Options&);

// (inputs, the results' gradients, workspace) -> the gradients of those float inputs that are `wanted`
KernelPtr plan_recurrence_grad(const RecurrentProblem&, const std::vector<bool>& wanted, const Options&);

// A stack of matrices, as a view of an array of `elements`. The strides count elements.
struct Matrices {
  struct StackAxis {
    Index size, stride;
  };

  Index elements, offset;
  std::vector<StackAxis> axes;  // They number the matrices, in row-major order.
  Index row, column;

  Index start(Index number) const {
    Index at = offset;
    for (auto axis = axes.rbegin(); number; number /= axis++->size) at += number % axis->size * axis->stride;
    return at;
  }
};

// Bools say which keys a query sees, and floats are added to its scores.
struct AttentionMask {
  bool is_boolean;
  Matrices cells;  // [heads * group][queries][keys], with a column stride of 0 or 1.
};

// The inputs are q [heads * group][queries][depth], k [heads][keys][depth], v as k is but with `value_depth`, and the
// masks. The result y is as q is, but with `value_depth`. These four have contiguous rows, and `heads` counts the batch.
struct AttentionProblem {
  Element element;
  Index heads, group, queries, keys, depth, value_depth;
  Matrices q, k, v, y;
  std::vector<AttentionMask> masks;
  double scale, softcap;  // A cap of 0 is none.
  Index first, last;      // Query i sees the keys from i + first to i + last.
  double fill;            // The result of a query that sees no key.
};

// inputs -> y, and with `saves`, a workspace [heads * group][queries][2]
KernelPtr plan_attention(const AttentionProblem&, bool saves, const Options&);

// (inputs, dy, y, workspace) -> (dq, dk, dv), which lie as q, k and v do. Those must each show a whole array once.
KernelPtr plan_attention_grad(const AttentionProblem&, const Options&);

}  // namespace stridewise
