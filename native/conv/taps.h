// What direct summation adds up: for each phase of a sweep, a table of where every input at every tap
// lies, and the weights packed in the same order.
#pragma once

#include "conv/method.h"
#include "tiles/product.h"

namespace stridewise {

// The steps that a product computes, as offsets of their source and target. With a sliding axis, each
// stands for a line of steps along that axis, and `lines` says how long those are.
struct Steps {
  struct Lines {
    Index count, length;
  };

  Index *sources, *targets;
  Index count;
  std::span<const Lines> lines;
  Index source_step, target_step;  // Between two cells of a line, and between two of its steps.
};

// Whether the kernel that keeps a line's inputs in registers applies along this axis, and is the faster one.
bool can_slide(const ConvJob&, const SweepAxis&);

template <class T>
class TapTable {
 public:
  struct Offsets {
    std::function<Index(Index input)> of_input;
    std::function<Index(int axis, Index cell)> of_tap;     // The cell counts from the first of a box.
    std::function<Index(int axis, Index phase)> of_phase;  // In the target.
  };

  TapTable() = default;
  // `sliding_axis` is negative if there is none.
  TapTable(const ConvJob&, const Sweep&, const Slots& target, int sliding_axis, const Offsets&);

  // Slots `to` of the target and inputs `from`, into [slot - to.begin][phase][input][tap of the phase].
  void pack(const ConvJob&, const T* w, Span to, Span from, T* packed) const;
  void pack_all(const ConvJob&, const T* w, T* packed, int threads) const;

  // Runs every phase. `p` gives the arrays and the columns.
  void sum(Product<T> p, const Steps&, std::span<const Upcoming> by_column = {}) const;

  // Whether each result is written once, and never read back.
  bool writes_once() const;

  Index depth = 0;      // Packed vectors for one slot.
  std::string packing;  // Empty if the taps keep the order of the weights.

 private:
  // A run of k that one call sums: all of a phase, or when sliding, its stretches of one length.
  struct Part {
    Index first, count, slide_taps;
  };

  // The target cells of a step that share one set of taps.
  struct Phase {
    Index target, first, taps;
    std::vector<Part> parts;
  };

  void add_part(Phase&, const std::vector<Index>& inputs, const std::vector<Index>& cells, Index line, Span along,
                Index stretch);

  Slots slots_;
  Index slide_stride_ = 0;
  std::vector<Phase> phases_;
  std::vector<Index> a_depth_, b_runs_, positions_;
};

}  // namespace stridewise
