// What the convolution algorithms have in common.
#pragma once

#include <atomic>
#include <bit>

#include "runtime/threads.h"
#include "tiles/block_product.h"
#include "tiles/long_sum.h"
#include "tiles/stage.h"
#include "tiles/transpose.h"

namespace stridewise {

// A convolution in the direction in which it is run, from `inputs` to `outputs` channels in each group.
struct ConvJob {
  ConvJob(const ConvProblem&, bool transposed, const Options&);

  std::vector<Axis> axes;
  bool transposed;
  Index batch, groups, inputs, outputs, taps;
  Index w_input, w_output;  // Strides in the weights; that of a tap is 1.
  Layout source, target;
  Blocks blocks;

  Index windows() const {
    const Layout& y = transposed ? source : target;
    return y.elements / y.channels;
  }

  Sweep sweep(bool aligned = false) const { return transposed ? Sweep::adjoint(axes, aligned) : Sweep::forward(axes); }
  Sweep plain_sweep(Lanes lanes, Index width) const {
    return sweep().without_wide_dilation(widest_row_reach(lanes, width));
  }

  // Without its dilation the row of a plane is gathered a cell at a time, so any halo that fits the cache costs less.
  Index widest_row_reach(Lanes lanes, Index width) const {
    const Index fitting = tuning::staging::halo_bytes() / kVectorBytes / source_slots(lanes, width).per_unit();
    return std::max(tuning::staging::kWidestRowReach, source.planar && lanes != Lanes::boxes ? fitting : 0);
  }

  // Whether each channel has a filter of its own, and both arrays hold a vector or more of them side by side.
  bool is_depthwise_in_vectors(Index width) const {
    return inputs == 1 && outputs == 1 && groups >= width && !source.planar && !target.planar;
  }

  Index weights() const { return groups * inputs * outputs * taps; }
  Slots source_slots(Lanes lanes, Index width) const { return {lanes, width, groups, inputs}; }
  Slots target_slots(Lanes lanes, Index width) const { return {lanes, width, groups, outputs}; }

  // A channels-last task takes enough units to cover a few cache lines of each cell.
  Index units_per_task(Lanes lanes, Index width) const {
    const Index bytes = std::min(inputs, outputs) * kVectorBytes / (lanes == Lanes::groups ? 1 : width);
    return source.planar && target.planar
               ? 1
               : even_piece(source_slots(lanes, width).units(), ceil_div(tuning::staging::kCellBytes, bytes));
  }

  // For each lane of a slot of the target, where its weights start.
  template <class T>
  EvenRows<T> weight_rows(T* w, const Slots& slots, Index slot) const {
    const auto [channel, lanes] = slots.at(slot);
    const Index group = inputs * outputs * taps;
    const Index distance = slots.lanes == Lanes::channels ? w_output : slots.lanes == Lanes::groups ? group : 0;
    return {w + channel / outputs * group + channel % outputs * w_output, distance, lanes};
  }

  // The weights from some inputs to a slot of the target, as vectors [input][tap].
  template <class T>
  void gather_weights(const T* w, const Slots& slots, Index slot, Span from, T* vectors) const {
    constexpr Index V = kLanes<T>;
    const EvenRows lanes = weight_rows(w, slots, slot);
    const Index room = w + weights() - lanes.last();
    if (taps == 1 && lanes.last() == lanes.rows[0] + V - 1 && lanes.rows[1] == lanes.rows[0] + 1) {
      for (Index i = from.begin; i < from.end; ++i)
        store(vectors + (i - from.begin) * V, load(lanes.rows[0] + i * w_input));
      return;
    }
    const Index run = w_input == taps ? from.size() : 1;
    for (Index i = from.begin; i < from.end; i += run)
      rows_to_lanes(lanes.rows, i * w_input, 1, run * taps, room - i * w_input - run * taps,
                    vectors + (i - from.begin) * taps * V, V);
  }

  // The inverse, for a forward job.
  template <class T>
  void scatter_weights(const T* vectors, const Slots& slots, Index slot, Span from, T* w) const {
    lanes_to_rows(vectors, kLanes<T>, from.size() * taps, weight_rows(w, slots, slot).rows, slots.at(slot).lanes,
                  from.begin * taps, 1);
  }
};

// The groups of each image in which an inf or a NaN may have spread beyond its windows.
// They are computed again directly, and the others keep their bits.
class NonFiniteGroups {
 public:
  NonFiniteGroups(Index batch, Index groups) : groups_(groups), flags_(batch * groups) {}

  void mark(Index image, Index group) { flags_[image * groups_ + group].store(true, std::memory_order_relaxed); }
  bool has(Index image, Index group) const { return flags_[image * groups_ + group].load(std::memory_order_relaxed); }
  Index count() const { return std::count(flags_.begin(), flags_.end(), true); }

  // Whether a task on these boxes would be wasted.
  bool has_all(const Stack& stack, Index group) const {
    return std::ranges::all_of(stack.target_places(), [&](const Place& place) { return has(place.image, group); });
  }

 private:
  Index groups_;
  std::vector<std::atomic<bool>> flags_;
};

template <class T>
struct ConvBuffers {
  const T *source, *w;
  const T* packed;  // May be null if the method `packs_on_the_fly`.
  const T* bias;    // One value for each channel, or null.
  T* target;
  PostOps post_ops;
  NonFiniteGroups& non_finite;  // Only for a method that `may_spread_nan`.
};

template <class T>
class ConvMethod {
 public:
  virtual ~ConvMethod() = default;
  virtual void pack(const T* w, T* packed) const = 0;
  virtual void run(const ConvBuffers<T>&) const = 0;

