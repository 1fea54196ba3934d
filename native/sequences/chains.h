// How a recurrent layer's work is shared out. A chain is some sequences in one direction, which go step by step
// together. Either each thread takes whole chains, or all threads share the units of every step.
#pragma once

#include "runtime/threads.h"
#include "sequences/sequences.h"
#include "tiles/grid.h"

namespace stridewise {

// The longest sequences come first, so those that are still running at any step are the first few.
class Chain {
 public:
  Chain(const RecurrentProblem&, Index direction, Span sequences, const std::int64_t* lengths);

  Index size() const { return std::ssize(sequences); }
  Index length(Index row) const { return lengths_ ? lengths_[sequences[row]] : steps_; }

  // Writes the positions, in x and y, of the sequences that are running at `step`, and returns how many there are.
  Index list_positions(Index step, Index* positions) const;

  template <class Visit>
  void for_each_padded_position(Visit&& visit) const {
    for (Index row = 0; row < size(); ++row)
      for (Index time = length(row); time < steps_; ++time) visit(position(row, time));
  }

  Index direction;
  std::vector<Index> sequences, rows;  // `rows` counts from 0.

 private:
  Index position(Index row, Index time) const { return sequences[row] * sequence_step_ + time * time_step_; }

  const std::int64_t* lengths_;
  Index steps_, sequence_step_, time_step_;
  bool reverse_;
};

class Sharing {
 public:
  // Units are padded to this, so that two threads never write one cache line of a state.
  static constexpr Index kUnitMultiple = 16;

  // `projects` says whether a chain also multiplies its inputs.
  Sharing(const RecurrentProblem&, bool projects, int threads);

  // `lengths` may be null. One that is out of range is an error.
  template <class Body>
  void for_each_chain(const RecurrentProblem& problem, const std::int64_t* lengths, const Body& body) const {
    check_lengths(problem, lengths);
    const Index groups = ceil_div(problem.batch, rows);
    parallel_for(groups * std::ssize(problem.directions), chain_threads_, [&](Index task) {
      body(Chain(problem, task / groups, piece(task % groups, rows, problem.batch), lengths));
    });
  }

  // Calls `body(units)` for each thread's share of the units.
  template <class Body>
  void for_each_share(const Body& body) const {
    const Index shares = ceil_div(padded_units, share_);
    parallel_for(shares, int(shares), [&](Index i) { body(piece(i, share_, padded_units)); });
  }

  // Calls `body(units)` for each tile of a share.
  template <class Body>
  SW_INLINE void for_each_tile(Span share, bool backwards, const Body& body) const {
    for (Index i = 0, tiles = ceil_div(share.size(), width); i < tiles; ++i) {
      const Span tile = piece(backwards ? tiles - 1 - i : i, width, share.size());
      body(Span{share.begin + tile.begin, share.begin + tile.end});
    }
  }

  Index padded_units, rows, width;  // A chain has at most `rows` sequences, and a tile `width` units.
  bool shares_steps;
  std::string algorithm;

 private:
  static void check_lengths(const RecurrentProblem&, const std::int64_t* lengths);

  int chain_threads_;
  Index share_;
};

// The bytes of a layer's inputs, and of its results with the workspace last.
std::vector<Index> input_bytes_of(const RecurrentProblem&);
std::vector<Index> result_bytes_of(const RecurrentProblem&);

}  // namespace stridewise
