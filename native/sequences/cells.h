// What a recurrent cell does between its products, on a tile of some sequences and some units.
#pragma once

#include "runtime/memory.h"
#include "sequences/sequences.h"
#include "tiles/grid.h"

namespace stridewise {

// Each quantity is a plane [rows][width], so that the cell's arithmetic is plain loops over whole vectors.
template <class T>
class CellTile {
 public:
  static constexpr int kMostGates = 4;

  // With `has_slopes`, each gate's function also leaves its derivative.
  CellTile(const RecurrentProblem&, const Direction&, Scratch&, Index most_rows, Index most_width, bool has_slopes);

  // Takes on so many rows of these units, which may reach into the padding past the last one.
  void cover(Index rows, Span units);

  // Row i of a plane moves from or to the units of array[positions[i] * pitch].
  void take(T* plane, const T* array, const Index* positions, Index pitch) const;
  void add(T* plane, const T* array, const Index* positions, Index pitch) const;
  void give(const T* plane, T* array, const Index* positions, Index pitch) const;

  // A `gru`'s first stage: the reset gate, and `operand` = reset * before.
  void reset();
  // From the gates' inputs to `hidden`, and for an LSTM `memory`.
  void step();

  // After `step`, from `d_hidden` and `d_memory` to the gradients of the gates' inputs, which replace the slopes,
  // and each sequence's share in those of `extras`. The two then hold what passes straight to the step before.
  void step_grad();
  // After `reset`, the same from the gradient of `operand`, which is in `d_memory`. It adds to `d_hidden`.
  void reset_grad();

  T *gates[kMostGates], *slopes[kMostGates] = {};  // By their places in the weights.
  T* extras[3];                                    // As they lie in the problem's vectors.
  T* before;                                       // A GRU's h before the step.
  T* operand;  // An LSTM's c before the step, a `gru_linear`'s recurrent candidate, or a `gru`'s reset state.
  T *hidden, *memory, *d_hidden = nullptr, *d_memory = nullptr;

 private:
  void lstm_step();
  void lstm_step_grad();
  void gru_step();
  void gru_step_grad();
  void activate(Index role, Index function);

  T* gate(Index role) const { return gates[problem_.places[role]]; }
  T* slope(Index role) const { return slopes[problem_.places[role]]; }
  T* peephole(Index role) const;

  const RecurrentProblem& problem_;
  const Direction& direction_;
  T *squashed_, *squashed_slope_ = nullptr, *spare_;
  Index rows_ = 0, width_ = 0, first_ = 0, real_units_ = 0, count_ = 0;
};

}  // namespace stridewise
