// Depthwise convolution of channels-last images, down strips of a few channels.
//
// Each row of a strip is copied once into a ring that stays in L1. Read where they lie, the cells under a
// window would come from L2 for each row of taps, and would share a few sets of L1 if the channels are a power of two.
#include "conv/method.h"
#include "runtime/threads.h"
#include "tiles/activation.h"
#include "tiles/slide.h"

namespace stridewise {
namespace {

using tuning::depthwise::kBandRows, tuning::depthwise::kMostRingRows, tuning::depthwise::kStripSteps;

// The vectors of a cell in the ring.
constexpr Index kRingVectors = std::min<Index>(4, tuning::depthwise::kRingCellBytes / kVectorBytes);

// One row of a strip's outputs.
template <class T>
struct RingLine {
  const T* rows[kMostRingRows];  // Those under the window that are not padding.
  Index depth, vectors;
  Index channels[kRingVectors];  // The first of each vector.
  const T *weights, *bias;       // The weights start at the first of `rows`.
  Index weight_stride, cell;
  T* target;
  const T* residual;
  const ActivationVectors<T>* activation;
};

template <class T, int Taps, int Stride, int Width>
void ring_blocks(const RingLine<T>& line, Index first, Index blocks) {
  constexpr Index V = kLanes<T>, kCell = kRingVectors * V;
  const Index depth = line.depth, cell = line.cell;
  for (const Index past = first + blocks * Width; first < past; first += Width)
    for (Index j = 0; j < line.vectors; ++j) {
      const T* weights = line.weights + j * line.weight_stride;
      const Vec<T> bias = line.bias ? load(line.bias + line.channels[j]) : Vec<T>{};
      Vec<T> out[Width];
      SW_EACH(i, Width) out[i] = bias;
      for (Index k = 0; k < depth; ++k, weights += Taps * V) {
        const T* const cells = opaque(line.rows[k] + first * Stride * kCell + j * V);
        Vec<T> taps[Taps];
        SW_EACH(t, Taps) taps[t] = in_register(load(weights + t * V));
        slide_taps<Taps, Stride, Width>([&](int c) SW_LAMBDA { return load(cells + c * kCell); },
                                        [&](Vec<T> input, int i, int t) SW_LAMBDA { out[i] += input * taps[t]; });
      }
      const Index at = first * cell + line.channels[j];
      Vec<T> sums[Width];  // As in `run_blocks`.
      SW_EACH(i, Width) sums[i] = out[i];
      if (line.residual) {
        SW_EACH(i, Width) sums[i] += load(line.residual + at + i * cell);
      }
      if (line.activation)
        line.activation->apply([&](auto&& change) SW_LAMBDA {
          SW_EACH(i, Width) change(sums[i]);
        });
      T* const target = opaque(line.target + at);
      SW_EACH(i, Width) store(target + i * cell, sums[i]);
    }
}

template <class T>
class DepthwiseRing final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>, kCell = kRingVectors * V;

 public:
  DepthwiseRing(const ConvJob& job, int threads)
      : job_(job),
        sweep_(job.sweep()),
        down_(sweep_.axes[0]),
        along_(sweep_.axes[1]),
        threads_(threads_for(direct_cycles(job, Lanes::groups, V), threads)),
        vectors_(ceil_div(job.groups, V)),
        blocks_(ceil_div(vectors_, kRingVectors)),
        strips_(ceil_div(along_.steps, kStripSteps / along_.stride)),
        bands_(ceil_div(down_.steps, kBandRows)) {
    // Threads take whole rows where they can, as they do in the layers before and after.
    if (!balanced(job.batch * bands_, threads_) && down_.steps >= tuning::depthwise::kLeastBandRows * threads_)
      bands_ = round_up(bands_, threads_);
    for (const Tap& row : down_.phases[0])
      for (const Tap& tap : along_.phases[0]) order_.push_back(row.index * along_.kernel + tap.index);
    with_constant<2>(along_.kernel / 2 - 1, [&](auto n) {
      with_constant<2>(along_.stride, [&](auto stride) {
        constexpr int taps = 2 * n + 3;
        functions_ = {ring_blocks<T, taps, stride, 8>, ring_blocks<T, taps, stride, 7>,
                      ring_blocks<T, taps, stride, 4>};
      });
    });
    this->name = "depthwise-ring";
    this->packing = "depthwise" + describe_order(order_);
    this->packed_size = vectors_ * V * job.taps;
  }

