#include "fourier/butterflies.h"
#include "fourier/non_finite.h"

namespace stridewise {
namespace {

template <class T>
class Fft final : public ConvMethod<T> {
 public:
  Fft(const ConvJob& job, const FftDesign& design, int threads)
      : job_(job), tiles_(job, design), room_(tiles_.fourier.room()), threads_(threads_for(design.cycles, threads)) {
    this->name = "fft";
    this->packing = this->name + describe_order({design.sizes.begin(), design.sizes.begin() + tiles_.rank});
    this->packed_size = job.groups * job.outputs * job.inputs * room_;
    this->may_spread_nan = true;
  }

  // A spectrum for each [group][output][input].
  void pack(const T* w, T* packed) const override {
    const Index filters = this->packed_size / room_, points = tiles_.fourier.points(), apart = tiles_.fourier.apart();
    const FftThreads threads(filters, tiles_.bytes(), threads_);
    parallel_for(filters, threads.across, [&](Index task) {
      T* const tile = packed + task * room_;
      const T* const filter = filters_of(w, task / job_.inputs) + task % job_.inputs * job_.w_input;
      tiles_.stage(filter, tiles_.taps, T(1) / T(points), tile, threads.within);
      tiles_.fourier.forward(tile, threads.within);
      for (T* const part : {tile, tile + apart}) std::fill(part + points, part + apart, T(0));
    });
  }

  void run(const ConvBuffers<T>& buffers) const override {
    // With few boxes, the threads share out a bank's filters, though each must then transform the inputs.
    const Index boxes = tiles_.boxes * job_.groups, wanted = tuning::threads::kFewTasks * threads_;
    const bool shares_outputs = boxes < wanted && job_.outputs >= wanted * job_.inputs;
    const Index together = even_piece(job_.outputs, ceil_div(job_.outputs, shares_outputs ? threads_ : 1));
    const Index parts = ceil_div(job_.outputs, together);
    const FftThreads threads(boxes * parts, tiles_.bytes(), threads_);
    // Planes keep a group's spectra in the cache for all its boxes. Channels that come last share their cache lines.
    const bool by_group = job_.source.planar && job_.target.planar;
    parallel_for(boxes * parts, threads.across, [&](Index task) {
      const Index i = task % boxes, box = by_group ? i % tiles_.boxes : i / job_.groups;
      const Index group = by_group ? i / tiles_.boxes : i % job_.groups;
      run_task(buffers, tiles_.locate(box), group, piece(task / boxes, together, job_.outputs), threads.within);
    });
  }

 private:
  const T* filters_of(const T* w, Index channel) const {
    return w + channel / job_.outputs * job_.inputs * job_.outputs * job_.taps + channel % job_.outputs * job_.w_output;
  }

  void run_task(const ConvBuffers<T>& buffers, const typename FftTiles<T>::Box& box, Index group, Span outputs,
                int threads) const {
    if (buffers.non_finite.has(box.place.image, group)) return;
    Scratch scratch;
    T* const inputs = scratch.take<T>((job_.inputs + (outputs.size() > 1)) * room_);
    NonFiniteCells<T> set_aside(tiles_);
    for (Index i = 0; i < job_.inputs; ++i) {
      const T* const source = buffers.source + (group * job_.inputs + i) * job_.source.channel_stride;
      T* const tile = inputs + i * room_;
      if (!tiles_.stage(source, box.source, 1, tile, threads)) set_aside.take_from(tile, i, scratch);
      tiles_.fourier.forward(tile, threads);
    }
    if (set_aside.is_too_many()) return buffers.non_finite.mark(box.place.image, group);
    set_aside.spread();

    const Span channels{group * job_.outputs + outputs.begin, group * job_.outputs + outputs.end};
    for (Index channel = channels.begin; channel < channels.end; ++channel) {
      T* const tile = channel + 1 == channels.end ? inputs : inputs + job_.inputs * room_;
      const T *const spectra = buffers.packed + channel * job_.inputs * room_, *w = filters_of(buffers.w, channel);
      tiles_.fourier.inverse(tile, threads, [&](Span points) { correlate(inputs, spectra, points, tile); });
      const bool was_finite = set_aside.found() && set_aside.put_back(tile, box.target, w, job_.w_input);
      const bool is_finite =
          tiles_.unstage(tile, box.target, buffers.target + channel * job_.target.channel_stride, threads,
                         [bias = buffers.bias ? buffers.bias[channel] : T(0)](auto value) { return value + bias; });
      // What is left is an overflow or a weight. One that is NaN reaches every result in any case.
      if (!was_finite && !is_finite && !has_nan(w)) return buffers.non_finite.mark(box.place.image, group);
    }
    if (buffers.post_ops) tiles_.target.for_each_run({&box.place, 1}, channels, buffers.post_ops);
  }

  void correlate(const T* inputs, const T* spectra, Span points, T* tile) const {
    const Index apart = tiles_.fourier.apart(), room = room_, end = job_.inputs * room;
    constexpr Index V = kLanes<T>, kWidth = std::min<Index>(V, 4), kRun = tuning::fft::kInputsSummedTogether;
    for (Index i = points.begin; i < points.end; i += kWidth * V) {
      Complex<T> totals[kWidth] = {};
      for (Index first = i; first < end; first += kRun * room) {
        Complex<T> sums[kWidth] = {};
        for (Index at = first; at < std::min(end, first + kRun * room); at += room)
          SW_EACH(v, kWidth) {
            const T *const x = inputs + at + v * V, *const w = spectra + at + v * V;
            sums[v] = sums[v].plus_correlated(Complex<T>::at(x, x + apart), Complex<T>::at(w, w + apart));
          }
        SW_EACH(v, kWidth) totals[v] = totals[v] + sums[v];
      }
      SW_EACH(v, kWidth) totals[v].put(tile + i + v * V, tile + apart + i + v * V);
    }
  }