  std::string name;
  std::string packing;  // Equal for equal packed layouts of the same weights.
  Index packed_size = 0;
  bool packs_on_the_fly = false;  // Weights that only one task reads are best packed by it, into its cache.
  bool may_spread_nan = false;
};

template <class T>
class WeightGradMethod {
 public:
  virtual ~WeightGradMethod() = default;

  // Fills one gradient for each chunk of the images. The chunks depend on the shapes alone.
  virtual void run(const T* x, const T* dy, T* partials) const = 0;

  std::string name;
  Index chunks = 1;
  bool may_spread_nan = false;
};

// One vector of biases for each of a range of slots.
template <class T>
void gather_bias(const T* bias, const Slots& slots, Span range, T* vectors) {
  for (Index slot = range.begin; slot < range.end; ++slot, vectors += kLanes<T>) {
    const auto [channel, lanes] = slots.at(slot);
    for (Index l = 0; l < kLanes<T>; ++l) vectors[l] = l < lanes ? bias[channel + l * slots.lane_step()] : 0;
  }
}

// Part of a method's `packing`: the order in which it keeps the taps.
inline std::string describe_order(const std::vector<Index>& taps) {
  std::string text;
  for (const Index tap : taps) text.append(" ").append(std::to_string(tap));
  return text;
}

// A weight gradient cannot ask how many threads there are, since its chunks decide the order of
// summation. Where chunks of `least` make enough tasks for a large machine, it takes those; otherwise
// longer ones, which cost less. Their number is a power of two, which common thread counts divide.
inline Index count_chunks(double total, double least, Index blocks) {
  using namespace tuning::weight_grad;
  const Index enough = Index(std::bit_ceil(std::uint64_t(ceil_div(kManyTasks, blocks))));
  if (total >= least * double(enough)) return enough;
  const double wanted = std::max(total / least / kLongChunkFactor, std::min(total / least, kFewTasks / double(blocks)));
  return Index(std::bit_floor(std::uint64_t(std::max(wanted, 1.0))));
}

// How a weight gradient is cut: into blocks of units, input slots and output slots, for each chunk of the stacks.
struct GradientBlocks {
  struct Cut {
    Index total, size;
    Index count() const { return ceil_div(total, size); }
  };
  Cut units, inputs, columns;

  Index count() const { return units.count() * inputs.count() * columns.count(); }

  // Calls `task(chunk, stacks, units, inputs, columns)` on the threads.
  template <class Task>
  void run(Index stacks, Index chunks, int threads, Task&& task) const {
    parallel_for(chunks * count(), threads, [&](Index i) {
      const auto next = [&](const Cut& cut) {
        return piece(std::exchange(i, i / cut.count()) % cut.count(), cut.size, cut.total);
      };
      const Span some_columns = next(columns), some_inputs = next(inputs), some_units = next(units);
      task(i, Span{stacks * i / chunks, stacks * (i + 1) / chunks}, some_units, some_inputs, some_columns);
    });
  }
};

// The share by which weights that are whole vectors slow a product down.
inline double crowding(Index channels, double weight_bytes) {
  return std::min(1.0, channels / tuning::direct::kCrowdingChannels + weight_bytes / tuning::direct::crowding_bytes());
}

// The estimates are in cycles of one core, and never depend on the number of threads.
double direct_cycles(const ConvJob&, Lanes, Index width, bool weight_grad = false);

// The `blocks_factor` of its products.
double direct_blocks_factor(const ConvJob&, Lanes, Index width, bool weight_grad);

template <class T>
std::unique_ptr<ConvMethod<T>> plan_direct(const ConvJob&, Lanes, int threads);

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_direct_weight_grad(const ConvJob&, Lanes, int threads);

bool suits_direct_clipped(const ConvJob&);
double direct_clipped_cycles(const ConvJob&, Index width);

template <class T>
std::unique_ptr<ConvMethod<T>> plan_direct_clipped(const ConvJob&, int threads);

bool suits_direct_rows(const ConvJob&);
double direct_rows_cycles(const ConvJob&, Index width);

template <class T>
std::unique_ptr<ConvMethod<T>> plan_direct_rows(const ConvJob&, int threads);

bool suits_direct_flat(const ConvJob&);
double direct_flat_cycles(const ConvJob&, Index width);

template <class T>
std::unique_ptr<ConvMethod<T>> plan_direct_flat(const ConvJob&, int threads);

bool suits_depthwise(const ConvJob&, Index width);

// Whether the cells under a block, read where they lie, fall into too few sets of L1 to stay there.
bool crowds_cache_sets(const ConvJob&, Index width);

template <class T>
std::unique_ptr<ConvMethod<T>> plan_depthwise(const ConvJob&, int threads);

bool suits_depthwise_ring(const ConvJob&, Index width);

template <class T>
std::unique_ptr<ConvMethod<T>> plan_depthwise_ring(const ConvJob&, int threads);

// The channel in the first lane of a depthwise kernel's vector. The last may overlap the one before it.
inline Index first_channel(Index vector, Index channels, Index width) {
  return std::min(vector * width, channels - width);
}

// As [vector of channels][tap], with the taps in `order`.
template <class T>
void pack_depthwise(const T* w, Index channels, const std::vector<Index>& order, T* packed);

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_depthwise_weight_grad(const ConvJob&, int threads);

}  // namespace stridewise