  void pack(const T* w, T* packed) const override { pack_depthwise(w, job_.groups, order_, packed); }

  void run(const ConvBuffers<T>& buffers) const override {
    const Index strips = job_.batch * bands_ * strips_ * blocks_,
                tasks = std::min<Index>(strips, tuning::threads::kManyTasks * threads_);
    const ActivationVectors<T> activation(buffers.post_ops.activation.value_or(Activation{}));
    parallel_for(tasks, threads_, [&](Index task) {
      Scratch scratch;
      T* const ring = scratch.take<T>(down_.kernel * row_size());
      for (Index strip = strips * task / tasks; strip < strips * (task + 1) / tasks; ++strip)
        run_strip(buffers, buffers.post_ops.activation ? &activation : nullptr, strip, ring);
    });
  }

 private:
  Index row_size() const { return odd_lines<T>((kStripSteps + along_.kernel) * kCell); }

  // A last vector that overlaps the one before it shares that one's block.
  Index first_vector(Index block) const {
    const Index first = std::min(block * kRingVectors, vectors_);
    return first - (first == vectors_ - 1 && job_.groups % V);
  }

  // Strips are cut at multiples of 8 outputs, or of 7 where that leaves nothing over.
  Index first_column(Index strip) const {
    const Index unit = along_.steps % 7 == 0 && along_.steps / 7 <= strips_ * (4 / along_.stride) ? 7 : 8;
    return std::min(ceil_div(along_.steps, unit) * strip / strips_ * unit, along_.steps);
  }

  void run_strip(const ConvBuffers<T>& buffers, const ActivationVectors<T>* activation, Index strip, T* ring) const {
    const auto next = [&](Index count) { return std::exchange(strip, strip / count) % count; };
    const Index block = next(blocks_), across = next(strips_), band = next(bands_), image = strip;
    const Span vectors{first_vector(block), first_vector(block + 1)};
    const Span columns{first_column(across), first_column(across + 1)};
    const Index cell = job_.groups, origin = columns.begin * along_.stride + along_.low;
    const Index cells = (columns.size() - 1) * along_.stride + along_.kernel, size = row_size();
    const Span inside = Span::inside(origin, 1, cells, along_.source);
    RingLine<T> line;
    line.vectors = vectors.size(), line.bias = buffers.bias, line.activation = activation;
    line.weight_stride = job_.taps * V, line.cell = cell;
    for (Index j = 0; j < kRingVectors; ++j)
      line.channels[j] = first_channel(std::min(vectors.begin + j, vectors.end - 1), cell, V);
    for (T* row = ring; row < ring + down_.kernel * size; row += size)
      for (const Span padding : {Span{0, inside.begin}, Span{inside.end, cells}})
        for (Index i = padding.begin * kCell; i < padding.end * kCell; i += V) store(row + i, Vec<T>{});

    T* held[kMostRingRows];  // The latest rows that were copied, the newest last.
    for (Index k = 0; k < down_.kernel; ++k) held[k] = ring + k * size;
    const bool is_far = job_.source.elements * Index(sizeof(T)) > tuning::depthwise::far_bytes();
    const Index ahead = is_far ? down_.stride * job_.source.stride[0] : 0;
    Index copied = 0;
    for (Index y = down_.steps * band / bands_, end = down_.steps * (band + 1) / bands_; y < end; ++y) {
      const Index top = y * down_.stride + down_.low;
      const Span taps = Span::inside(top, 1, down_.kernel, down_.source);
      for (copied = std::max(copied, top + taps.begin); taps.size() && copied < top + taps.end; ++copied) {
        T* const row = held[0];
        for (Index k = 1; k < down_.kernel; ++k) held[k - 1] = opaque(held[k]);
        held[down_.kernel - 1] = row;
        copy_cells(buffers.source + job_.source.offset(image, {copied, origin + inside.begin}), inside.size(), line,
                   ahead, row + inside.begin * kCell);
      }
      line.depth = taps.size();
      for (Index k = 0; k < line.depth; ++k) line.rows[k] = opaque(held[down_.kernel - line.depth + k]);
      line.weights = buffers.packed + (vectors.begin * job_.taps + taps.begin * along_.kernel) * V;
      const Index start = ((image * down_.steps + y) * along_.steps + columns.begin) * cell;
      const void* const residual = activation ? buffers.post_ops.activation->residual : nullptr;
      line.target = buffers.target + start,
      line.residual = residual ? static_cast<const T*>(residual) + start : nullptr;
      run_line(line, columns.size());
      if (buffers.post_ops && !activation)
        buffers.post_ops(start + vectors.begin * V, std::min(vectors.end * V, cell) - vectors.begin * V, columns.size(),
                         cell);
    }
  }