  bool has_nan(const T* w) const {
    for (Index i = 0; i < job_.inputs; ++i, w += job_.w_input)
      if (std::any_of(w, w + job_.taps, [](T weight) { return std::isnan(weight); })) return true;
    return false;
  }

  ConvJob job_;
  FftTiles<T> tiles_;
  Index room_;
  int threads_;
};

// The spectrum of x times the conjugate of dy's, summed over the boxes and then transformed back once.
template <class T>
class FftWeightGrad final : public WeightGradMethod<T> {
 public:
  FftWeightGrad(const ConvJob& job, const FftDesign& design, int threads)
      : job_(job),
        tiles_(job, design),
        together_(fft_outputs_together(job, tiles_.bytes())),
        parts_(ceil_div(job.outputs, together_)),
        threads_(threads_for(design.cycles, threads)) {
    this->name = "fft";
    this->chunks = std::min(tiles_.boxes,
                            count_chunks(double(tiles_.boxes), tuning::weight_grad::kFftBoxes, job.groups * parts_));
    this->may_spread_nan = true;
  }

  void run(const T* x, const T* dy, T* partials) const override {
    const Index chunks = this->chunks, blocks = job_.groups * parts_;
    const FftThreads threads(chunks * blocks, tiles_.bytes(), threads_);
    parallel_for(chunks * blocks, threads.across, [&](Index task) {
      const Index chunk = task / blocks, group = task % blocks / parts_;
      const Span outputs = piece(task % parts_, together_, job_.outputs);
      const Index first = group * job_.outputs + outputs.begin;
      run_task(x + group * job_.inputs * job_.source.channel_stride, dy + first * job_.target.channel_stride,
               partials + chunk * job_.weights() + first * job_.w_output, outputs.size(),
               {tiles_.boxes * chunk / chunks, tiles_.boxes * (chunk + 1) / chunks}, threads.within);
    });
  }

 private:
  void run_task(const T* x, const T* dy, T* dw, Index outputs, Span boxes, int threads) const {
    const Fourier<T>& fourier = tiles_.fourier;
    const Index room = fourier.room(), filters = outputs * job_.inputs;
    Scratch scratch;
    T *const inputs = scratch.take<T>(job_.inputs * room), *const gradient = scratch.take<T>(room);
    T* const sums = scratch.take<T>(filters * room);
    const auto transform = [&](const T* array, const Clip& clip, T* tile) {
      tiles_.stage(array, clip, 1, tile, threads), fourier.forward(tile, threads);
    };
    LongSum<T> total(boxes.size());
    for (Index b = boxes.begin; b < boxes.end; ++b) {
      const bool adds = total.accumulates(b - boxes.begin, sums, filters * room);
      const auto box = tiles_.locate(b);
      for (Index i = 0; i < job_.inputs; ++i)
        transform(x + i * job_.source.channel_stride, box.source, inputs + i * room);
      for (Index o = 0; o < outputs; ++o) {
        transform(dy + o * job_.target.channel_stride, box.target, gradient);
        for (Index i = 0; i < job_.inputs; ++i)
          correlate(inputs + i * room, gradient, sums + (o * job_.inputs + i) * room, adds, threads);
      }
    }
    for (Index f = 0; f < filters; ++f) {
      fourier.inverse(sums + f * room, threads, [](Span) {});
      tiles_.unstage(sums + f * room, tiles_.taps, dw + f * job_.taps, threads,
                     [points = T(fourier.points())](auto value) { return value / points; });
    }
  }

  void correlate(const T* x, const T* dy, T* sums, bool adds, int threads) const {
    const Index points = tiles_.fourier.points(), apart = tiles_.fourier.apart();
    const Index size = round_up(ceil_div(points, threads), kLanes<T>);
    parallel_for(ceil_div(points, size), threads, [&](Index task) {
      const Span span = piece(task, size, points);
      for (Index i = span.begin; i < span.end; i += kLanes<T>) {
        const Complex<T> sum = adds ? Complex<T>::at(sums + i, sums + apart + i) : Complex<T>{};
        sum.plus_correlated(Complex<T>::at(x + i, x + apart + i), Complex<T>::at(dy + i, dy + apart + i))
            .put(sums + i, sums + apart + i);
      }
    });
  }

  ConvJob job_;
  FftTiles<T> tiles_;
  Index together_, parts_;
  int threads_;
};

}  // namespace

template <class T>
std::unique_ptr<ConvMethod<T>> plan_fft(const ConvJob& job, const FftDesign& design, int threads) {
  return std::make_unique<Fft<T>>(job, design, threads);
}

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_fft_weight_grad(const ConvJob& job, const FftDesign& design, int threads) {
  return std::make_unique<FftWeightGrad<T>>(job, design, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_fft(const ConvJob&, const FftDesign&, int);
template std::unique_ptr<ConvMethod<double>> plan_fft(const ConvJob&, const FftDesign&, int);
template std::unique_ptr<WeightGradMethod<float>> plan_fft_weight_grad(const ConvJob&, const FftDesign&, int);
template std::unique_ptr<WeightGradMethod<double>> plan_fft_weight_grad(const ConvJob&, const FftDesign&, int);

}  // namespace stridewise
