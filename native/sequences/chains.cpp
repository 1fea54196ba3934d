#include "sequences/chains.h"

#include <numeric>
#include <stdexcept>

namespace stridewise {

Chain::Chain(const RecurrentProblem& problem, Index direction, Span span, const std::int64_t* lengths)
    : direction(direction),
      sequences(span.size()),
      rows(span.size()),
      lengths_(lengths),
      steps_(problem.steps),
      sequence_step_(problem.time_major ? 1 : problem.steps),
      time_step_(problem.time_major ? problem.batch : 1),
      reverse_(problem.directions[direction].reverse) {
  std::iota(sequences.begin(), sequences.end(), span.begin);
  std::iota(rows.begin(), rows.end(), 0);
  // An insertion sort, since a chain is short.
  for (Index next = 1; lengths && next < size(); ++next)
    for (Index row = next; row && length(row - 1) < length(row); --row) std::swap(sequences[row - 1], sequences[row]);
}

Index Chain::list_positions(Index step, Index* positions) const {
  Index row = 0;
  for (; row < size() && step < length(row); ++row)
    positions[row] = position(row, reverse_ ? length(row) - 1 - step : step);
  return row;
}

Sharing::Sharing(const RecurrentProblem& problem, bool projects, int threads)
    : padded_units(round_up(problem.units, kUnitMultiple)) {
  using namespace tuning::recurrence;
  const Index directions = std::ssize(problem.directions), bytes = size_of(problem.element);
  const auto product_cycles = [&](Index product_rows, Index units, Index depth) {
    const Index weight_bytes = problem.gates() * units * depth * bytes;
    const double reading = kVectorBytes / (weight_bytes <= caches().l2 ? kNearBytesPerCycle : kFarBytesPerCycle);
    return double(weight_bytes) / kVectorBytes *
           std::max(double(product_rows) / tuning::kMultiplyAddsPerCycle, reading);
  };
  const auto chain_cycles = [&](Index sequences, Index units) {
    const double cells = double(sequences * units * bytes * problem.gates()) / kVectorBytes * kGateCycles;
    return double(problem.steps) * (product_cycles(sequences, units, problem.units) + cells) +
           (projects ? product_cycles(sequences * problem.steps, units, problem.features) : 0);
  };
  threads = threads_for(double(directions) * chain_cycles(problem.batch, padded_units), threads);

  const Index fewest_groups = ceil_div(problem.batch, kMostSequences);
  const Index groups = round_up(fewest_groups, ceil_div(threads, directions));
  const Index apart_rows = ceil_div(problem.batch, groups), together_rows = ceil_div(problem.batch, fewest_groups);
  const Index share = round_up(ceil_div(padded_units, threads), kUnitMultiple);
  const Index meetings = problem.steps * (problem.cell == CellKind::gru ? 2 : 1) + projects;
  const double apart = double(ceil_div(directions * ceil_div(problem.batch, apart_rows), threads)) *
                       chain_cycles(apart_rows, padded_units);
  const double together =
      double(directions * fewest_groups) * (chain_cycles(together_rows, share) + double(meetings) * kMeetingCycles);

  shares_steps = together < apart;
  algorithm = shares_steps ? "recurrence-units" : "recurrence-chains";
  chain_threads_ = shares_steps ? 1 : threads;
  rows = shares_steps ? together_rows : apart_rows;
  share_ = shares_steps ? share : padded_units;
  const Index multiple = std::max<Index>(kUnitMultiple, 4 * kVectorBytes / bytes);
  width = std::min(share_, round_up(std::min(kWidestTileBytes, kPlaneBytes / rows) / bytes, multiple));
}

void Sharing::check_lengths(const RecurrentProblem& problem, const std::int64_t* lengths) {
  for (Index n = 0; lengths && n < problem.batch; ++n)
    if (lengths[n] < 0 || lengths[n] > problem.steps)
      throw std::invalid_argument("lengths holds " + std::to_string(lengths[n]) + ", but must be from 0 to the " +
                                  std::to_string(problem.steps) + " steps of x");
}

std::vector<Index> input_bytes_of(const RecurrentProblem& p) {
  const Index vector = std::ssize(p.directions) * p.units * size_of(p.element);
  std::vector<Index> bytes{p.positions() * p.features * size_of(p.element), vector * p.gates() * p.features,
                           vector * p.gates() * p.units, vector * (p.gates() + p.extras())};
  for (Index state = 0; state < p.states(); ++state) bytes.push_back(vector * p.batch);
  if (p.has_lengths) bytes.push_back(p.batch * size_of(Element::int64));
  return bytes;
}

std::vector<Index> result_bytes_of(const RecurrentProblem& p) {
  const Index vector = std::ssize(p.directions) * p.units * size_of(p.element);
  std::vector<Index> bytes{vector * p.positions()};
  for (Index state = 0; state < p.states(); ++state) bytes.push_back(vector * p.batch);
  bytes.push_back(vector * p.planes() * p.positions());
  return bytes;
}

}  // namespace stridewise
