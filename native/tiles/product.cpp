#include "tiles/product.h"

#include <algorithm>
#include <array>

#include "runtime/memory.h"
#include "tiles/block_product.h"
#include "tiles/long_sum.h"

namespace stridewise {
namespace {

// A core that is shared with another thread runs out of instruction slots before it runs out of
// multipliers, so the loop's own instructions are spread over several k.
constexpr int kUnroll = 4;

// A single row waits for the memory that holds b, which delivers more to many streams than to two.
constexpr Index kLoneRowColumns = 8;

// sum += a * b, rounded alike in every tile. Left to itself, GCC lets the result take the register of a
// factor, and then pays to move it back. With `FromMemory` it may leave the loading of `a` to the instruction.
template <class T, bool FromMemory>
SW_INLINE void add_product(Vec<T>& sum, Vec<T> a, Vec<T> b) {
#ifdef __AVX2__
#ifdef __clang__
  constexpr bool loads = false;  // Given the choice, Clang stores `a` in order to read it.
#else
  constexpr bool loads = FromMemory;
#endif
  if constexpr (sizeof(T) == 4 && loads)
    asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "vm"(a), "v"(b));
  else if constexpr (sizeof(T) == 4)
    asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  else if constexpr (loads)
    asm volatile("vfmadd231pd %1, %2, %0" : "+v"(sum) : "vm"(a), "v"(b));
  else
    asm volatile("vfmadd231pd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// The build that imitates wide vectors would take many minutes to compile their plain dot product into every tile.
template <Dot Step>
#if STRIDEWISE_VECTOR_BYTES == 64 && !defined(__AVX512F__)
[[gnu::noinline]]
#else
SW_INLINE
#endif
void add_integer_product(Ints& sum, const Ints& a, const Ints& b) {
  add_dot<Step>(sum, a, b);
}

// The columns of a product that one register tile spans, over a stretch of its depth.
template <class T>
struct Panel {
  const Index* a_depth;
  Index depth;
  const T* b;
  T* c;
  Index overlap;
  const T *start, *last;  // One vector for each column. `last`, if there is one, is added to the finished sums.
  bool accumulate;
  const ActivationVectors<T>* activation;
  const T* residual;
  const T* next;    // The panel that follows, which the tiles of this one fetch meanwhile,
  Index next_step;  // so many bytes of each column at a time.
};

// Computes `tiles` tiles of Rows by Columns, starting at `row`. What c already holds is added last, so
// that a long sum is added up in blocks and does not drift.
template <class T, bool VectorA, Dot Step, int Rows, int Columns>
void run_tiles(const Product<T>& p, Panel<T>& panel, Index row, Index tiles) {
  constexpr Index V = kLanes<T>;
  constexpr bool kUnrolled = Columns > 1 && Rows > 1 && 3 * Rows >= 2 * tile_rows(Columns);
  const Index b_column = p.b_column, step = panel.next_step;
  const Index *const end = panel.a_depth + panel.depth, *const unrolled_end =
                                                            panel.a_depth +
                                                            (p.b_depth == V ? panel.depth & -kUnroll : 0);
  const Index lead = panel.depth > tuning::product::kShallowDepth ? 0 : tuning::product::kLeadRows;
  std::uintptr_t next = reinterpret_cast<std::uintptr_t>(panel.next);
  for (const Index past = row + tiles * Rows; row < past; row += Rows) {
    const Index* const c_rows = p.c_rows + row;
    const auto fetch_rows = [&](const T* c) SW_LAMBDA {
      const Index* const soon = p.c_rows + std::min(row + lead, p.rows - Rows);
      // Where rows do not start on a cache line, the panel before this one has fetched their first.
      SW_EACH(r, Rows)
        SW_EACH(line, (Columns * kVectorBytes + 63) / 64)
          prefetch(c + soon[r], line * 64 / kVectorBytes * p.c_column * Index(sizeof(T)) + 63);
    };
    if (p.c_is_far) {
      fetch_rows(panel.c);
      if (panel.residual) fetch_rows(panel.residual);
    }
    if (p.prefetcher) p.prefetcher->fetch_some();
    const T* a[Rows];
    Vec<T> sum[Rows][Columns];
    SW_EACH(r, Rows) {
      a[r] = opaque(p.a + p.a_rows[row + r]);  // Otherwise the base and the row are added again at every k.
      SW_EACH(j, Columns) sum[r][j] = load(panel.start + j * V);
    }
    const auto add = [&](Index offset, const T* b) SW_LAMBDA {
      Vec<T> weights[Columns];
      SW_EACH(j, Columns) weights[j] = load(b + j * b_column);
      SW_EACH(r, Rows) {
        if constexpr (Step == Dot::none) {
          const Vec<T> input = VectorA ? load(a[r] + offset) : splat(a[r][offset]);
          SW_EACH(j, Columns) add_product<T, VectorA && Columns == 1>(sum[r][j], input, weights[j]);
        } else {
          const Ints input = splat(load<sizeof(T)>(a[r] + offset)[0]);  // Bytes need not be aligned as words.
          SW_EACH(j, Columns) add_integer_product<Step>(sum[r][j], input, weights[j]);
        }
      }
    };
    const Index* k = panel.a_depth;
    const T* b = panel.b;
    for (; kUnrolled && k != unrolled_end; k += kUnroll, b += kUnroll * V, next += step) {
      SW_EACH(j, VectorA ? 0 : Columns)
        __builtin_prefetch(reinterpret_cast<const void*>(next + j * b_column * sizeof(T)), 0, 2);
      SW_EACH(i, kUnroll) add(k[i], b + i * V);
    }
    for (const Index b_depth = p.b_depth; k != end; ++k, b += b_depth) add(*k, b);

    T* const c = panel.c;
    Index columns[Columns];
    SW_EACH(j, Columns) columns[j] = j * p.c_column - (j && j == Columns - 1 ? panel.overlap : 0);
    const auto add_rows = [&](const T* values) SW_LAMBDA {
      SW_EACH(r, Rows)
        SW_EACH(j, Columns) sum[r][j] += load(values + c_rows[r] + columns[j]);
    };
    if (panel.accumulate) add_rows(c);
    if (panel.last) {
      SW_EACH(j, Columns) {
        const Vec<T> last = load(panel.last + j * V);
        SW_EACH(r, Rows) sum[r][j] += last;
      }
    }
    if (panel.activation) {
      if (panel.residual) add_rows(panel.residual);
      panel.activation->apply([&](auto&& change) SW_LAMBDA {
        SW_EACH(r, Rows)
          SW_EACH(j, Columns) change(sum[r][j]);
      });
    }
    SW_EACH(r, Rows) {
      T* const target = c + c_rows[r];
      SW_EACH(j, Columns) store(target + columns[j], sum[r][j]);
    }
  }
  panel.next = reinterpret_cast<const T*>(next);
}

// The tiles down a panel. They differ by one row at most, since a last tile of one or two would wait on
// its own additions.
template <class T, bool VectorA, Dot Step>
class TileColumn {
 public:
  static constexpr int kWidest = std::max(kTileColumns, Step == Dot::none ? 3 : 2);

  SW_INLINE TileColumn(Index rows, Index columns) : columns(columns) {
    if (columns == kLoneRowColumns) {
      static constexpr Function lone[] = {nullptr, run_tiles<T, false, Step, 1, kLoneRowColumns>};
      functions_ = lone, height_ = tall_ = 1;
    }
    with_constant<kWidest>(columns, [&](auto width) SW_LAMBDA {
      constexpr int most = tile_rows(width);
      static constexpr auto functions = []<int... R>(std::integer_sequence<int, R...>) {
        return std::array<Function, most + 1>{nullptr, run_tiles<T, VectorA, Step, R + 1, decltype(width)::value>...};
      }(std::make_integer_sequence<int, most>{});
      const Index tiles = ceil_div(rows, most);
      for (height_ = most; (height_ - 1) * tiles >= rows;) --height_;
      tall_ = rows - (height_ - 1) * tiles, short_ = tiles - tall_;
      functions_ = &functions[height_ - 1];
      step_ = (kUnroll * kVectorBytes - 1) / unsigned(tiles) + 1;
    });
  }

  SW_INLINE void run(const Product<T>& p, Panel<T>& panel) const {
    panel.next_step = panel.next ? step_ : 0;
    if (!panel.next) panel.next = panel.b;
    functions_[1](p, panel, 0, tall_);
    if (short_) functions_[0](p, panel, tall_ * height_, short_);
  }

  Index columns;

 private:
  using Function = void (*)(const Product<T>&, Panel<T>&, Index, Index);

  const Function* functions_ = nullptr;
  Index height_ = 0, tall_ = 0, short_ = 0, step_ = 0;
};

// Narrow vectors in a large cache would allow a block so deep that its float32 sum drifts.
constexpr Index kDriftFreeDepth = 576;
const Index kDeepest =
    std::clamp<Index>(tuning::product::block_bytes() / (kTileColumns * kVectorBytes), kUnbrokenDepth, kDriftFreeDepth);

template <class T, bool VectorA, Dot Step = Dot::none>
void run_product(const Product<T>& p) {
  using Tiles = TileColumn<T, VectorA, Step>;
  if (p.rows == 0) return;
  static constexpr T zeros[kLoneRowColumns * kLanes<T>] = {};
  const auto width = [is_lone = !VectorA && p.rows == 1](Index left) SW_LAMBDA {
    // A last column that overlaps the one before it needs that one in its tile.
    if (is_lone && left >= kLoneRowColumns && left != kLoneRowColumns + 1) return kLoneRowColumns;
    return left <= Tiles::kWidest ? left : left == kTileColumns + 1 ? kTileColumns - 1 : kTileColumns;
  };
  const Index block = p.depth <= kDeepest ? kDeepest : round_up(even_piece(p.depth, kDeepest), kUnroll);
  Tiles tiles(p.rows, width(p.columns));
  // Starting from the bias saves an addition, but rounds every product at the bias's size.
  const T* const bias = p.accumulate ? nullptr : p.bias;
  const bool is_short = p.depth <= 64;
  LongSum<T> sum(p.depth <= block ? 1 : ceil_div(p.depth, block));
  Index k = 0, done = 0;
  do {
    const bool accumulates =
                   sum.accumulates(done++, [&](auto&& visit) { p.for_each_sum(visit); }) || (p.accumulate && k == 0),
               finishes = k + block >= p.depth;
    for (Index j = 0; j < p.columns; j += tiles.columns) {
      if (width(p.columns - j) != tiles.columns) tiles = {p.rows, width(p.columns - j)};
      const T* const b = p.b + k * p.b_depth + j * p.b_column;
      Panel<T> panel{.a_depth = p.a_depth + k,
                     .depth = std::min(block, p.depth - k),
                     .b = b,
                     .c = p.c + j * p.c_column,
                     .overlap = j + tiles.columns == p.columns ? p.overlap : 0,
                     .start = bias && is_short ? bias + j * kLanes<T> : zeros,
                     .last = bias && !is_short && finishes ? bias + j * kLanes<T> : nullptr,
                     .accumulate = accumulates,
                     .activation = finishes ? p.activation : nullptr,
                     .residual = finishes && p.residual ? p.residual + j * p.c_column : nullptr,
                     .next = j + tiles.columns < p.columns ? b + tiles.columns * p.b_column
                             : finishes                    ? p.b_next
                                                           : p.b + (k + block) * p.b_depth,
                     .next_step = 0};
      tiles.run(p, panel);
    }
  } while ((k += block) < p.depth);
}

}  // namespace

template <class T>
void multiply(const Product<T>& p) {
  if constexpr (std::is_same_v<T, float>)
    if (p.blocks.along != Neighbours::Along::none && p.depth) return multiply_blocks(p);
  run_product<T, false>(p);
}

template <class T>
void multiply_lanes(const Product<T>& p) {
  run_product<T, true>(p);
}

void multiply_integers(const Product<std::int32_t>& p, Dot dot) {
  if constexpr (kHasFusedPairs)
    if (dot == Dot::fused_pairs) return run_product<std::int32_t, false, Dot::fused_pairs>(p);
  dot == Dot::bytes ? run_product<std::int32_t, false, Dot::bytes>(p) : run_product<std::int32_t, false, Dot::pairs>(p);
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);
template void multiply_lanes(const Product<float>&);
template void multiply_lanes(const Product<double>&);

}  // namespace stridewise
