// Ranks of large windows of any shape, at a cost that follows the window's edge and not its area.
//
// The window snakes through a tile, and marks the ordinals that it holds. The answer is found by counting marks from
// where the last one was.
#include "ranks/method.h"
#include "ranks/ordinals.h"
#include "tuning.h"

namespace stridewise::ranks {
namespace {

// The first and the last tap of each of the footprint's chords along an axis.
struct Edges {
  std::vector<Index> first, last;
};

Edges edges_along(const OrderProblem& problem, int axis) {
  Index step = 1;
  for (int a = axis + 1; a < std::ssize(problem.axes); ++a) step *= problem.axes[a].kernel;
  const Index kernel = problem.axes[axis].kernel;
  Edges edges;
  for (Index tap = 0, taps = problem.taps(); tap < taps; ++tap) {
    if (!problem.has_tap(tap)) continue;
    const Index position = tap / step % kernel;
    if (position == 0 || !problem.has_tap(tap - step)) edges.first.push_back(tap);
    if (position == kernel - 1 || !problem.has_tap(tap + step)) edges.last.push_back(tap);
  }
  return edges;
}

// A step forward along an axis, as offsets from the window's place before it. A step back swaps the two.
struct Move {
  Index axis, pitch;
  std::vector<Index> leaving, entering;
};

class Marks {
 public:
  Marks(Index ordinals, Scratch& scratch) : marks_(scratch.take<Mark>(round_up(ordinals, 64))) {
    std::fill_n(marks_, round_up(ordinals, 64), Mark::absent);
  }

  SW_INLINE void add(std::uint32_t ordinal) { marks_[ordinal] = Mark::present, below_ += ordinal < pivot_; }
  SW_INLINE void remove(std::uint32_t ordinal) { marks_[ordinal] = Mark::absent, below_ -= ordinal < pivot_; }

  SW_INLINE Index select(Index rank) {
    while (below_ > rank) pivot_ -= 64, below_ -= std::popcount(block());
    std::uint64_t bits = block();
    while (below_ + std::popcount(bits) <= rank) below_ += std::popcount(bits), pivot_ += 64, bits = block();
    return pivot_ + nth_set_bit(bits, rank - below_);
  }

 private:
  enum class Mark : std::uint8_t { absent = 0, present = 255 };  // Bytes, since a store is quicker than a bit's update.

  SW_INLINE std::uint64_t block() const { return top_bits(marks_ + pivot_) | top_bits(marks_ + pivot_ + 32) << 32; }

  Mark* marks_;
  std::uint32_t pivot_ = 0;
  Index below_ = 0;  // The marks before the pivot.
};

class Sliding final : public RankMethod {
 public:
  Sliding(const OrderProblem& problem, Index rank) : RankMethod(problem, rank) {
    algorithm = "rank-sliding";
    const std::vector<int> axes = filtered_axes(problem);
    double chords = problem.taps();
    for (const int axis : axes) chords = std::min<double>(chords, chord_count(axis));
    const double halo = std::pow(tuning::rank::kTileGrowth / (tuning::rank::kTileGrowth - 1), axes.size());
    cycles = tuning::rank::kSelectCycles + tuning::rank::kSortCycles * halo + tuning::rank::kChordCycles * chords;
  }

  void run(const ArrayView& x, const ArrayView& y, int threads) const override {
    const double keys = problem.taps() * std::pow(tuning::rank::kTileGrowth, filtered_axes(problem).size());
    const TileNeeds needs{.code = ordered_keys(problem.element, false),
                          .keys = Index(std::clamp<double>(keys, tuning::rank::kLeastKeys, tuning::rank::kMostKeys)),
                          .cycles = cycles,
                          .one_image = true};
    const Tiling tiling(problem, x, y, needs, threads);
    const std::vector<Index> offsets = tiling.tap_offsets();
    std::vector<Move> moves;
    for (Index a = 0; a < std::ssize(tiling.axes); ++a) {
      const TileAxis& axis = tiling.axes[a];
      if (axis.piece == 1) continue;
      const Edges edges = edges_along(problem, axis.index);
      Move& move = moves.emplace_back(Move{a, axis.pitch, {}, {}});
      for (const Index tap : edges.first) move.leaving.push_back(offsets[tap]);
      for (const Index tap : edges.last) move.entering.push_back(offsets[tap] + axis.pitch);
    }
    // The cheapest move is made most often.
    for (Move& move : moves)
      if (move.leaving.size() <= moves[0].leaving.size()) std::swap(move, moves[0]);
    tiling.run([&](Tile& tile, Scratch& scratch) { run_tile(tiling, offsets, moves, tile, scratch); });
  }

 private:
  Index chord_count(int axis) const {
    if (problem.footprint.empty()) return problem.taps() / problem.axes[axis].kernel;
    return edges_along(problem, axis).first.size();
  }

  void run_tile(const Tiling& tiling, const std::vector<Index>& offsets, const std::vector<Move>& moves, Tile& tile,
                Scratch& scratch) const {
    const std::span<const std::uint32_t> cells = sorted_cells(tiling, tile, scratch);
    std::uint32_t* const ordinals = scratch.take<std::uint32_t>(tile.size);
    for (std::size_t i = 0; i < cells.size(); ++i) ordinals[cells[i]] = i;
    Marks marks(cells.size(), scratch);
    for (Index tap = 0; tap < std::ssize(offsets); ++tap)
      if (problem.has_tap(tap)) marks.add(ordinals[offsets[tap]]);

    struct Course {
      Index steps, left;
      bool is_forward;
    };
    const Index move_count = std::ssize(moves);
    Course* const courses = scratch.take<Course>(move_count);
    for (Index m = 0; m < move_count; ++m) {
      const Index steps = tile.outputs[moves[m].axis] - 1;
      courses[m] = {steps, steps, true};
    }
    std::uint32_t* const chosen = scratch.take<std::uint32_t>(tile.size);
    for (Index at = 0;;) {
      chosen[at] = cells[marks.select(rank)];
      Index m = 0;
      for (; m < move_count && courses[m].left == 0; ++m)
        courses[m].left = courses[m].steps, courses[m].is_forward = !courses[m].is_forward;
      if (m == move_count) break;
      --courses[m].left;
      const Move& move = moves[m];
      const bool is_forward = courses[m].is_forward;
      const std::uint32_t* const window = ordinals + (is_forward ? at : at - move.pitch);
      const Index* const leaving = (is_forward ? move.leaving : move.entering).data();
      const Index* const entering = (is_forward ? move.entering : move.leaving).data();
      for (Index i = 0, chords = std::ssize(move.leaving); i < chords; ++i)
        marks.remove(window[leaving[i]]), marks.add(window[entering[i]]);
      at += is_forward ? move.pitch : -move.pitch;
    }
    deliver_chosen(tiling, tile, chosen);
  }
};

}  // namespace

RankMethodPtr plan_rank_sliding(const OrderProblem& problem, Index rank) {
  return std::make_shared<Sliding>(problem, rank);
}

}  // namespace stridewise::ranks
