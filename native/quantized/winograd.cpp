// Winograd's 3x3 convolution on 16-bit integers.
// The transforms are scaled to whole numbers. Sums may wrap on the way, since the result is known to fit.
#include "quantized/method.h"
#include "runtime/threads.h"
#include "tiles/product.h"

namespace stridewise {
namespace {

using Shorts = Vec<std::int16_t>;
using Wrapping = Vec<std::uint32_t>;

// Each transform is along one axis, in place, on values `s` apart. A tile has M results along each.
template <int M>
struct Transforms;

template <>
struct Transforms<2> {
  static constexpr int kShift = 2;  // The results come out 4 times too large.
  static constexpr std::uint32_t kOddInverse = 1;

  static SW_INLINE void input(Shorts* d, int s) {
    const Shorts a = d[0], b = d[s], c = d[2 * s], e = d[3 * s];
    d[0] = a - c, d[s] = b + c, d[2 * s] = c - b, d[3 * s] = b - e;
  }
  static SW_INLINE void weights(Ints* g, int s) {
    const Ints a = g[0], b = g[s], c = g[2 * s];
    g[0] = 2 * a, g[s] = a + b + c, g[2 * s] = a - b + c, g[3 * s] = 2 * c;
  }
  static SW_INLINE void output(Wrapping* m, int s) { m[0] += m[s] + m[2 * s], m[s] -= m[2 * s] + m[3 * s]; }
};

template <>
struct Transforms<4> {
  static constexpr int kShift = 6;                          // 576 times too large, which is 64 * 9,
  static constexpr std::uint32_t kOddInverse = 0x38e38e39;  // and this times 9 wraps to 1.

  static SW_INLINE void input(Shorts* d, int s) {
    const Shorts even = d[4 * s] - d[2 * s], odd = d[3 * s] - d[s];
    const Shorts a = d[4 * s] - (d[2 * s] << 2), b = d[3 * s] - (d[s] << 2);
    d[0] = ((d[0] - d[2 * s]) << 2) + even, d[5 * s] = d[5 * s] - d[3 * s] - (odd << 2);
    d[s] = a + b, d[2 * s] = a - b, d[3 * s] = even + odd + odd, d[4 * s] = even - odd - odd;
  }
  // A factor of 4 in the last would not fit 16 bits, and waits for `output`.
  static SW_INLINE void weights(Ints* g, int s) {
    const Ints a = g[0], b = g[s], c = g[2 * s];
    g[0] = 6 * a, g[s] = -4 * (a + b + c), g[2 * s] = -4 * (a - b + c);
    g[3 * s] = a + 2 * b + 4 * c, g[4 * s] = a - 2 * b + 4 * c, g[5 * s] = 6 * c;
  }
  static SW_INLINE void output(Wrapping* m, int s) {
    const Wrapping a = m[s] + m[2 * s], b = m[s] - m[2 * s], c = m[3 * s] + m[4 * s], d = m[3 * s] - m[4 * s];
    m[0] += a + c, m[s] = b + d + d, m[2 * s] = a + (c << 2), m[3 * s] = b + ((d + d + m[5 * s]) << 2);
  }
};

// Whether the scaled result fits 32 bits. Inputs are centred on 128, so no product is above 128 * 128.
template <int M>
bool sums_fit(Index inputs) {
  return 9 * inputs * 128 * 128 < Index(1) << (31 - Transforms<M>::kShift);
}

Index count_tiles(const IntegerJob& job, Index m) {
  return job.batch * ceil_div(job.axes[0].out, m) * ceil_div(job.axes[1].out, m);
}

template <int M>
class WinogradIntegers final : public IntegerMethod {
  static constexpr int N = M + 2;
  static constexpr Index V = kIntLanes, kPanelColumns = 4, kWidth = kPanelColumns * V;
  using Transform = Transforms<M>;

 public:
  WinogradIntegers(const IntegerJob& job, int threads)
      : job_(job),
        words_(job.inputs / 2),
        columns_(ceil_div(job.outputs, V)),
        column_size_((N * N * words_ + 1) * V),
        tile_size_(N * N * words_ + 16),  // A cache line more, so that tiles fall in different sets.
        tiles_(count_tiles(job, M)) {
    using namespace tuning::integers;
    name = "int8-winograd" + std::to_string(M), packed_size = columns_ * column_size_;
    threads_ = threads_for(double(tiles_ * columns_ * N * N * words_) / tuning::kMultiplyAddsPerCycle, threads);
    const Index fitting = tuning::staging::roomy_box_bytes() / (4 * (tile_size_ + N * N * kWidth));
    const Index most = std::clamp(fitting, kFewestWinogradTiles, kMostWinogradTiles);
    const bool by_weights = tiles_ < threads_ * kFewestWinogradTiles && columns_ >= threads_ * kPanelColumns;
    chunks_ = by_weights ? ceil_div(tiles_, kMostWinogradTiles) : round_up(ceil_div(tiles_, most), threads_);
    pieces_ = by_weights ? threads_ : 1;
    for (Index word = 0; word < words_; ++word) depth_.push_back(word);
    for (Index t = 0; t < ceil_div(tiles_, chunks_); ++t)
      input_rows_.push_back(t * tile_size_), product_rows_.push_back(t * (N * N * kWidth + 16));
  }

