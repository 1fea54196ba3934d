#include "ranks/method.h"

namespace stridewise {

std::vector<int> ranks::filtered_axes(const OrderProblem& problem) {
  std::vector<int> filtered;
  for (int a = 0; a < std::ssize(problem.axes); ++a)
    if (problem.axes[a].kernel > 1) filtered.push_back(a);
  return filtered;
}

Index ranks::footprint_cells(const OrderProblem& problem) {
  return problem.taps() - std::count(problem.footprint.begin(), problem.footprint.end(), 0);
}

std::shared_ptr<RankFilter> plan_rank_filter(const OrderProblem& problem, Index rank, const std::string& algorithm) {
  ranks::RankMethodPtr best = ranks::plan_rank_sliding(problem, rank);
  const auto consider = [&](ranks::RankMethodPtr method) {
    if (method && best->algorithm != algorithm && (method->algorithm == algorithm || method->cycles < best->cycles))
      best = std::move(method);
  };
  consider(ranks::plan_rank_columns(problem, rank));
  consider(ranks::plan_rank_network(problem, rank, algorithm == "rank-network" ? 1e4 : best->cycles));
  return best;
}

}  // namespace stridewise
