// When a product pays on the matrix unit, and how threads share it.
#include "tiles/block_product.h"

namespace stridewise {

double blocks_factor(Blocks blocks, Neighbours neighbours, Index rows, Index depth, Index columns) {
  using namespace tuning::blocks;
  constexpr Index V = kLanes<float>;
  const bool is_turned = neighbours.along == Neighbours::Along::rows;
  const Index row_period = is_turned ? neighbours.period : 1, depth_period = is_turned ? 1 : neighbours.period;
  if (blocks == Blocks::never || depth_period > kMostSteps) return 1;
  const double height = double(round_up(rows, V)) * row_period,
               length = round_up(round_up(depth, V) * depth_period, 2 * V);
  const double each = kProductCycles + (is_turned ? kTurnCycles : kSplitCycles) / (V * std::min(columns, kColumns)) +
                      kSplitCycles / std::min<double>(height, kRowRuns * V) +
                      kFinishCycles / std::min<double>(length, kDepth);
  const double plain = double(rows) * double(depth) * neighbours.period / tuning::kMultiplyAddsPerCycle;
  const double factor = kSharedCoreFactor * (each * height * length + kSetupCycles / columns) / plain;
  constexpr double kForcedFactor = 0.5;
  return std::min(factor, blocks == Blocks::always ? kForcedFactor : 1);
}

BlockShare::BlockShare(Index products, Index all_rows, Index all_columns, int threads) {
  using namespace tuning::blocks;
  constexpr Index V = kLanes<float>;
  const double width = all_columns * V, each = products * width * all_rows / threads;
  const double area = threads == 1 ? each : std::min(each, std::max(kLeastTaskSums, each / kTasksEach));
  const double height = std::max(std::sqrt(area) * kTallness, area / width);
  rows = V * even_piece(ceil_div(all_rows, V), std::min(kRowRuns, Index(height / V) + 1));
  const Index stacks = products * ceil_div(all_rows, rows), pairs = ceil_div(all_columns, 2);
  Index pieces = std::clamp<Index>(std::llround(width * rows / area), 1, pairs);
  while (pieces * stacks < kTasksEach * threads && pieces * stacks % threads && pieces < pairs) ++pieces;
  columns = 2 * ceil_div(pairs, pieces);
}

}  // namespace stridewise
