// The machine that runs a program's instructions. Its register is a block of vectors, which stays in the
// processor's registers from a program's first load to its last store, so any chain costs one pass.
#pragma once

#include "fused/fused.h"
#include "simd.h"

namespace stridewise {

template <class T>
class Machine {
 public:
  static constexpr int kVectors = 8;
  static constexpr Index kBlock = kVectors * kLanes<T>;

  // `uniform` says which operands are a single value.
  Machine(const Program&, const std::vector<bool>& uniform);

  // Each run is a whole number of blocks. `arrays` has room for two more pointers at its end.
  void run(T** arrays, const Runs&) const;

 private:
  // The block at position i starts at arrays[array] + offset + (i & moves).
  struct Source {
    int array, offset;
    Index moves;
  };
  struct Step {
    int code;  // The opcode, and which sources are uniform.
    Source a, b;
  };

  int arrays_;
  std::vector<T> constants_;
  std::vector<Step> steps_;
};

}  // namespace stridewise
