#include "tiles/product.h"

#include <algorithm>

#include "runtime/memory.h"

namespace stridewise {
namespace {

// While a panel of b is in use, its tiles fetch the next one: each a stretch of one column, a little at every k.
struct Lookahead {
  const void* panel;
  Index step;  // In bytes.
  unsigned tile = 0;
};

// Computes `tiles` tiles of Rows by Columns, starting at `row`. Every sum starts from zero, so that a
// long one is added up in blocks and does not drift.
template <class T, bool VectorA, int Rows, int Columns>
__attribute__((noinline)) void run_tiles(const Product<T>& p, Index row, Index tiles, Lookahead& ahead) {
  for (; tiles > 0; --tiles, row += Rows) {
    const T* a[Rows];
    Vec<T> sum[Rows][Columns];
    SW_EACH(r, Rows) {
      a[r] = p.a + p.a_rows[row + r];
      asm("" : "+r"(a[r]));  // Otherwise the base and the row are added again at every k.
      SW_EACH(j, Columns) sum[r][j] = Vec<T>{};
    }
    SW_EACH(r, Rows)
      SW_EACH(line, (Columns * kVectorBytes + 63) / 64)
        prefetch(p.c + p.c_rows[row + r], line * 64 / kVectorBytes * p.c_column * Index(sizeof(T)));
    if (p.addend) {
      SW_EACH(r, Rows)
        SW_EACH(line, (Columns * kVectorBytes + 63) / 64)
          prefetch(p.addend + p.c_rows[row + r], line * 64 / kVectorBytes * p.c_column * Index(sizeof(T)));
    }
    constexpr bool kLooksAhead = !VectorA && Rows <= 8;
    const Index step = ahead.step;
    std::uintptr_t next = reinterpret_cast<std::uintptr_t>(ahead.panel) +
                          ahead.tile % Columns * p.b_column * sizeof(T) + ahead.tile / Columns * p.depth * step;
    ++ahead.tile;
    const T* b = p.b;
    const Index b_depth = p.b_depth, b_column = p.b_column;
    for (const Index *k = p.a_depth, *end = k + p.depth; k != end; ++k, b += b_depth) {
      Vec<T> weights[Columns];
      SW_EACH(j, Columns) weights[j] = load(b + j * b_column);
      if (kLooksAhead) __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2), next += step;
      const Index offset = *k;
      SW_EACH(r, Rows) {
        Vec<T> input = VectorA ? load(a[r] + offset) : splat(a[r][offset]);
        if (VectorA && Columns > 1) input = in_register(input);
        SW_EACH(j, Columns) sum[r][j] += input * weights[j];
      }
    }
    T* const c = p.c;
    const Index c_column = p.c_column;
    const Index* const c_rows = p.c_rows + row;
    if (p.accumulate) {
      SW_EACH(r, Rows)
        SW_EACH(j, Columns) sum[r][j] += load(c + c_rows[r] + j * c_column);
    } else if (p.bias) {
      SW_EACH(j, Columns)
        SW_EACH(r, Rows) sum[r][j] += load(p.bias + j * kLanes<T>);
    }
    if (p.addend) {
      SW_EACH(r, Rows)
        SW_EACH(j, Columns) sum[r][j] += load(p.addend + c_rows[r] + j * c_column);
    }
    if (p.gate) {
      p.gate->apply([&](auto&& change) SW_LAMBDA {
        SW_EACH(r, Rows)
          SW_EACH(j, Columns) change(sum[r][j]);
      });
    }
    SW_EACH(r, Rows) {
      T* const target = c + c_rows[r];
      SW_EACH(j, Columns) store(target + j * c_column, sum[r][j]);
    }
  }
}

// Rows are split evenly, since a last tile of one or two would wait on its own additions.
template <class T, bool VectorA, int Columns>
void run_panel(const Product<T>& p, const T* next) {
  constexpr int most = tile_rows(Columns);
  const unsigned rounds = std::max(1u, unsigned(ceil_div(p.rows, most)) / Columns);
  Lookahead ahead{next ? next : p.b, next && p.b_depth == kLanes<T> ? (kVectorBytes + rounds - 1) / rounds : 0};
  const auto run = [&](Index rows, Index row, Index tiles) {
    if (tiles)
      with_constant<most>(rows, [&](auto r) SW_LAMBDA { run_tiles<T, VectorA, r, Columns>(p, row, tiles, ahead); });
  };
  const Index whole = std::max<Index>(ceil_div(p.rows, most) - 2, 0), left = p.rows - whole * most;
  if (left % most == 0) return run(most, 0, p.rows / most);
  const Index first = left > most ? (left + 1) / 2 : left;
  run(most, 0, whole);
  run(first, whole * most, 1);
  run(left - first, whole * most + first, left > first);
}

template <class T, bool VectorA>
void run_product(const Product<T>& p) {
  constexpr int widest = std::max(kTileColumns, 3);
  // A panel of b is read by every tile below it, so it should stay in L1.
  static const Index deepest = std::max<Index>(caches().l1 * 3 / 4 / (kTileColumns * kVectorBytes), 256);
  const Index block = p.depth <= deepest ? deepest : even_piece(p.depth, deepest);
  Product<T> part = p;
  Index k = 0;
  do {
    part.a_depth = p.a_depth + k, part.depth = std::min(block, p.depth - k), part.accumulate = p.accumulate || k > 0;
    for (Index j = 0, columns; j < p.columns; j += columns) {
      const Index left = p.columns - j;
      columns = left <= widest ? left : left == kTileColumns + 1 ? kTileColumns - 1 : kTileColumns;
      part.b = p.b + k * p.b_depth + j * p.b_column, part.c = p.c + j * p.c_column;
      part.bias = p.bias ? p.bias + j * kLanes<T> : nullptr;
      const bool finishes = k + block >= p.depth;
      part.gate = finishes ? p.gate : nullptr;
      part.addend = finishes && p.addend ? p.addend + j * p.c_column : nullptr;
      const T* const next = columns < left        ? part.b + columns * p.b_column
                            : k + block < p.depth ? p.b + (k + block) * p.b_depth
                                                  : p.b_next;
      with_constant<widest>(columns, [&](auto n) SW_LAMBDA { run_panel<T, VectorA, n>(part, next); });
    }
  } while ((k += block) < p.depth);
}

}  // namespace

template <class T>
void multiply(const Product<T>& p) {
  run_product<T, false>(p);
}

template <class T>
void multiply_lanes(const Product<T>& p) {
  run_product<T, true>(p);
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);
template void multiply_lanes(const Product<float>&);
template void multiply_lanes(const Product<double>&);

}  // namespace stridewise