  // Meanwhile it fetches the cells that lie `ahead`, since the processor cannot guess the next row.
  static void copy_cells(const T* source, Index count, const RingLine<T>& line, Index ahead, T* row) {
    Index channels[kRingVectors];
    SW_EACH(j, kRingVectors) channels[j] = line.channels[j];
    const Index cell = line.cell;
    for (T* const end = row + count * kCell; row < end; row += kCell, source += cell) {
      SW_EACH(j, kRingVectors) store(row + j * V, load(source + channels[j]));
      if (!ahead) continue;
      SW_EACH(i, kRingVectors * kVectorBytes / 64) prefetch(source + channels[0], ahead * Index(sizeof(T)) + 64 * i);
    }
  }

  // Where whole blocks leave something over, the last overlaps the one before it.
  void run_line(const RingLine<T>& line, Index width) const {
    const auto [eight, seven, four] = functions_;
    const Index sevens = blocks_of_seven(width), eights = (width - 7 * sevens) / 8;
    if (sevens) seven(line, 0, sevens);
    if (eights) eight(line, 7 * sevens, eights);
    const Index rest = width - 7 * sevens - 8 * eights;
    if (rest > 4) width >= 7 ? seven(line, width - 7, 1) : four(line, 0, 1);
    if (rest && (rest <= 4 || width < 7)) four(line, width - 4, 1);
  }

  ConvJob job_;
  Sweep sweep_;
  const SweepAxis &down_, &along_;
  int threads_;
  Index vectors_, blocks_, strips_, bands_;
  std::vector<Index> order_;  // The taps, as a window meets them.
  std::array<void (*)(const RingLine<T>&, Index, Index), 3> functions_;
};

}  // namespace

bool suits_depthwise_ring(const ConvJob& job, Index width) {
  if (!job.is_depthwise_in_vectors(width)) return false;
  const auto is_plain = [&](const Axis& axis) { return axis.dilation == 1 && axis.stride <= (job.transposed ? 1 : 2); };
  if (job.axes.size() != 2 || !is_plain(job.axes[0]) || !is_plain(job.axes[1])) return false;
  const Index taps = job.axes[1].kernel;
  return job.axes[0].kernel <= kMostRingRows && (taps == 5 || taps == 7) && job.target.size[1] >= 4;
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_depthwise_ring(const ConvJob& job, int threads) {
  return std::make_unique<DepthwiseRing<T>>(job, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_depthwise_ring(const ConvJob&, int);
template std::unique_ptr<ConvMethod<double>> plan_depthwise_ring(const ConvJob&, int);

}  // namespace stridewise
