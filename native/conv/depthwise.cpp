// Depthwise convolution of channels-last arrays. It does so little arithmetic that staging would double its time.
#include "conv/row_walk.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

template <class T>
class Depthwise final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  Depthwise(const ConvJob& job, int threads)
      : walk_(job, false),
        channels_(job.groups),
        taps_(job.taps),
        threads_(threads_for(direct_cycles(job, Lanes::groups, V), threads)) {
    for (Index row = 0; row < taps_; row += walk_.row_taps()) {
      for (const Index tap : walk_.row_order) order_.push_back(row + tap);
      order_.resize(row + walk_.row_taps());  // An adjoint that is shorter than its stride leaves some taps unused.
    }
    this->name = "depthwise";
    this->packing = this->name + describe_order(order_);
    this->packed_size = round_up(channels_, V) * taps_;
  }

  void pack(const T* w, T* packed) const override { pack_depthwise(w, channels_, order_, packed); }

  void run(const ConvBuffers<T>& buffers) const override {
    const Index shares = std::min<Index>(walk_.lines, threads_ > 1 ? tuning::threads::kSomeTasks * threads_ : 1);
    const PostOps& post_ops = buffers.post_ops;
    const bool activates = post_ops.activation && !post_ops.activation->residual;
    const ActivationVectors<T> activation(post_ops.activation.value_or(Activation{}));
    parallel_for(shares * walk_.blocks, threads_, [&](Index task) {
      const Index share = task / walk_.blocks;
      const Span channels = walk_.channels(task % walk_.blocks);
      Scratch scratch;
      walk_.run({buffers.source, buffers.target, const_cast<T*>(buffers.packed) + channels.begin * taps_, buffers.bias,
                 activates ? &activation : nullptr},
                {walk_.lines * share / shares, walk_.lines * (share + 1) / shares}, channels, scratch,
                [&](Index first, Index cells) {
                  if (!post_ops || activates) return;
                  if (walk_.blocks == 1) return post_ops(first * channels_, cells * channels_);
                  post_ops(first * channels_ + channels.begin, channels.size(), cells, channels_);
                });
    });
  }

 private:
  RowWalk<T> walk_;
  Index channels_, taps_;
  int threads_;
  std::vector<Index> order_;
};

template <class T>
class DepthwiseWeightGrad final : public WeightGradMethod<T> {
  static constexpr Index V = kLanes<T>;

  // Sums move on to the totals after about this many outputs, so that they do not drift.
  // A short line counts for more, since it adds to them as often as a block of outputs does.
  static constexpr Index kShortSum = 1024;

 public:
  DepthwiseWeightGrad(const ConvJob& job, int threads)
      : walk_(job, true),
        channels_(job.groups),
        taps_(job.taps),
        threads_(threads_for(direct_cycles(job, Lanes::groups, V), threads)) {
    this->name = "depthwise";
    this->chunks = std::min(walk_.lines, count_chunks(double(job.target.elements / channels_),
                                                      tuning::weight_grad::kDepthwiseSteps, walk_.blocks));
    this->may_spread_nan = true;  // The outputs past a row's end multiply x by zero.
  }

  void run(const T* x, const T* dy, T* partials) const override {
    const Index chunks = this->chunks;
    parallel_for(chunks * walk_.blocks, threads_, [&](Index task) {
      const Index chunk = task / walk_.blocks;
      const Span channels = walk_.channels(task % walk_.blocks);
      const Index size = round_up(channels.size(), V) * taps_;
      Scratch scratch;
      T* const sums = scratch.take<T>(size);
      double* const totals = scratch.take<double>(size);
      std::fill_n(sums, size, T(0)), std::fill_n(totals, size, 0.0);
      Index pending = 0;
      const auto flush = [&] {
        for (Index i = 0; i < size; i += V) add_to_totals(totals + i, sums + i), store(sums + i, Vec<T>{});
        pending = 0;
      };
      walk_.run({x, const_cast<T*>(dy), sums, nullptr, nullptr},
                {walk_.lines * chunk / chunks, walk_.lines * (chunk + 1) / chunks}, channels, scratch,
                [&](Index, Index cells) {
                  if ((pending += std::max<Index>(cells, 4)) >= kShortSum) flush();
                });
      for (Index i = 0; i < size; i += V) add_to_totals(totals + i, sums + i), take_totals(sums + i, totals + i);
      T* const dw = partials + (chunk * channels_ + channels.begin) * taps_;
      for (Index vector = 0; vector * V < channels.size(); ++vector)
        lanes_to_rows(sums + vector * taps_ * V, V, taps_,
                      EvenRows(dw + first_channel(vector, channels.size(), V) * taps_, taps_, V).rows, V, 0, 1);
    });
  }

 private:
  RowWalk<T> walk_;
  Index channels_, taps_;
  int threads_;
};

}  // namespace

template <class T>
void pack_depthwise(const T* w, Index channels, const std::vector<Index>& order, T* packed) {
  constexpr Index V = kLanes<T>;
  const Index count = std::ssize(order);
  Scratch scratch;
  T* const taps = scratch.take<T>(count * V);
  for (Index vector = 0; vector * V < channels; ++vector, packed += count * V) {
    rows_to_lanes(EvenRows(w + first_channel(vector, channels, V) * count, count, V).rows, 0, 1, count, 0, taps, V);
    for (Index t = 0; t < count; ++t) store(packed + t * V, load(taps + order[t] * V));
  }
}

bool suits_depthwise(const ConvJob& job, Index width) {
  return width == kLanes<float> ? RowWalk<float>::applies(job) : RowWalk<double>::applies(job);
}

bool crowds_cache_sets(const ConvJob& job, Index width) {
  using namespace tuning::depthwise;
  const Index cell_bytes = job.groups * kVectorBytes / width,
              spacing = std::min<Index>(cell_bytes & -cell_bytes, tuning::kPageBytes);
  return job.taps > kCrowdingTaps && 2 * job.taps * spacing > caches().l1 && job.axes.back().stride == 1 &&
         job.axes.back().out > kCrowdingSteps;
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_depthwise(const ConvJob& job, int threads) {
  return std::make_unique<Depthwise<T>>(job, threads);
}

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_depthwise_weight_grad(const ConvJob& job, int threads) {
  return std::make_unique<DepthwiseWeightGrad<T>>(job, threads);
}

template void pack_depthwise(const float*, Index, const std::vector<Index>&, float*);
template void pack_depthwise(const double*, Index, const std::vector<Index>&, double*);
template std::unique_ptr<ConvMethod<float>> plan_depthwise(const ConvJob&, int);
template std::unique_ptr<ConvMethod<double>> plan_depthwise(const ConvJob&, int);
template std::unique_ptr<WeightGradMethod<float>> plan_depthwise_weight_grad(const ConvJob&, int);
template std::unique_ptr<WeightGradMethod<double>> plan_depthwise_weight_grad(const ConvJob&, int);

}  // namespace stridewise
