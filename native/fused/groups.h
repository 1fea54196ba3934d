// Passes over a grouped array, in tiles that depend on its shape alone, so that sums keep their order.
#pragma once

#include "fused/fused.h"
#include "runtime/memory.h"
#include "runtime/threads.h"
#include "tiles/grid.h"

namespace stridewise {

struct Tile {
  Index outer, part;  // `part` counts the tiles that share these groups.
  Span rows, kept, run;
};

class Tiles : public Grouping {
 public:
  // With `whole_groups`, no group is spread over several tiles.
  Tiles(const Grouping& grouping, int threads, bool whole_groups = false);

  Index parts() const { return row_pieces_ * run_pieces_; }
  Index group(const Tile& tile, Index k) const { return tile.outer * kept + k; }
  Index offset(const Tile& tile, Index row, Index k) const {
    return ((tile.outer * rows + row) * kept + k) * run + tile.run.begin;
  }

  // Visits every tile, on as many threads as `cycles` for each element make worthwhile.
  template <class Visit>
  void for_each(double cycles, const Visit& visit) const {
    parallel_for(ceil_div(tiles_, batch_), threads_for(cycles * double(groups() * members()), threads_),
                 [&](Index task) {
                   for (Index i = task * batch_; i < std::min(tiles_, (task + 1) * batch_); ++i) visit(tile(i));
                 });
  }

 private:
  Tile tile(Index number) const;

  int threads_;
  Index row_piece_, kept_piece_, run_piece_, row_pieces_, kept_pieces_, run_pieces_, tiles_, batch_;
};

// Each group's sums, in float64. With u = x - center for the group, they are of:
enum class Summed {
  values,    // x
  dot,       // x * dy
  moments,   // u, and u * u
  products,  // dy, and dy * u
};

// The moments of the part of each group that lies in one tile. The last three arrays are by group.
template <class T>
void sum_moments(const Tiles&, const Tile&, const T* x, const double* centers, double* firsts, double* seconds);

// The same for `Summed::products`.
template <class T>
void sum_products(const Tiles&, const Tile&, const T* x, const T* dy, const double* centers, double* firsts,
                  double* seconds);

class GroupSums {
 public:
  template <class T>
  GroupSums(const Tiles&, Summed, const T* x, const T* dy = nullptr, const double* centers = nullptr);

  const double *first, *second;

 private:
  Block block_;
};

// The sum of `count` neighbours, in float64.
template <class T>
double sum_run(const T* x, Index count);

}  // namespace stridewise
