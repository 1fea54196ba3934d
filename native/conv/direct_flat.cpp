// Direct summation over flat tiles, for channels-first arrays with short rows and few weights in a group.
//
// The taps of one column of the kernel share a mask, so they are summed first and masked once.
#include "conv/method.h"
#include "tiles/flat.h"

namespace stridewise {
namespace {

// The outputs that share each load, and then the vectors of each in a register tile. Every sum takes two registers.
constexpr int kFlatOutputs = kRegisters >= 32 ? 4 : 2;
constexpr int flat_vectors(int outputs) { return std::min(7, (kRegisters - 3) / 2 / outputs); }

// Where a term lies in the tiles of a group, and in the weights of one output.
struct Term {
  Index cell, weight;
};

struct FlatColumn : Term {
  Index shift;
};

// Every input at every tap, as columns times rows. Each has a list for each of its phases.
struct FlatTerms {
  FlatTerms(const ConvJob& job, const FlatSweep& flat) {
    for (const auto& taps : flat.column.phases) {
      auto& list = columns.emplace_back();
      for (const Tap& tap : taps) list.push_back({{flat.column_offset(tap), tap.index}, flat.shift(tap)});
    }
    for (const auto& slice_taps : flat.slice.phases)
      for (const auto& row_taps : flat.row.phases) {
        auto& list = rows.emplace_back();
        for (Index i = 0; i < job.inputs; ++i)
          for (const Tap& z : slice_taps)
            for (const Tap& y : row_taps)
              list.push_back({i * flat.size + flat.slice_offset(0, z) + flat.row_offset(y),
                              i * job.w_input + (z.index * flat.row.kernel + y.index) * flat.column.kernel});
      }
    slice_step = flat.slice_offset(1, {}) - flat.slice_offset(0, {});
  }

  std::vector<std::vector<FlatColumn>> columns;
  std::vector<std::vector<Term>> rows;
  Index slice_step;
};

template <class T>
struct FlatSum {
  std::span<const FlatColumn> columns;
  std::span<const Term> rows;
  const T *tile, *w, *bias;
  Index w_output, count;
  T* target;
  Index target_pitch;
  bool in_place;
};

template <class T, int Outputs>
void sum_flat(const FlatTile<T>& flat, const FlatSum<T>& given) {
  constexpr Index V = kLanes<T>;
  const FlatSum<T> s = given;
  for_each_block<T, flat_vectors(Outputs)>(s.count, [&]<int N>(std::integral_constant<int, N>, Index i) SW_LAMBDA {
    Vec<T> total[Outputs][N];
    SW_EACH(o, Outputs) {
      SW_EACH(n, N) total[o][n] = splat(s.bias ? s.bias[o] : T(0));
      if (s.in_place) prefetch_vectors<N>(s.target + o * s.target_pitch + i, flat.target_lead);
    }
    for (const FlatColumn& column : s.columns) {
      const T *const cells = opaque(s.tile + column.cell + i), *const w = opaque(s.w + column.weight);
      Vec<T> part[Outputs][N];
      SW_EACH(o, Outputs)
        SW_EACH(n, N) part[o][n] = total[o][n];
      for (const Term& row : s.rows) {
        const T* const from = opaque(cells + row.cell);
        Vec<T> weights[Outputs];
        SW_EACH(o, Outputs) weights[o] = splat(w[row.weight + o * s.w_output]);
        SW_EACH(n, N) {
          const Vec<T> input = Outputs > 1 ? in_register(load(from + n * V)) : load(from + n * V);
          SW_EACH(o, Outputs) part[o][n] += input * weights[o];
        }
      }
      SW_EACH(n, N)
        SW_EACH(o, Outputs) total[o][n] = flat.masked(flat.columns(i + n * V), column.shift, part[o][n], total[o][n]);
    }
    SW_EACH(o, Outputs)
      SW_EACH(n, N) store(s.target + o * s.target_pitch + i + n * V, total[o][n]);
  });
}

template <class T>
class DirectFlat final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  DirectFlat(const ConvJob& job, int threads)
      : job_(job),
        flat_(job.sweep(), job.inputs, job.outputs),
        terms_(job, flat_),
        threads_(threads_for(direct_flat_cycles(job, V), threads)) {
    this->name = this->packing = "direct-flat";
    this->packs_on_the_fly = true;
  }

  void pack(const T*, T*) const override {}  // Each weight is read where it lies, for all lanes.

