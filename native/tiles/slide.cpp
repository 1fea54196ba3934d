#include "tiles/slide.h"

#include "tiles/long_sum.h"
#include "tiles/product.h"

namespace stridewise {
namespace {

// Computes `blocks` blocks of Width outputs in every line, starting at output `first`.
template <class T, int Taps, int Stride, int Width>
__attribute__((noinline)) void slide_blocks(const Product<T>& p, const Slide& s, Index first, Index blocks) {
  constexpr Index V = kLanes<T>;
  const Vec<T> bias = p.bias && !p.accumulate ? load(p.bias) : Vec<T>{};
  const Index depth = p.depth, a_step = s.a_step, c_step = s.c_step;
  const Index *const a_depth = p.a_depth, *const b_runs = s.b_runs;
  const T* const b = p.b;
  const bool accumulate = p.accumulate;
  // Left to itself, the compiler spends an addition on every load.
  const Index multiples[] = {0, opaque(a_step), opaque(2 * a_step), opaque(3 * a_step), opaque(4 * a_step)};
  const void *const next_source = s.upcoming.source, *const next_target = s.upcoming.target;
  Index fetched = first * p.rows * kVectorBytes;
  for (Index line = 0; line < p.rows; ++line) {
    const T* a = p.a + p.a_rows[line] + first * Stride * a_step;
    T* c = p.c + p.c_rows[line] + first * c_step;
    for (Index block = 0; block < blocks; ++block, a += Width * Stride * a_step, c += Width * c_step) {
      if (next_source) {
        SW_EACH(i, (Width * kVectorBytes + 63) / 64) {
          prefetch_far(next_target, fetched + 64 * i);
          SW_EACH(j, Stride * Stride) prefetch_far(next_source, (fetched + 64 * i) * Stride * Stride + 64 * j);
        }
        fetched += Width * kVectorBytes;
      }
      Vec<T> sum[Width];
      SW_EACH(i, Width) sum[i] = bias;
      for (Index k = 0; k < depth; ++k) {
        const T *inputs = a + a_depth[k], *const run = b + b_runs[k];
        Vec<T> weights[Taps];
        SW_EACH(t, Taps) weights[t] = in_register(load(run + t * V));
        const auto read = [&](int cell) SW_LAMBDA {
          if (cell && cell % 4 == 0) inputs = opaque(inputs + multiples[4]);
          return load(inputs + multiples[cell % 4]);
        };
        slide_taps<Taps, Stride, Width>(read,
                                        [&](Vec<T> input, int i, int t) SW_LAMBDA { sum[i] += input * weights[t]; });
      }
      // Added last, a large sum does not round each product at its own size.
      if (accumulate) {
        SW_EACH(i, Width) sum[i] += load(c + i * c_step);
      }
      SW_EACH(i, Width) store(c + i * c_step, sum[i]);
    }
  }
}

template <class T, int Taps, int Stride>
void slide_lines(const Product<T>& p, const Slide& s) {
  Index done = 0;
  const auto run = [&](auto width, Index blocks) {
    if (blocks) slide_blocks<T, Taps, Stride, width>(p, s, done, blocks);
    done += blocks * width;
  };
  run(std::integral_constant<int, 7>{}, blocks_of_seven(s.width));
  run(std::integral_constant<int, 8>{}, (s.width - done) / 8);
  run(std::integral_constant<int, 4>{}, (s.width - done) / 4);
  if (!p.accumulate && done >= 4 && s.width - done > 1) return slide_blocks<T, Taps, Stride, 4>(p, s, s.width - 4, 1);
  run(std::integral_constant<int, 1>{}, s.width - done);
}

template <class T>
void slide_unbroken(const Product<T>& p, const Slide& s) {
  with_constant<kMaxSlideTaps>(
      s.taps, [&](auto taps) { s.stride == 1 ? slide_lines<T, taps, 1>(p, s) : slide_lines<T, taps, 2>(p, s); });
}

}  // namespace

template <class T>
void slide(const Product<T>& p, const Slide& s) {
  if (p.depth * s.taps <= kUnbrokenDepth) return slide_unbroken(p, s);
  const auto each_sum = [&](auto&& visit) {
    for (Index line = 0; line < p.rows; ++line)
      for (Index i = 0; i < s.width; ++i) visit(p.c + p.c_rows[line] + i * s.c_step);
  };
  const Index depth = even_piece(p.depth, kUnbrokenDepth / s.taps);
  LongSum<T> sum(ceil_div(p.depth, depth));
  Product<T> part = p;
  Slide rest = s;
  for (Index k = 0, block = 0; k < p.depth; k += depth, ++block) {
    part.depth = std::min(depth, p.depth - k);
    part.accumulate = sum.accumulates(block, each_sum) || (p.accumulate && k == 0);
    slide_unbroken(part, rest);
    part.a_depth += part.depth, part.bias = nullptr, rest.b_runs += part.depth, rest.upcoming = {};
  }
}

template void slide(const Product<float>&, const Slide&);
template void slide(const Product<double>&, const Slide&);

}  // namespace stridewise
