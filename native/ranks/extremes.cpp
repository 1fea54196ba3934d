// Maxima over flat footprints. A minimum is the maximum of descending keys.
//
// A footprint is a set of chords: runs of taps along a row. Since widening commutes with a maximum, a row of results
// starts from the longest chords' first cells, is widened until the next length remains, takes those in, and so on.
// That reads about one vector for each chord and one for each tap of the longest.
#include "ranks/tiling.h"
#include "tuning.h"

namespace stridewise::ranks {
namespace {

// target[i] = the largest of sources[s][i]. `count` is at least a vector's worth. If it is a whole number of vectors,
// the sources may lie at or after the target in its own array.
template <class Key>
void maximum_of(Key* target, const Key* const* sources, Index source_count, Index count) {
  constexpr Index lanes = kLanes<Key>;
  const auto block = [&]<int Vectors>(Index i) SW_LAMBDA {
    Vec<Key> best[Vectors];
    SW_EACH(v, Vectors) best[v] = load(sources[0] + i + v * lanes);
    for (Index s = 1; s < source_count; ++s) {
      const Key* const source = opaque(sources[s] + i);
      SW_EACH(v, Vectors) best[v] = larger(best[v], load(source + v * lanes));
    }
    SW_EACH(v, Vectors) store(target + i + v * lanes, best[v]);
  };
  Index i = 0;
  for (; i + 8 * lanes <= count; i += 8 * lanes) block.template operator()<8>(i);
  for (; i + 3 * lanes <= count; i += 3 * lanes) block.template operator()<3>(i);
  for (; i < count; i += lanes) block.template operator()<1>(std::min(i, count - lanes));
}

// keys[i] = the largest of keys[i + t * step] for t < taps, for i < count. `step` is a whole number of vectors.
// This is van Herk's method: a window is the end of one block of `taps` rows and the start of the next.
template <class Key>
void running_maximum(Key* keys, Index step, Index taps, Index count) {
  constexpr Index lanes = kLanes<Key>;
  const auto strip = [&]<int Vectors>(Key* block, Index rows) SW_LAMBDA {
    Vec<Key> best[Vectors];
    Key* row = block + (taps - 1) * step;
    SW_EACH(v, Vectors) best[v] = load(row + v * lanes);
    while (row != block) {
      row -= step;
      SW_EACH(v, Vectors) store(row + v * lanes, best[v] = larger(best[v], load(row + v * lanes)));
    }
    if (rows > 1) SW_EACH(v, Vectors) best[v] = load(block + taps * step + v * lanes);
    for (Index r = 1; r < rows; ++r) {
      row += step;
      SW_EACH(v, Vectors) {
        best[v] = larger(best[v], load(row + (taps - 1) * step + v * lanes));
        store(row + v * lanes, larger(best[v], load(row + v * lanes)));
      }
    }
  };
  for (Index start = 0; start < count; start += taps * step) {
    const Index columns = std::min(step, count - start);
    for (Index column = 0; column < columns;) {
      const Index rows = std::min(taps, ceil_div(count - start - column, step));
      if (column + 4 * lanes <= columns)
        strip.template operator()<4>(keys + start + column, rows), column += 4 * lanes;
      else
        strip.template operator()<1>(keys + start + column, rows), column += lanes;
    }
  }
}

struct Chord {
  Index offset, length;
};

struct Term {
  bool is_partial;  // Whether it reads the row of partial results, and not the tile.
  Index offset;
};

// The maximum of the terms, for a row of results and `extra` keys more; then a running maximum of that.
struct Pass {
  std::vector<Term> terms;
  Index extra;
  Index running_taps = 1, running_step = 0;
};

// The passes that give a row of results. The last one has no extra keys.
std::vector<Pass> passes_for(std::vector<Chord> chords, Index step, Index lanes) {
  std::stable_sort(chords.begin(), chords.end(), [](Chord a, Chord b) { return a.length > b.length; });
  std::vector<Pass> passes;
  std::vector<Term> terms;
  for (std::size_t c = 0; c < chords.size(); ++c) {
    terms.push_back({false, chords[c].offset});
    const Index length = chords[c].length, wanted = length - (c + 1 < chords.size() ? chords[c + 1].length : 1) + 1;
    for (Index done = 1; done < wanted;) {
      if (terms.size() > 1) {
        passes.push_back({terms, (length - done) * step});
        terms = {{true, 0}};
        if (done * step % lanes == 0 && wanted / done > tuning::order::kRunningTaps) {
          passes.back().running_taps = wanted / done, passes.back().running_step = done * step;
          done *= wanted / done;
        }
      }
      const Index next = wanted <= tuning::order::kDirectTaps * done ? wanted : 4 * done;
      const Term base = terms[0];
      for (Index shift = done; shift < next; shift += done)
        terms.push_back({base.is_partial, base.offset + std::min(shift, next - done) * step});
      done = next;
    }
  }
  passes.push_back({terms, 0});
  return passes;
}

std::vector<Chord> chords_of(const OrderProblem& problem, const Tiling& tiling) {
  const std::vector<Index> offsets = tiling.tap_offsets();
  std::vector<Chord> chords;
  for (Index tap = 0; tap < std::ssize(offsets); ++tap) {
    if (!problem.footprint[tap]) continue;
    if (tap % tiling.axes.back().kernel && problem.footprint[tap - 1])
      ++chords.back().length;
    else
      chords.push_back({offsets[tap], 1});
  }
  return chords;
}

// A box's outer axes are reduced over the whole tile, in place. The last of them may be left to the chords.
struct Plan {
  std::vector<const TileAxis*> reduced;
  std::vector<Pass> passes;
  Index most_terms = tuning::order::kDirectTaps;
};

Plan plan_for(const OrderProblem& problem, const Tiling& tiling) {
  Plan plan;
  const TileAxis& last = tiling.axes.back();
  std::vector<Chord> chords{{0, last.kernel}};
  if (problem.footprint.empty()) {
    for (const TileAxis& axis : tiling.axes)
      if (&axis != &last && axis.kernel > 1) plan.reduced.push_back(&axis);
    const TileAxis* const axis = plan.reduced.empty() ? nullptr : plan.reduced.back();
    if (axis && axis->kernel <= tuning::order::kDirectTaps * axis->stride) {
      for (Index tap = 1; tap < axis->kernel; ++tap) chords.push_back({tap * axis->tap_step(), last.kernel});
      plan.reduced.pop_back();
    }
  } else {
    chords = chords_of(problem, tiling);
  }
  plan.passes = passes_for(std::move(chords), last.tap_step(), kVectorBytes / tiling.bytes);
  for (const Pass& pass : plan.passes) plan.most_terms = std::max<Index>(plan.most_terms, std::ssize(pass.terms));
  return plan;
}

template <class Key>
void maximum_tile(const Plan& plan, Tile& tile, Scratch& scratch) {
  constexpr Index lanes = kLanes<Key>;
  Key* const keys = tile.keys<Key>();
  const Key** const sources = scratch.take<const Key*>(plan.most_terms);
  Index count = tile.size;
  for (const TileAxis* axis : plan.reduced) {
    count -= axis->reach() * axis->pitch;
    if (axis->kernel > tuning::order::kDirectTaps) {
      running_maximum(keys, axis->tap_step(), axis->kernel, count);
    } else {
      for (Index tap = 0; tap < axis->kernel; ++tap) sources[tap] = keys + tap * axis->tap_step();
      maximum_of(keys, sources, axis->kernel, round_up(count, lanes));
    }
  }

  Key* const partial = scratch.take<Key>(tile.width + plan.passes[0].extra + kSlackBytes / sizeof(Key));
  for (const Row& row : tile.rows) {
    Key* const result = tile.target<Key>(row.y, lanes);
    for (const Pass& pass : plan.passes) {
      const Key** source = sources;
      for (const Term& term : pass.terms) *source++ = (term.is_partial ? partial : keys + row.at) + term.offset;
      if (&pass == &plan.passes.back()) {
        maximum_of(result, sources, source - sources, std::max(tile.width, lanes));
        break;
      }
      const Index length = tile.width + pass.extra, taps = pass.running_taps;
      maximum_of(partial, sources, source - sources, round_up(length, lanes));
      if (taps > 1) running_maximum(partial, pass.running_step, taps, length - (taps - 1) * pass.running_step);
    }
    tile.deliver(result, row.y);
  }
}

Tiling tiling_for(const OrderProblem& problem, bool minimum, const ArrayView& x, const ArrayView& y, int threads,
                  int whole_axis = -1) {
  const Index bytes = size_of(problem.element);
  double reads = 4;
  for (const OrderAxis& axis : problem.axes) reads += std::min(axis.kernel, tuning::order::kDirectTaps) * axis.stride;
  const TileNeeds needs{.code = ordered_keys(problem.element, minimum),
                        .keys = tuning::order::tile_bytes() / bytes,
                        .cycles = (reads + problem.footprint.size() / 4) * bytes / kVectorBytes,
                        .whole_axis = whole_axis};
  return Tiling(problem, x, y, needs, threads);
}

void run_maximum(const OrderProblem& problem, const Tiling& tiling) {
  const Plan plan = plan_for(problem, tiling);
  const auto method = with_key(tiling.bytes, []<class Key>(Key) { return &maximum_tile<Key>; });
  tiling.run([&](Tile& tile, Scratch& scratch) { method(plan, tile, scratch); });
}

}  // namespace
}  // namespace stridewise::ranks

namespace stridewise {

void extreme_filter(const OrderProblem& problem, bool minimum, const ArrayView& x, const ArrayView& y, int threads) {
  const ranks::Tiling tiling = ranks::tiling_for(problem, minimum, x, y, threads);
  std::vector<int> filtered;
  bool splits = problem.footprint.empty() && tiling.overhead() > tuning::order::kMostOverhead;
  for (int a = std::ssize(problem.axes) - 1; a >= 0; --a) {
    const OrderAxis& axis = problem.axes[a];
    splits &= axis.out == axis.size && axis.stride == 1;
    if (axis.kernel > 1 || axis.before) filtered.push_back(a);
  }
  if (!splits || filtered.size() < 2) return ranks::run_maximum(problem, tiling);

  // The halos of a large box multiply. One axis at a time, the later ones in place, has only that axis's.
  for (const int a : filtered) {
    OrderProblem pass = problem;
    for (OrderAxis& axis : pass.axes) axis.kernel = 1, axis.before = 0;
    pass.axes[a] = problem.axes[a];
    const bool is_first = a == filtered[0];
    ranks::run_maximum(pass, ranks::tiling_for(pass, minimum, is_first ? x : y, y, threads, is_first ? -1 : a));
  }
}

}  // namespace stridewise
