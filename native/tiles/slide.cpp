#include "tiles/product.h"

namespace stridewise {
namespace {

// Computes `blocks` blocks of Width outputs in every line, starting at output `first`.
template <class T, int Taps, int Stride, int Width>
__attribute__((noinline)) void slide_blocks(const Product<T>& p, const Slide& s, Index first, Index blocks) {
  constexpr Index V = kLanes<T>;
  const Vec<T> bias = p.bias ? load(p.bias) : Vec<T>{};
  const Index depth = p.depth, c_step = s.c_step;
  const Index *const a_depth = p.a_depth, *const b_runs = s.b_runs;
  const T* const b = p.b;
  const bool accumulate = p.accumulate;
  for (Index line = 0; line < p.rows; ++line) {
    const T* a = p.a + p.a_rows[line] + first * Stride * V;
    T* c = p.c + p.c_rows[line] + first * c_step;
    for (Index block = 0; block < blocks; ++block, a += Width * Stride * V, c += Width * c_step) {
      Vec<T> sum[Width];
      unroll<Width>([&](auto i) SW_LAMBDA { sum[i] = accumulate ? load(c + i * c_step) : bias; });
      for (Index k = 0; k < depth; ++k) {
        const T* const inputs = a + a_depth[k];
        Vec<T> weights[Taps];
        unroll<Taps>([&](auto t) SW_LAMBDA {
          weights[t] = load(b + b_runs[k] + t * V);
          keep_in_register(weights[t]);
        });
        unroll<(Width - 1) * Stride + Taps>([&](auto cell) SW_LAMBDA {
          if constexpr (cell % Stride < Taps) {
            Vec<T> input = load(inputs + cell * V);
            keep_in_register(input);
            unroll<Taps>([&](auto t) SW_LAMBDA {
              constexpr int start = decltype(cell)::value - t;
              if constexpr (start >= 0 && start % Stride == 0 && start / Stride < Width)
                sum[start / Stride] += input * weights[t];
            });
          }
        });
      }
      unroll<Width>([&](auto i) SW_LAMBDA { store(c + i * c_step, sum[i]); });
    }
  }
}

// Blocks of 8 and 7 cover most widths exactly, and either is wide enough to hide the additions' latency.
template <class T, int Taps, int Stride>
void slide_lines(const Product<T>& p, const Slide& s) {
  Index sevens = -s.width & 7;
  if (7 * sevens > s.width) sevens = 0;
  Index done = 0;
  const auto run = [&](auto width, Index blocks) {
    if (blocks) slide_blocks<T, Taps, Stride, width>(p, s, done, blocks);
    done += blocks * width;
  };
  run(std::integral_constant<int, 7>{}, sevens);
  run(std::integral_constant<int, 8>{}, (s.width - done) / 8);
  run(std::integral_constant<int, 4>{}, (s.width - done) / 4);
  run(std::integral_constant<int, 1>{}, s.width - done);
}

}  // namespace

template <class T>
void slide(const Product<T>& p, const Slide& s) {
  with_constant<kMaxSlideTaps>(s.taps, [&](auto taps) {
    s.stride == 1 ? slide_lines<T, taps, 1>(p, s) : slide_lines<T, taps, 2>(p, s);
  });
}

template void slide(const Product<float>&, const Slide&);
template void slide(const Product<double>&, const Slide&);

}  // namespace stridewise
