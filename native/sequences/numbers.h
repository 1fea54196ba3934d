// The tuning numbers of the kernels on sequences, named as in tuning.h.
#pragma once

#include "tuning.h"

namespace stridewise::tuning {

namespace matmul {
constexpr Index kRowsAhead = 3;  // Of the one that is packed. They are too short for the processor to fetch by itself.
// A transposed a is packed too, so more columns share that, as far as all three blocks stay in L2.
inline Index transposed_panel_bytes() { return caches().l2 < (1 << 20) ? 512 : 1024; }
}
namespace recurrence {
constexpr double kNearBytesPerCycle = 28, kFarBytesPerCycle = 14;  // Of weights that fit L2, and of larger ones.
constexpr double kGateCycles = 15;                                 // A gate's function, and the moves round it.
constexpr double kMeetingCycles = 2500;                            // Threads hand each other their units of a state.
constexpr Index kMostSequences = 96;                               // In a chain, whose states then stay in the cache.
constexpr Index kProjectedRows = 144;                              // Of x in one product, which reads all of w.
constexpr Index kPlaneBytes = 4096, kWidestTileBytes = 512;        // A tile's planes stay near L1 between its passes.
}  // namespace recurrence

// A tile's scores stay in L1 between its two products. Its queries are whole register tiles, as rows and as lanes.
namespace attention {
constexpr Index kTileQueries = 48, kBlockKeyBytes = 512;
constexpr Index kGradTileQueries = 96, kGradBlockKeyBytes = 384;  // The queries are the depth of two more products.
constexpr Index kFewestGradTasks = 8;                             // With fewer heads, their queries are split.
}  // namespace attention

}
