// Walks the rows of a depthwise convolution of channels-last arrays, reading them where they lie.
//
// A table of pointers, aimed at zeros where a cell is padding, serves all the channels of a block of
// outputs. The three passes differ only in the function that takes the block.
#pragma once

#include "conv/method.h"
#include "tiles/activation.h"

namespace stridewise {

template <class T>
struct RowBlock;

template <class T>
class RowWalk {
 public:
  static bool applies(const ConvJob&);

  RowWalk(const ConvJob&, bool gradient);

  struct Buffers {
    const T* source;
    T* target;   // The gradient only reads it.
    T* weights;  // [vector of channels][tap], from the first of the task's; for the gradient, their sums.
    const T* bias;
    const ActivationVectors<T>* activation;
  };

  // `done` is told of each finished line, as (first cell, cells).
  void run(const Buffers&, Span lines, Span channels, Scratch&, const std::function<void(Index, Index)>& done) const;

  // Blocks of channels start on whole vectors, and none is narrower than one.
  Span channels(Index block) const;

  Index blocks, lines;
  std::vector<Index> row_order;  // The taps of a row, phase by phase.
  Index row_taps() const { return row_.kernel; }

 private:
  struct Tables;

  Index list_rows(Index row, const T* source, const T** rows, Index* runs) const;
  void run_line(RowBlock<T>&, Tables&, T* target, Index phase, Span steps) const;

  ConvJob job_;
  Sweep sweep_;
  int last_;
  SweepAxis row_;
  Index cell_step_, box_stride_;
  Index across_, span_;                                                 // The lines in a row, and the steps in a line.
  std::vector<std::array<void (*)(const RowBlock<T>&), 2>> functions_;  // For each phase, narrow and wide.
};

}  // namespace stridewise