  // [column][place in the tile][word], each column followed by the sums of its plain weights.
  void pack(const Byte* w, std::int32_t* packed) const override {
    parallel_for(columns_, threads_, [&](Index column) {
      std::int32_t* const start = packed + column * column_size_;
      Ints sums{};
      for (Index input = 0; input < job_.inputs; ++input) {
        Ints g[N * N] = {};
        for (Index l = 0; l < std::min(V, job_.outputs - column * V); ++l)
          for (int tap = 0; tap < 9; ++tap) g[tap / 3 * N + tap % 3][l] = job_.weight(w, 0, column * V + l, input, tap);
        for (int i = 0; i < 3; ++i) sums += g[i * N] + g[i * N + 1] + g[i * N + 2], Transform::weights(g + i * N, 1);
        for (int j = 0; j < N; ++j) Transform::weights(g + j, N);
        for (int place = 0; place < N * N; ++place) {
          std::int32_t* const word = start + (place * words_ + input / 2) * V;
          store(word, load(word) | Ints((Wrapping(g[place]) & 0xffff) << int(input % 2 * 16)));
        }
      }
      store(start + column_size_ - V, sums);
    });
  }

  void run(const IntegerCall& call) const override {
    const Index panels = ceil_div(columns_, kPanelColumns);
    parallel_for(chunks_ * pieces_, threads_, [&](Index task) {
      const Index chunk = task % chunks_, part = task / chunks_;
      run_task(call, {tiles_ * chunk / chunks_, tiles_ * (chunk + 1) / chunks_},
               {panels * part / pieces_, panels * (part + 1) / pieces_});
    });
  }

 private:
  struct Tile {
    Index image, y, x;
  };

  void run_task(const IntegerCall& call, Span span, Span panels) const {
    const Index count = span.size(), across = ceil_div(job_.axes[1].out, M), down = ceil_div(job_.axes[0].out, M);
    if (!count) return;
    Scratch scratch;
    Tile* const tiles = scratch.take<Tile>(count);
    std::int32_t* const inputs = scratch.take<std::int32_t>(count * tile_size_);
    std::int32_t* const products = scratch.take<std::int32_t>(product_rows_[count - 1] + N * N * kWidth);
    Byte* const padding = scratch.take<Byte>(job_.inputs);
    std::memset(padding, call.x_zero ^ job_.flip(), job_.inputs);
    for (Index t = 0; t < count; ++t) {
      const Index row = (span.begin + t) / across;
      tiles[t] = {row / down, row % down * M, (span.begin + t) % across * M};
      transform_input(call, tiles[t], padding, reinterpret_cast<std::int16_t*>(inputs + t * tile_size_));
    }
    IntegerCall::Channels channels = IntegerCall::room_for(kWidth, scratch);
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      const Span columns = piece(panel, kPanelColumns, columns_);
      const std::int32_t* const weights = call.packed + columns.begin * column_size_;
      for (Index place = 0; place < N * N; ++place) {
        const std::int32_t* const b = weights + place * words_ * V;
        multiply_integers({.rows = count,
                           .depth = words_,
                           .columns = columns.size(),
                           .a = inputs + place * words_,
                           .a_rows = input_rows_.data(),
                           .a_depth = depth_.data(),
                           .b = b,
                           .b_depth = V,
                           .b_column = column_size_,
                           .c = products + place * kWidth,
                           .c_rows = product_rows_.data(),
                           .c_column = V,
                           .b_next = b + words_ * V},
                          job_.dot == Dot::bytes ? Dot::fused_pairs : Dot::pairs);
      }
      call.select(channels, columns.begin * V, std::min(kWidth, job_.outputs - columns.begin * V));
      for (Index t = 0; t < count; ++t) finish(call, channels, tiles[t], weights, products + product_rows_[t]);
    }
  }

