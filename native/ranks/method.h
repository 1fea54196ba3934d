// The methods of a rank filter. Each estimates its cycles for one output.
#pragma once

#include "ranks/tiling.h"

namespace stridewise::ranks {

struct RankMethod : RankFilter {
  RankMethod(const OrderProblem& problem, Index rank) : problem(problem), rank(rank) {
    table_bytes = problem.footprint.size();
  }

  OrderProblem problem;
  Index rank;
  double cycles = 0;
};

using RankMethodPtr = std::shared_ptr<RankMethod>;

// These give null where they do not apply. A network is not designed if it is sure to take over `most_cycles`.
RankMethodPtr plan_rank_network(const OrderProblem&, Index rank, double most_cycles);
RankMethodPtr plan_rank_columns(const OrderProblem&, Index rank);
RankMethodPtr plan_rank_sliding(const OrderProblem&, Index rank);

// The axes on which a window has several taps.
std::vector<int> filtered_axes(const OrderProblem&);

Index footprint_cells(const OrderProblem&);

}  // namespace stridewise::ranks
