#include "quantized/blocks.h"

namespace stridewise {
namespace {

// The next rows of a product that one block holds. Between them may lie cells that start no window.
struct RowBlock {
  Index start = 0, count = 0;
  std::uint8_t places[kBlock];

  bool has_gaps() const { return places[count - 1] != count - 1; }
};

template <bool TwoBlocks, bool TwoColumns>
void multiply_bytes(const Product<std::int32_t>& p, const RowBlock* blocks, Index row_step, Index column) {
  constexpr Index V = kLanes<std::int32_t>;
  MatrixRegisters<std::int32_t, kBlock> registers;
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

Index BlockMultiplier::multiply(const Product<std::int32_t>& p) const {
  RowBlock blocks[2];
  Index done = 0;
  for (RowBlock& block : blocks) {
    if (done == p.rows) break;
    block.start = std::min(p.a_rows[done], last_start_);
    for (Index i = 0; i < kBlock && done < p.rows; ++i)
      if (p.a_rows[done] == block.start + i * row_step_) block.places[block.count++] = std::uint8_t(i), ++done;
  }
  static constexpr decltype(&multiply_bytes<false, false>) functions[2][2] = {
      {multiply_bytes<false, false>, multiply_bytes<false, true>},
      {multiply_bytes<true, false>, multiply_bytes<true, true>}};
  for (Index column = 0; column < p.columns; column += 2)
    functions[blocks[1].count > 0][column + 1 < p.columns](p, blocks, row_step_, column);
  return done;
}

}  // namespace stridewise