  void run(const ConvBuffers<T>& buffers) const override {
    const Index boxes = job_.batch * job_.groups * flat_.boxes;
    const Index tasks = std::min<Index>(boxes, threads_ > 1 ? tuning::threads::kFewTasks * threads_ : 1);
    parallel_for(tasks, threads_, [&](Index task) {
      Scratch scratch;
      T* const tiles = flat_.allocate(job_.inputs * flat_.size, scratch);
      T* const results = flat_.allocate(kFlatOutputs * result_size(), scratch);
      for (Index i = boxes * task / tasks; i < boxes * (task + 1) / tasks; ++i)
        run_box(buffers, i / flat_.boxes, flat_.box(i % flat_.boxes), tiles, results);
    });
  }

 private:
  Index result_size() const { return flat_.row.pitch * flat_.column.pitch * flat_.plane; }

  // `unit` counts the groups of all images.
  void run_box(const ConvBuffers<T>& buffers, Index unit, const FlatBox& box, T* tiles, T* results) const {
    const Index group = unit % job_.groups, width = flat_.column.target;
    const Index x_channel = flat_.source_channel(), y_channel = flat_.target_channel();
    const T* const source = buffers.source + unit * job_.inputs * x_channel;
    for (Index i = 0; i < job_.inputs; ++i) {
      Ahead ahead = flat_.next_source(source + i * x_channel, box, flat_.reads());
      flat_.read(source + i * x_channel, buffers.source + job_.source.elements, box, 0, tiles + i * flat_.size, ahead);
    }
    const Span rows = flat_.target_rows(box);
    const Index count = box.rows.size() * flat_.pitch;
    const bool in_place = flat_.is_like_target() && count >= V;
    flat_.for_each_slice(box, [&](Index step, Index slice_phase, Index z) {
      for (Index first = 0, outputs; first < job_.outputs; first += outputs) {
        outputs = even_piece(job_.outputs - first, kFlatOutputs);
        const Index at = (unit * job_.outputs + first) * y_channel + (z * flat_.row.target + rows.begin) * width;
        for (Index p = 0; p < flat_.row.pitch; ++p)
          for (Index q = 0; q < flat_.column.pitch; ++q) {
            const FlatSum<T> sum{
                .columns = terms_.columns[q],
                .rows = terms_.rows[slice_phase * flat_.row.pitch + p],
                .tile = tiles + step * terms_.slice_step,
                .w = buffers.w + group * job_.inputs * job_.outputs * job_.taps + first * job_.w_output,
                .bias = buffers.bias ? buffers.bias + group * job_.outputs + first : nullptr,
                .w_output = job_.w_output,
                .count = std::max(count, V),
                .target = in_place ? buffers.target + at : results + (p * flat_.column.pitch + q) * flat_.plane,
                .target_pitch = in_place ? y_channel : result_size(),
                .in_place = in_place};
            with_constant<kFlatOutputs>(outputs, [&](auto n) SW_LAMBDA { sum_flat<T, n>(flat_, sum); });
          }
        for (Index o = 0; !in_place && o < outputs; ++o)
          flat_.write(results + o * result_size(), rows.size(), buffers.target + at + o * y_channel);
        if (buffers.post_ops) buffers.post_ops(at, rows.size() * width, outputs, y_channel);
      }
    });
  }

  ConvJob job_;
  FlatTile<T> flat_;
  FlatTerms terms_;
  int threads_;
};

}  // namespace

bool suits_direct_flat(const ConvJob& job) {
  return job.source.planar && job.target.planar && job.inputs * job.taps <= tuning::flat::kMostTerms &&
         job.inputs * job.outputs * job.taps <= tuning::flat::kMostWeights && FlatSweep::applies(job.sweep());
}

double direct_flat_cycles(const ConvJob& job, Index width) {
  using namespace tuning::flat;
  const FlatSweep flat(job.sweep(), job.inputs, kVectorBytes / width);
  const double passes = ceil_div(job.outputs, kFlatOutputs);
  const double term = std::max(kLoadCycles * passes, job.outputs / tuning::kMultiplyAddsPerCycle / kEfficiency) *
                      (job.inputs * flat.size * kVectorBytes / width > 2 * caches().l1 ? kOutsideL1Factor : 1);
  const double columns = flat.column.kernel * flat.row.pitch * flat.slice.pitch;
  const double each = job.inputs * job.taps * term + columns * job.outputs * kMaskCycles;
  const double planes = double(flat.slice.target * flat.bands) * flat.row.pitch * flat.column.pitch;
  const double image = flat.plane_vectors(width) * each + job.inputs * flat.reading_cycles(width) +
                       job.outputs * flat.writing_cycles(width) + planes * passes * kPlaneCycles;
  return double(job.groups * job.batch) * image * (kRegisters >= 32 ? 1 : kFewRegistersFactor);
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_direct_flat(const ConvJob& job, int threads) {
  return std::make_unique<DirectFlat<T>>(job, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_direct_flat(const ConvJob&, int);
template std::unique_ptr<ConvMethod<double>> plan_direct_flat(const ConvJob&, int);

}  // namespace stridewise