  void transform_input(const IntegerCall& call, const Tile& tile, const Byte* padding, std::int16_t* target) const {
    const Layout& source = job_.source;
    const Byte* cells[N * N];
    for (int i = 0; i < N; ++i)
      for (int j = 0; j < N; ++j) {
        const Index y = tile.y + i - job_.axes[0].before, x = tile.x + j - job_.axes[1].before;
        const bool inside = 0 <= y && y < source.size[0] && 0 <= x && x < source.size[1];
        const Index offset = tile.image * source.image_stride + y * source.stride[0] + x * source.stride[1];
        cells[i * N + j] = inside ? call.source + offset : padding;
      }
    const Index channels = job_.inputs;
    const Byte centre = job_.flip() ^ kSignBit;
    for_each_vector<std::int16_t>(channels, [&](Index c) {
      Shorts d[N * N];
      for (int i = 0; i < N; ++i) {
        SW_EACH(j, N) d[i * N + j] = widened(load<kLanes<std::int16_t>>(cells[i * N + j] + c) ^ centre);
        Transform::input(d + i * N, 1);
      }
      for (int j = 0; j < N; ++j) {
        Shorts line[N];
        SW_EACH(i, N) line[i] = d[i * N + j];
        Transform::input(line, 1);
        SW_EACH(i, N) store(target + (i * N + j) * channels + c, line[i]);
      }
    });
  }

  static SW_INLINE Shorts widened(Vec<Byte, kLanes<std::int16_t>> bytes) {
#if defined(__AVX512F__)
    return Shorts(_mm512_cvtepi8_epi16(__m256i(bytes)));
#elif defined(__AVX2__)
    return Shorts(_mm256_cvtepi8_epi16(__m128i(bytes)));
#else
    return __builtin_convertvector(Vec<std::int8_t, kLanes<std::int16_t>>(bytes), Shorts);
#endif
  }

  void finish(const IntegerCall& call, const IntegerCall::Channels& channels, const Tile& tile,
              const std::int32_t* weights, const std::int32_t* products) const {
    const Layout& target = job_.target;
    const Index height = std::min<Index>(M, target.size[0] - tile.y),
                width = std::min<Index>(M, target.size[1] - tile.x);
    alignas(64) std::int32_t sums[M * M * kWidth];
    for (Index c = 0; c < channels.count; c += V, weights += column_size_) {
      const Ints start = load(weights + column_size_ - V) * (128 - call.x_zero);
      Wrapping m[M * N];
      for (int j = 0; j < N; ++j) {
        Wrapping line[N];
        SW_EACH(i, N) line[i] = Wrapping(load(products + (i * N + j) * kWidth + c));
        Transform::output(line, 1);
        SW_EACH(i, M) m[i * N + j] = line[i];
      }
      for (Index i = 0; i < height; ++i) {
        Wrapping line[N];
        SW_EACH(j, N) line[j] = m[i * N + j];
        Transform::output(line, 1);
        // In a narrow tile, the next row overwrites the cells past the edge.
        SW_EACH(j, M)
          store(sums + (i * width + j) * kWidth + c,
                (Ints(line[j] * Transform::kOddInverse) >> Transform::kShift) + start);
      }
    }
    Index targets[M * M], rows = 0;
    for (Index y = tile.y; y < tile.y + height; ++y)
      for (Index x = tile.x; x < tile.x + width; ++x)
        targets[rows++] = tile.image * target.image_stride + y * target.stride[0] + x * target.stride[1];
    call.finish(channels, sums, kWidth, targets, rows);
  }

  const IntegerJob& job_;
  Index words_, columns_, column_size_, tile_size_, tiles_;
  Index chunks_, pieces_;  // Into which the tiles, and the panels, are cut.
  int threads_;
  std::vector<Index> depth_, input_rows_, product_rows_;
};

}  // namespace

std::unique_ptr<IntegerMethod> plan_winograd_integers(const IntegerJob& job, int threads) {
  const auto is_plain = [](const Axis& axis) { return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1; };
  const bool has_bytes = job.dot == Dot::bytes;
  if ((has_bytes && !kHasFusedPairs) || job.axes.size() != 2 || !std::ranges::all_of(job.axes, is_plain) ||
      job.groups > 1 || job.form.transposed || job.form.has_w_zero || job.source.channel_stride != 1 ||
      job.inputs % 2 || job.inputs < kLanes<std::int16_t> || !sums_fit<2>(job.inputs))
    return nullptr;
  // In dot products for one word and column. Fetching the weights costs as much as a few tiles.
  const auto cost = [&](Index m) { return (count_tiles(job, m) + tuning::integers::kFetchTiles) * (m + 2) * (m + 2); };
  // A direct product of bytes is twice as fast for each term, and transforms nothing.
  const Index direct = has_bytes ? cost(1) * 2 / 5 : cost(1);
  if (sums_fit<4>(job.inputs) && cost(4) < std::min(cost(2), direct))
    return std::make_unique<WinogradIntegers<4>>(job, threads);
  return cost(2) < direct ? std::make_unique<WinogradIntegers<2>>(job, threads) : nullptr;
}

}  // namespace stridewise
