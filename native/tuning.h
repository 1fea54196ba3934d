// Every number that a choice of algorithm, block size or thread count rests on, in a namespace for each method.
//
// A name ends in its unit. Cycles are those of one core, for a whole vector unless a comment says otherwise, and were
// fitted to timings; a factor multiplies them. benchmarks/choices.py shows how well they choose. Sizes are in bytes
// where they can be, so that they hold at any vector width, and are functions where they follow from a cache.
#pragma once

#include "runtime/memory.h"

namespace stridewise::tuning {

constexpr Index kCacheLineBytes = 64, kPageBytes = 4096;
constexpr double kMultiplyAddsPerCycle = 2;

// A core with this much L2 reaches the others over a mesh, at about 4 bytes a cycle.
inline bool has_distant_l3() { return caches().l2 > 1 << 20; }

namespace threads {
constexpr double kCyclesEach = 12000;       // The work that repays reaching one more thread.
constexpr double kHeadStartCycles = 16000;  // The second has half of the input in its cache from the job before.
constexpr Index kBalancedTasks = 12;        // With so many for each thread, one left over hardly shows.
constexpr Index kFewTasks = 4, kSomeTasks = 8, kManyTasks = 16;  // For each thread: more where a task starts cheaply.
constexpr Index kTaskElements = 16384;                           // Of a pass that only streams through memory.
}  // namespace threads

namespace product {
constexpr double kEfficiency = 0.92, kOneColumnEfficiency = 0.7;  // Of the peak. A lone column loads for each product.
constexpr Index kShallowDepth = 48;  // A tile of fewer products is done before its target could be fetched...
constexpr Index kLeadRows = 32;      // ...so it fetches the rows that come so much later.
constexpr Index kPanelBytes = 512;   // Across the columns that share one staging of the rows.
inline Index block_bytes() { return caches().l1 * 3 / 4; }  // Of b, which every tile below it reads again.
}  // namespace product

// Float32 products on the matrix unit.
namespace blocks {
constexpr double kProductCycles = 0.175;                // For as much as one multiply-add of vectors does.
constexpr double kSplitCycles = 6.5, kTurnCycles = 11;  // Splitting a vector, and one that is transposed first.
constexpr double kFinishCycles = 7.5, kSetupCycles = 600;
// While its core's other hardware thread is busy, the matrix unit is slower than the vectors. So it must win clearly.
constexpr double kSharedCoreFactor = 1.7;
constexpr Index kRowRuns = 18, kDepth = 512, kColumns = 32;  // In one product, whose thirds then stay in L2.
constexpr Index kPackedDepth = 384, kPackedColumns = 24;     // The same beside a packed copy of its factors.
constexpr Index kGradientColumns = 16, kMostSteps = 32;      // The last bounds the taps of a kernel.
constexpr double kLeastTaskSums = 128 * 128, kTasksEach = 3, kTallness = 1.3;  // Each task splits its factors anew.
}  // namespace blocks

namespace staging {
constexpr double kCopyCycles = 1.5, kTransposeCycles = 2.5;                  // From channels last, and from planes.
constexpr double kPairCycles = 2, kTripleCycles = 10, kApartCycles = 3.5;    // Lanes 2, 3 or more elements apart.
constexpr double kPlanarBoxCycles = 4, kBoxCycles = 5, kThinBoxCycles = 12;  // A box in each lane.
constexpr Index kThinChannels = 4;          // Cells of fewer are gathered an element at a time.
constexpr double kWideFactor = 1.7;         // Transposing over 8 lanes takes more shuffles.
constexpr Index kCellBytes = 256;           // A channels-last task covers a few cache lines of each cell.
constexpr Index kShortStretchBytes = 2048;  // It ends before the processor's own prefetcher has noticed it.
constexpr Index kWidestRowReach = 128, kWidestOuterReach = 12;  // In cells. A wider dilation is removed.
constexpr Index kPlanarRowSteps = 48, kRowSteps = 4;            // A box's row is cut shorter only as a last resort.
constexpr Index kFullLanesStacks = 8;   // With so many stacks of boxes, a part-filled one hardly shows.
constexpr Index kSmallestBoxSteps = 8;  // Boxes are not cut smaller to fill lanes or threads.
constexpr Index kLeadBytes = 4096;      // How far ahead a stream is fetched, at least.
constexpr Index kPrefetchLines = 24;    // About the misses that a core can have under way.
inline Index prefetch_bytes() { return caches().l2 / 2; }  // More would displace what the task is working on.
inline Index far_bytes() { return 4 * caches().l2; }       // A smaller array is near enough without prefetching.
inline Index halo_bytes() { return caches().l2 / 6; }      // A dilated row's halo costs less than gathering up to here.
// A box with its results: near L1 with little arithmetic on it, and larger where halos or short rows would tell.
inline Index light_box_bytes() { return 2 * caches().l1; }
inline Index box_bytes() { return caches().l2 / 4; }
inline Index roomy_box_bytes() { return caches().l2 / 2; }
}  // namespace staging

namespace integers {
constexpr Index kFinishDots = 6;         // Rounding a vector of sums takes as long as so many dot products.
constexpr double kConversionCycles = 6;  // To or from codes.
constexpr Index kTasksEach = 2;          // For each thread.
constexpr Index kFewestSteps = 24, kMostSteps = 1024;  // In a box.
constexpr Index kManySteps = 1024;  // With fewer in all, threads share out the weights if those are the larger.
// A product of few dots takes few rows, whose sums stay in L1. A deep one takes more, to repay fetching its weights.
constexpr Index kShallowDepth = 96, kShallowRows = 36, kDeepRows = 204;
constexpr Index kFewestWinogradTiles = 24, kMostWinogradTiles = 60;  // That share one pass over the weights.
constexpr Index kFetchTiles = 4;                                     // Which takes as long as so many tiles.
// The matrix unit is eight times as fast as the vectors, so it repays blocks that are this much padding.
constexpr double kEmptiestBlocks = 0.2, kBlockSpeedup = 4;  // The second is what is left after loading and rounding.
constexpr Index kFewestDepthwiseSteps = 16, kDepthwiseSteps = 224;
inline Index depthwise_bytes() { return caches().l1 / 2; }  // A staged box of one vector of channels.
}  // namespace integers

namespace choice {
constexpr double kWinogradFactor = 1.09, kFftFactor = 1.2;  // They round more, so they must win clearly.
constexpr double kDepthwiseFactor = 0.9;                    // Against direct-groups, whose staging it saves.
constexpr Index kUnstagedTaps = 25;                         // A volume's 27 read each cell often enough to repay it.
constexpr Index kFewestFftTaps = 64;                        // Fewer are always summed faster than transformed.
}  // namespace choice

// Weights that are packed ahead of time take the form that suits a standard image, so that new sizes share it.
namespace packing {
constexpr Index kTinyWindows = 4, kSmallWindows = 64, kMediumWindows = 256, kLargeWindows = 2304;  // Those images.
constexpr Index kSmallFromWindows = 12, kMediumFromWindows = 72, kLargeFromWindows = 600;  // Which one stands in.
constexpr Index kOneFormBytes = 1 << 20;     // From here on, weights that serve any size keep a single form.
constexpr Index kLargeFormBytes = 10 << 20;  // A graph keeps a form for good, so one beyond this size...
constexpr Index kLargeFormGrowth = 3;        // ...may only be so many times the plain weights.
constexpr double kCycles = 3;
constexpr Index kRunVectors = 64, kTaskVectors = 2048;  // Transposed at once, and packed by one task.
inline Index heavy_bytes() { return caches().l2 / 2; }  // Lighter weights are packed again for each size.
}  // namespace packing

namespace direct {
constexpr double kGatherFactor = 6;         // Staging a plane's row a cell at a time, without its dilation.
constexpr double kPlaneCopyCycles = 2;      // Too few channels for a vector are only padded.
constexpr double kFarWeightsFactor = 1.12;  // Every task fetches weights that outgrow L2.
constexpr double kVectorWeightsFactor = 1.1, kCrowdingChannels = 256;  // Weights as whole vectors crowd the caches.
constexpr double kBoxesFactor = 1.1, kBoxesSetupCycles = 3000;         // Halos, and locating a box for each lane.
constexpr Index kLargeKernelTaps = 25;                                 // Beyond this, halos want a roomy box.
constexpr Index kHaloWindows = 4;  // A box has room for so many windows, whatever the cache.
// Fewer steps in a box do not repay fetching the weights: heavy ones, those that outgrow a box, and others.
constexpr Index kHeavyWeightsSteps = 96, kMediumWeightsSteps = 48, kLightWeightsSteps = 24;
constexpr Index kMostBudgets = 16;                         // How far a box may outgrow its cache to have those steps.
constexpr Index kSlidingOutputs = 2, kSlidingSteps = 4;    // At most and at least, for inputs to stay in registers.
inline Index near_target_bytes() { return caches().l2; }   // A larger target is fetched, however shallow the product.
inline Index crowding_bytes() { return 2 * caches().l2; }  // Of such weights, which then double the time.
}  // namespace direct

namespace direct_clipped {
constexpr double kFactor = 1.08, kPlanarFactor = 1.3;  // The source is read where it lies, and never prefetched.
constexpr double kStartInputs = 12;                    // Adding a tap's products to the sums takes as long as so many.
constexpr double kWeightCycles = 4;
constexpr double kMostShare = 0.75;  // Of the taps inside the image. A smaller saving goes to the shorter products.
constexpr Index kMostTaps = 128;
constexpr Index kMostCells = 400, kFewestSteps = 48;  // In a task. A tap may be inside at few of them.
}  // namespace direct_clipped

namespace direct_rows {
constexpr double kSlidingEfficiency = 0.85, kEfficiency = 0.88, kOneOutputEfficiency = 0.45;  // Loads straddle lines.
constexpr double kRowCycles = 4, kCopyCycles = 1.2, kSplitCycles = 2.2;  // Starting a row; a move; one at stride 2.
constexpr double kImageCycles = 100, kWeightCycles = 4;                  // Starting an image; packing a weight.
constexpr Index kMostStride = 16, kMostReach = 4096;  // Beyond these, most cells that are moved meet no tap.
constexpr Index kRowVectors = 24, kTaskVectors = 48;  // Boxes are not cut smaller for the cache, or for the threads.
constexpr Index kMostBudgets = 4;                     // How far halos and results may outgrow `source_bytes`.
inline Index source_bytes() { return caches().l1 * 5 / 8; }  // Every pair of outputs reads it again.
inline Index target_bytes() { return caches().l1 / 4; }
}  // namespace direct_rows

namespace flat {
constexpr double kMoveCycles = 1.5, kRowCycles = 3;   // Staging a vector, and starting a row.
constexpr double kPlaneCycles = 30, kBoxCycles = 60;  // Starting a pass over a plane, and a channel's tile.
constexpr double kLoadCycles = 1.2, kMaskCycles = 1;  // A tap's load straddles two lines. A mask serves a column.
constexpr double kEfficiency = 0.88;                  // Of the peak, with several outputs for each load.
constexpr double kPoolTapCycles = 1.2, kIndexedTapCycles = 2.5;
constexpr double kPoolFactor = 1.3;          // Against `rows`, where that stages nothing.
constexpr double kFewRegistersFactor = 1.5;  // With 16, a tile has too few sums, and short rows waste less.
constexpr double kOutsideL1Factor = 1.4;     // Each block of outputs reads all the tiles of a group again.
constexpr Index kMostColumns = 512, kMostStride = 4, kMostReach = 32;  // These bound a tile.
constexpr Index kMostTerms = 512, kMostWeights = 4096;  // Of a result, so that its sum cannot drift; and of a group.
constexpr Index kRunVectors = 14, kRowsOverHalo = 4, kSlicesOverHalo = 2;  // A box has so much, whatever the cache.
inline Index tile_bytes() { return caches().l1 * 2 / 3; }
}  // namespace flat

namespace depthwise {
constexpr Index kMostTaps = 32;      // Larger kernels do enough arithmetic to repay staging.
constexpr Index kBlockBytes = 1024;  // Of each cell's channels in a task, so that their weights stay in L1.
constexpr Index kLineBlocks = 512;   // Of outputs along a line, which bounds its table of pointers.
constexpr Index kFewLines = 64, kShortLineBlocks = 16;  // Few lines are cut finer, for the threads to share.
constexpr Index kCrowdingTaps = 9, kCrowdingSteps = 8;  // Only more than these can overfill a set of L1.
constexpr Index kRingCellBytes = 128, kStripSteps = 32, kMostRingRows = 9;  // A ring of this size stays in L1.
constexpr Index kBandRows = 32, kLeastBandRows = 6;                         // Each band copies its halo again.
inline Index far_bytes() { return caches().l2; }  // Of each array. Smaller ones are not prefetched.
}  // namespace depthwise

// A gradient is summed in chunks that depend on the shapes alone. Each costs a partial sum of all the weights.
namespace weight_grad {
constexpr Index kManyTasks = 64, kFewTasks = 4;  // Enough for a large machine, and for a small one.
constexpr double kLongChunkFactor = 3;           // Where there cannot be many, longer chunks cost less.
constexpr double kTaskCycles = 40000;            // The least work in a task.
constexpr double kDirectSteps = 384, kDepthwiseSteps = 48, kWinogradTiles = 64, kFftBoxes = 4;  // The least chunks.
constexpr Index kBlockWeights = 640, kBlockInputs = 256;    // Larger blocks stage less; smaller ones give more tasks.
constexpr Index kStackSteps = 256, kSmallestBoxSteps = 16;  // The depth of one product, and the least box.
constexpr Index kDirectChunkBoxes = 4, kWinogradChunkBoxes = 3;  // With so many in each, chunks are even enough.
constexpr Index kWinogradChannels = 128;  // In a block, in float32. Each array is transformed once for each block.
constexpr Index kFewestTiles = 32, kMostTiles = 128;  // The depth of Winograd's products.
constexpr Index kSumElements = 1024;                  // Of the partial sums that one task adds up.
}  // namespace weight_grad

namespace winograd {
constexpr double kPointCycles = 1.5, kEightPointCycles = 1.9;  // For each point of a transform of data.
constexpr double kMatrixEntryCycles = 0.6, kMatrixCycles = 2;  // A transform of weights is a dense matrix.
constexpr double kTransformSetupItems = 0.7, kTransformSetupCycles = 15, kSetupCycles = 20000;  // A tile's; a call's.
constexpr double kHaloFactor = 1.3;                            // Cells that are staged for each output.
constexpr double kGatherFactor = 4;                            // Staging dilated rows of planes, or slivers of cells...
constexpr Index kSliverBytes = 2 * kCacheLineBytes;            // ...narrower than this.
constexpr double kNearPointCycles = 1.5, kFarPointCycles = 4;  // To and from the products: within a box, or beyond.
constexpr double kPartsFactor = 1.15;  // Parts crowd the inputs out of a gradient's block, so its products are smaller.
constexpr double kNearWeightsFactor = 1.08, kFarWeightsFactor = 1.2;  // Short products, against `staging::far_bytes`.
constexpr double kMemoryBytesPerCycle = 4, kCacheBytesPerCycle = 10;  // Fetching transformed weights.
constexpr double kStoredBytesPerCycle = 20, kOnTheFlyBytesPerCycle = 40;  // Writing them for a call, or for one task.
constexpr double kLoneLineCycles = 5, kLonePageCycles = 12;  // A dilated element of a plane, and a cell's vector.
// With a distant L3: weights that pass between cores, or their gradients; and what a tile fetches from beyond L2.
constexpr double kHandedByteCycles = 0.35, kSummedByteCycles = 0.16;
constexpr double kDistantByteCycles = 0.0025, kDistantPointCycles = 4.5;
constexpr double kWithinL2Factor = 0.78;  // The other terms then count that traffic a second time.
constexpr Index kMostTilesOnTheFly = 48, kInputsOnTheFly = 64;  // With few tiles, weights are used as they are made.
constexpr Index kChunkBytes = 256;   // Across the columns that are multiplied, and then transformed back.
constexpr Index kSparseColumns = 8;  // Up to here, phases that skip parts still fill a register tile together.
constexpr Index kFewestTiles = 12, kMostTiles = 96;        // In a task whose weights fit L2 beside them...
constexpr Index kFewestFarTiles = 18, kMostFarTiles = 48;  // ...and to repay fetching those that do not.
constexpr Index kHidingTiles = 20;                    // With fewer for each thread, its weights arrive too slowly...
constexpr Index kSharedWeightBytes = 256 << 10;       // ...which only tells beyond this size.
constexpr Index kTaskTiles = 24;                      // Boxes are not cut smaller for the threads.
constexpr Index kPlanarRowSteps = 24, kRowSteps = 2;  // As in `staging`.
inline Index task_bytes() { return caches().l2 * 3 / 4; }    // The weights and the tiles.
inline Index on_the_fly_bytes() { return 2 * caches().l2; }  // Smaller weights are cheap enough to store.
inline Index l3_share_bytes() { return 16 * caches().l2; }   // What can be counted on.
}  // namespace winograd

namespace fft {
constexpr double kVectorCycles = 8, kPassCycles = 2.2;  // Of a transform: moving and transposing; and each stage.
constexpr double kFarCycles = 3;                        // More for each doubling of a tile beyond `near_bytes`.
constexpr double kTransformCycles = 400, kRowCycles = 25, kGatherCycles = 2;    // The last for a cell, channels last.
constexpr double kProductCycles = 1.5, kFarProductCycles = 1.5, kFarthest = 4;  // The last in doublings.
constexpr double kSpectraBytes = 32 << 20, kSpectraOverArrays = 8;  // The filters' spectra stay within the larger.
constexpr Index kSharedTileBytes = 128 << 10;                       // From here on, threads may share one transform.
constexpr Index kCellsForEachInfinity = 16;                         // With more of them, direct summation is cheaper.
constexpr Index kInputsSummedTogether = 32;                         // So that a long sum does not drift.
inline Index block_bytes() { return caches().l1 / 2; }  // A transform that fits runs all of its stages at once.
inline double near_bytes() { return caches().l2 / 2; }
inline double sums_bytes() { return 4 * caches().l2; }  // Of the spectra that one task of a weight gradient sums.
}  // namespace fft

namespace matmul {
constexpr Index kBlockDepth = 256, kBlockRows = 288;  // Enough rows to repay packing a panel that stays in L2.
constexpr Index kFewRows = 48, kFewestRows = 12;      // For the threads, columns are halved first below the one.
constexpr Index kLeastChunkDepth = 512, kMostChunks = 4, kMostPartialSums = 1 << 18;
constexpr Index kRowsAhead = 3;  // Of the one that is packed. They are too short for the processor to fetch by itself.
// A transposed a is packed too, so more columns share that, as far as all three blocks stay in L2.
inline Index transposed_panel_bytes() { return caches().l2 < (1 << 20) ? 512 : 1024; }
}  // namespace matmul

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

namespace walked_pool {
constexpr double kSumTapCycles = 0.8, kMaxTapCycles = 1.2, kIndexedTapCycles = 1.5;  // Channels in vectors.
constexpr double kStoreCycles = 2, kWindowCycles = 25;                               // The latter to clip a window.
constexpr double kRowCycles = 20;                                                    // Reducing a vector along a row.
constexpr double kScalarTapCycles = 3, kScalarStoreCycles = 12, kPowerCycles = 20;   // For one element.
constexpr double kLeastTapCycles = 0.5, kTaskCycles = 30000;           // For cutting tasks; the former for one element.
constexpr Index kTaskPlanes = 16, kTaskVectors = 8, kTaskSide = 4096;  // At most, at least, and at most on any axis.
constexpr Index kStreamedBytes = 8 << 20;  // A gradient this large would only push its inputs out of the cache.
}  // namespace walked_pool

namespace tiled_pool {
constexpr double kTapCycles = 1.2, kIndexedTapCycles = 2, kPassCycles = 1.5;  // The last to load and store a cell.
constexpr double kScatteredFactor = 1.5;   // A gradient, indices, or the halos of boxes in a volume.
constexpr double kMostTapsPerStride = 12;  // Longer windows are built from shorter ones.
constexpr double kGroupsSetupCycles = 600, kBoxesSetupCycles = 5000, kCellCycles = 5;  // The last counts threads.
constexpr Index kMostCells = 1 << 16, kMostTaps = 2048;  // Beyond, a tile crowds out the caches and a sum could drift.
constexpr Index kBoxWindows = 8;                         // A box has room for so many, whatever the cache.
constexpr Index kPlanarRowSteps = 96;                    // As in `staging`.
constexpr Index kBoxChannels = 16, kTaskRounds = 8;      // Staged at once; and stagings that share their indices.
constexpr int kNormThreads = 4;                          // A norm's boxes decide its bits, so they suit a fixed count.
}  // namespace tiled_pool

namespace row_pool {
constexpr double kSumTapCycles = 0.7, kMaxTapCycles = 1.1, kCellCycles = 2;  // The last counts threads.
constexpr double kPickCellCycles = 2, kPickElementCycles = 0.6;  // Taking the outputs of a long stride from a row.
constexpr double kPickedCellsFactor = 1.3;                       // With channels last, such rows outgrow L1.
constexpr double kRowCycles = 16, kSpreadRowCycles = 32;         // To start a row, and one of a strided gradient.
constexpr Index kMostStride = 16, kMostTaps = 32,
                kMostReach = 256;                            // Every cell of a row is computed, a tap at a time.
constexpr Index kMostChannels = 4096, kMostWindowRows = 64;  // These bound the scratch.
constexpr Index kRowWindows = 4;                             // A piece of a row spans so many, whatever the cache.
constexpr Index kTaskElements = 1 << 17;                     // Of reduced rows.
inline Index block_bytes() { return caches().l1 / 3; }       // Reduced rows share L1 with the source and the target.
}  // namespace row_pool

namespace unpool {
constexpr double kGatherTapsPerLane = 1.5;  // With no more overlap, each cell asks its windows whether it won.
constexpr double kLeastGatherValues = 7;    // Visiting a cell takes as long as scattering so many values.
constexpr double kClearCycles = 0.25, kScatterCycles = 2;  // For one element.
constexpr Index kBandOverlaps = 12;                        // Rows that two bands share are read twice.
}  // namespace unpool

namespace elementwise {
constexpr double kArrayCycles = 1.5, kInstructionCycles = 0.5, kFunctionCycles = 10;
constexpr Index kChunkBytes = 4096;  // Of each array in one pass through the buffers, which stay in L1.
}  // namespace elementwise

namespace groups {
constexpr double kPassCycles = 0.4, kNormCycles = 1, kSoftmaxCycles = 3;  // For one element.
constexpr Index kTileElements = 8192;                                     // A tile stays near L1 between its passes.
constexpr Index kFewestGroups = 32, kMostGroups = 512;  // Side by side in a tile: whole cache lines, and few sums.
constexpr Index kFewestRows = 128, kMostRows = 512;     // Enough for the partial sums to be few.
}  // namespace groups

namespace box_pool {
constexpr double kPassCycles = 8, kMoveCycles = 8, kRowCycles = 60, kSetupCycles = 8000;
constexpr Index kMostReachOverSize = 8;  // A window that is mostly padding is better clipped.
}  // namespace box_pool

namespace filters {
constexpr Index kShortRowElements = 24;  // A shorter row costs more in calls than gathering a longer axis does.
constexpr Index kLeastStripBytes = 2048, kMostStripBytes = 16384;  // Of the part of a row in a tile.
constexpr Index kTileOverHalo = 4, kStripOverHalo = 8;             // A halo is staged and summed twice.
constexpr Index kLongestChainRows = 64;  // So many stay in the first cache for the taps beside them.
constexpr Index kLeastBoxGroupRows = 8;
constexpr double kBoxTaps = 10, kMoveTaps = 8;  // What a pass of a box, and reading and writing, cost as much as.
inline Index ring_bytes() { return caches().l2 / 2; }
}  // namespace filters

namespace polyphase {
constexpr Index kTileCells = 128, kTileOverHalo = 4;  // Of each segment in a task, at least.
constexpr Index kMoveTaps = 8;                        // What transposing in and out costs as much as.
}  // namespace polyphase

namespace sampling {
constexpr double kLocateCycles = 1, kTermCycles = 0.4;       // For one coordinate, and for one tap of one channel.
constexpr Index kTilePoints = 128, kTileRows = 32;           // A turned tile reads cells that stay in the cache.
constexpr Index kLinePoints = 1024;                          // Along a single axis, longer runs stream better.
constexpr Index kBlockTerms = 8192, kBlockElements = 16384;  // The most that points located together have.
constexpr Index kTaskLeads = 16;                             // Planes that share the locating, at the least.
constexpr Index kInterleavedChannels = 8;                    // From here on, planes may be transposed to channels last,
constexpr double kInterleavedTerms = 0.5;                    // if each cell is in about so many terms.
constexpr Index kBinCells = 4;                               // Along one axis of a typical bin of a box.
constexpr double kRecursionCycles = 1.5;                     // For one cell of a spline's filter.
constexpr int kRecursedVectors = 4, kRowsAhead = 8;          // Side by side in that filter, and fetched ahead of it.
}  // namespace sampling

namespace selection {
constexpr double kGatherCycles = 2,
                 kRankCycles = 20;  // For each row that is gathered, and each element that is ranked.
constexpr Index kRankedTaskElements = 2048;
constexpr Index kHeapShare = 32;  // A heap finds the top k of over so many times k elements sooner than partitioning.
}  // namespace selection

namespace copies {
constexpr double kBytesPerCycle = 8, kClearedBytesPerCycle = 16, kConvertCycles = 0.5;  // The last for one element.
constexpr Index kTaskBytes = 16384, kClearedTaskBytes = 65536;
constexpr Index kInlineBytes = 1024;  // Up to here, calling memcpy takes as long as the copy.
constexpr Index kTransposedColumns = 128, kTransposedRows = 64;  // In a block, whose lines then stay in the cache.
constexpr Index kBandCells = 8;  // Of a resampling, since neighbours blend some cells twice.
}  // namespace copies

namespace order {
constexpr Index kCellBytes = 256;  // A shorter last axis, if it is not filtered, is a cell of the rows and not a row.
constexpr Index kRowCostBytes = 256;   // Starting a row costs as much as so many bytes of it.
constexpr Index kDirectTaps = 7;       // The maximum of so few is taken in one pass.
constexpr Index kRunningTaps = 16;     // That of more whole vectors along a row is a running one.
constexpr double kMostOverhead = 1.8;  // If halos multiply a box's work by more, it goes one axis at a time.
inline Index tile_bytes() { return caches().l2 / 4; }
}  // namespace order

namespace rank {
constexpr double kStoreCycles = 1.2;  // In a network that runs from a list of steps.
constexpr double kTileGrowth = 3;     // A sorted tile is so many windows long on each axis.
constexpr Index kLeastKeys = 1024, kMostKeys = 1 << 20;
constexpr double kBinShare = 0.5;  // A histogram's bins, squared, over its tile's keys.
// These are for one output, or one key sorted.
constexpr double kSortCycles = 20, kSelectCycles = 40, kChordCycles = 3;
constexpr double kByteColumnCycles = 60, kColumnCycles = 90, kColumnGrowth = 0.6;  // Growth: with the window's side.
}  // namespace rank

}  // namespace stridewise::tuning
