// The machine that runs bytecode. Its register is a block of vectors, which stays in the
// processor's registers from the first load to the last store, so any chain costs one pass.
#pragma once

#include "fused/functions.h"
#include "fused/fused.h"

namespace stridewise {

// As many as the calling conventions of x86-64 and AArch64 pass in registers.
constexpr int kBlockVectors = 8;

// An instruction, ready to run. Its function ends by calling the next one's, which compiles to one jump.
template <class T>
struct MachineStep {
  using V = Vec<T>;
  using Function = void(const MachineStep*, T* const* arrays, Index position, V, V, V, V, V, V, V, V);

  struct Source {
    int array, offset;
    Index moves;  // All ones, or 0 for a source that is the same for every block.

    SW_INLINE T* at(T* const* arrays, Index position) const { return arrays[array] + offset + (position & moves); }
  };

  Function* function;
  Source a, b;
  VectorFunction<T>* in_memory;
};

template <class T>
class Machine {
 public:
  static constexpr Index kBlock = kBlockVectors * kLanes<T>;

  explicit Machine(const Bytecode&);

  // Each run is a whole number of blocks. `arrays` has room for two more pointers at its end.
  void run(T** arrays, const Runs&) const;

  double cycles;          // Roughly what a vector takes.
  bool computes = false;  // Comparing and picking values are no slower on subnormal ones, and keep their bits.

 private:
  int arrays_;
  std::vector<T> constants_;
  std::vector<MachineStep<T>> steps_;
};

}  // namespace stridewise
