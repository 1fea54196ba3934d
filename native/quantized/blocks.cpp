#include "quantized/blocks.h"

#ifdef __AVX512F__
#include <cpuid.h>
#endif

#include "runtime/system.h"

namespace stridewise {
namespace {

// Registers 0 to 3 hold sums, 4 and 5 rows of a, and 6 and 7 columns of b. Steps are in words.
#ifdef __AVX512F__
struct Registers {
  template <int R>
  SW_INLINE void read(const std::int32_t* from, Index step) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(step), "i"(R) : "memory");
  }
  template <int R>
  SW_INLINE void write(std::int32_t* to, Index step) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(step), "i"(R) : "memory");
  }
  template <int C, int A, int B>
  SW_INLINE void add_product() {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  }
};
#else
struct Registers {
  template <int R>
  void read(const std::int32_t* from, Index step) {
    for (Index r = 0; r < kBlock; ++r) std::memcpy(rows[R][r], from + r * step, 4 * width(R));
  }
  template <int R>
  void write(std::int32_t* to, Index step) {
    for (Index r = 0; r < kBlock; ++r) std::memcpy(to + r * step, rows[R][r], 4 * width(R));
  }
  template <int C, int A, int B>
  void add_product() {
    for (Index r = 0; r < kBlock; ++r)
      for (Index k = 0; k < kBlock; ++k)
        store(rows[C][r], plain_dot<Dot::bytes>(load(rows[C][r]), splat(rows[A][r][k]), load(rows[B][k])));
  }
  static constexpr Index width(int r) { return r == 4 || r == 5 ? kBlock : kLanes<std::int32_t>; }

  std::int32_t rows[8][kBlock][kBlock];
};
#endif

// The next rows of a product that one block holds. Between them may lie cells that start no window.
struct RowBlock {
  Index start = 0, count = 0;
  std::uint8_t places[kBlock];

  bool has_gaps() const { return places[count - 1] != count - 1; }
};

template <bool TwoBlocks, bool TwoColumns>
void multiply_blocks(const Product<std::int32_t>& p, const RowBlock* blocks, Index row_step, Index column) {
  constexpr Index V = kLanes<std::int32_t>;
  Registers registers;
  const std::int32_t *const bias = p.bias + column * V, *b = p.b + column * p.b_column;
  const std::int32_t *const upper = p.a + blocks[0].start, *const lower = p.a + blocks[1].start;
  const Index b_column = p.b_column, pitch = p.c_rows[1] - p.c_rows[0];
  registers.read<0>(bias, 0);
  if (TwoColumns) registers.read<1>(bias + V, 0);
  if (TwoBlocks) registers.read<2>(bias, 0);
  if (TwoBlocks && TwoColumns) registers.read<3>(bias + V, 0);
  for (const Index *k = p.a_depth, *const end = k + p.depth; k != end; k += kBlock, b += kBlock * V) {
    registers.read<4>(upper + *k, row_step), registers.read<6>(b, V), registers.add_product<0, 4, 6>();
    if (TwoColumns) registers.read<7>(b + b_column, V), registers.add_product<1, 4, 7>();
    if (TwoBlocks) registers.read<5>(lower + *k, row_step), registers.add_product<2, 5, 6>();
    if (TwoBlocks && TwoColumns) registers.add_product<3, 5, 7>();
  }
  std::int32_t* c = p.c + column * V;
  const auto write = [&]<int R>(const RowBlock& block) SW_LAMBDA {
    registers.write<R>(c, pitch);
    if (TwoColumns) registers.write<R + 1>(c + V, pitch);
    if (block.has_gaps())
      for (Index r = 0; r < block.count; ++r)
        SW_EACH(j, 1 + TwoColumns) store(c + r * pitch + j * V, load(c + block.places[r] * pitch + j * V));
    c += block.count * pitch;
  };
  write.template operator()<0>(blocks[0]);
  if (TwoBlocks) write.template operator()<2>(blocks[1]);
}

}  // namespace

bool has_matrix_unit() {
#ifdef __AVX512F__
  static const bool found = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    return (d >> 24 & 3) == 3 && os::allow_matrix_unit();  // AMX-TILE and AMX-INT8.
  }();
  return found;
#else
  return false;
#endif
}

BlockMultiplier::BlockMultiplier(Index row_step, Index last_start) : row_step_(row_step), last_start_(last_start) {
#ifdef __AVX512F__
  alignas(64) static constexpr struct {
    std::uint8_t palette = 1, reserved[15] = {};
    std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } shapes;
  asm volatile("ldtilecfg %0" ::"m"(shapes));
#endif
}

BlockMultiplier::~BlockMultiplier() {
#ifdef __AVX512F__
  asm volatile("tilerelease");  // Otherwise every switch of threads would save the registers.
#endif
}

Index BlockMultiplier::multiply(const Product<std::int32_t>& p) const {
  RowBlock blocks[2];
  Index done = 0;
  for (RowBlock& block : blocks) {
    if (done == p.rows) break;
    block.start = std::min(p.a_rows[done], last_start_);
    for (Index i = 0; i < kBlock && done < p.rows; ++i)
      if (p.a_rows[done] == block.start + i * row_step_) block.places[block.count++] = std::uint8_t(i), ++done;
  }
  static constexpr decltype(&multiply_blocks<false, false>) functions[2][2] = {
      {multiply_blocks<false, false>, multiply_blocks<false, true>},
      {multiply_blocks<true, false>, multiply_blocks<true, true>}};
  for (Index column = 0; column < p.columns; column += 2)
    functions[blocks[1].count > 0][column + 1 < p.columns](p, blocks, row_step_, column);
  return done;
}

}  // namespace stridewise
