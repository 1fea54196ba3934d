// Pooling over flat tiles: along the rows, and then down them, so that of equal maxima the first wins.
#include <atomic>
#include <limits>

#include "pool/method.h"
#include "runtime/threads.h"
#include "tiles/flat.h"

namespace stridewise {
namespace {

Sweep sweep_of(const PoolJob& job) { return job.backward ? Sweep::adjoint(job.axes) : Sweep::forward(job.axes); }

// The tiles that a task holds, in units of the source's.
constexpr Index kFlatCopies = 2;

struct FlatTap {
  Index offset, shift;  // In the planes that it reads, and along their rows.
  Index cell;           // What it adds to an index.
};

// One plane of results.
template <class T>
struct FlatPass {
  std::span<const FlatTap> taps;
  Index count;
  const T* source;
  T* target;
  const IntLike<T>* source_cells;  // Where in its window each maximum lies, after the first pass.
  IntLike<T>* target_cells;
  Index lead = 0;  // How far ahead the target is fetched.
};

template <class T>
class FlatPool final : public PoolMethod<T> {
  static constexpr Index V = kLanes<T>;
  static constexpr T kLeast = -std::numeric_limits<T>::infinity();
  using Int = IntLike<T>;

 public:
  FlatPool(const PoolJob& job, int threads)
      : job_(job),
        flat_(sweep_of(job), 1, 1, kFlatCopies),
        threads_(threads_for(flat_pool_cycles(job, V), threads)),
        is_max_(job.kind == Pooling::max || job.kind == Pooling::indexed_max) {
    const SweepAxis &slice = flat_.slice, &row = flat_.row, &column = flat_.column;
    for (const auto& taps : column.phases) {
      auto& list = along_.emplace_back();
      for (const Tap& tap : taps) list.push_back({flat_.column_offset(tap), flat_.shift(tap), tap.offset});
    }
    for (const auto& slice_taps : slice.phases)
      for (const auto& row_taps : row.phases) {
        auto& list = down_.emplace_back();
        for (const Tap& z : slice_taps)
          for (const Tap& y : row_taps)
            list.push_back({((z.offset - slice.low) * row.stride + flat_.row_phase(y)) * column.pitch * flat_.plane +
                                flat_.row_shift(y),
                            0, (z.offset * row.source + y.offset) * column.source});
      }
    for (Index i = 0; job.kind == Pooling::indexed_max && i < flat_.plane; ++i)
      row_cells_.push_back(Int(i / flat_.pitch * row.stride * column.source));
    for (Index i = 0; job.kind == Pooling::average && i < flat_.pitch + V; ++i) column_shares_.push_back(share(1, i));
  }

  bool run(const PoolBuffers<T>& buffers) const override {
    const Index boxes = job_.batch * job_.channels * flat_.boxes;
    const Index tasks = std::min<Index>(boxes, threads_ > 1 ? tuning::threads::kFewTasks * threads_ : 1);
    std::atomic<bool> in_range = true;
    parallel_for(tasks, threads_, [&](Index task) {
      const Index between = flat_.size / flat_.column.stride * flat_.column.pitch;
      const Index results = flat_.row.pitch * flat_.column.pitch * flat_.plane;
      const bool indexed = job_.kind == Pooling::indexed_max;
      Scratch scratch;
      Work work{flat_.allocate(flat_.size, scratch),
                flat_.allocate(between, scratch),
                flat_.allocate(results, scratch),
                flat_.allocate(buffers.y                       ? flat_.size
                               : job_.kind == Pooling::average ? flat_.plane
                                                               : 0,
                               scratch),
                reinterpret_cast<Int*>(flat_.allocate(indexed ? between : 0, scratch)),
                reinterpret_cast<Int*>(flat_.allocate(indexed ? results : 0, scratch))};
      for (Index i = boxes * task / tasks; i < boxes * (task + 1) / tasks; ++i)
        if (!run_box(buffers, i / flat_.boxes, flat_.box(i % flat_.boxes), work)) in_range = false;
    });
    return in_range;
  }

 private:
  struct Work {
    T *tile, *between, *results;
    T* factors;  // A tile of norms, or a plane of each window's share in its average.
    Int *between_cells, *result_cells;
    Ahead ahead{};  // Every pass fetches some of the next box, so that the memory never rests.
    Index shared_row = std::numeric_limits<Index>::min();  // The first row of those shares.
  };

  // One over a window's factor of the divisor, on an axis counted from the last.
  T share(int place, Index window) const {
    const int a = job_.rank() - place;
    return a < 0 ? 1 : T(1) / T(job_.counted(a, std::clamp<Index>(window, 0, job_.axes[a].out - 1)));
  }

  void list_shares(Index first_row, Work& work) const {
    if (std::exchange(work.shared_row, first_row) == first_row) return;
    for (Index r = 0; r < flat_.staged_rows; ++r) {
      const T of_row = T(share(2, first_row + r) / job_.divisor.constant);
      for (Index i = 0; i < flat_.pitch; i += V)
        store(work.factors + r * flat_.pitch + i, load(&column_shares_[i]) * of_row);
    }
  }

  // What the source becomes before it is summed. False if a square is too small to be precise.
  bool prepare(const PoolBuffers<T>& buffers, Index channel, const FlatBox& box, Work& work) const {
    T *const tile = work.tile, *const factors = work.factors;
    const Index size = flat_.size, plane = flat_.plane;
    if (job_.kind == Pooling::average) {
      list_shares(box.rows.begin + (job_.backward ? flat_.row.low : 0), work);
      for (Index z = 0; job_.backward && z < flat_.staged_slices; ++z) {
        const T of_slice = share(3, box.slices.begin + flat_.slice.low + z);
        for (Index i = 0; i < plane; i += V)
          store(tile + z * plane + i, load(tile + z * plane + i) * (load(factors + i) * of_slice));
      }
    } else if (job_.kind == Pooling::norm && job_.backward) {
      const T* const norms = buffers.y + channel * flat_.source_channel();
      Ahead ahead = flat_.next_source(norms, box, flat_.reads());
      flat_.read(norms, buffers.y + job_.y.elements, box, 0, factors, ahead);
      for (Index i = 0; i < size; i += V) {
        const Vec<T> norm = load(factors + i), quotient = load(tile + i) / norm;
        store(tile + i, norm != 0 ? quotient : 0);
      }
    } else if (job_.kind == Pooling::norm) {
      Mask<T> vanishes = {};
      for (Index first = 0; first < size; first += plane)
        for (Index i = first; i < first + flat_.staged_rows * flat_.pitch; i += V) {
          const Vec<T> value = load(tile + i), square = value * value;
          vanishes |= (value != 0) & (square < std::numeric_limits<T>::min()), store(tile + i, square);
        }
      return !any(vanishes);
    }
    return true;
  }

  bool run_box(const PoolBuffers<T>& buffers, Index channel, const FlatBox& box, Work& work) const {
    const SweepAxis &slice = flat_.slice, &row = flat_.row, &column = flat_.column;
    const Index plane = flat_.plane, count = box.rows.size() * flat_.pitch;
    const bool indexed = job_.kind == Pooling::indexed_max;
    const T* const source = buffers.source + channel * flat_.source_channel();
    const Index results = box.slices.size() * ceil_div(count, V);
    work.ahead = flat_.next_source(source, box, flat_.reads() + flat_.reads() / column.stride + results);
    flat_.read(source, buffers.source + job_.source().elements, box, is_max_ ? kLeast : 0, work.tile, work.ahead);
    bool in_range = prepare(buffers, channel, box, work);
    for (Index p = 0; p < flat_.staged_slices * row.stride; ++p)
      for (Index q = 0; q < column.pitch; ++q) {
        const Index to = (p * column.pitch + q) * plane;
        reduce<true>({along_[q], round_up(flat_.staged_rows * flat_.pitch, V), work.tile + p * column.stride * plane,
                      work.between + to, nullptr, indexed ? work.between_cells + to : nullptr},
                     box, 0, work);
      }
    const Span rows = flat_.target_rows(box);
    const bool in_place = flat_.is_like_target() && count >= V;
    flat_.for_each_slice(box, [&](Index step, Index slice_phase, Index z) {
      const Index at = channel * flat_.target_channel() + (z * row.target + rows.begin) * column.target;
      T* const target = buffers.target + at;
      for (Index p = 0; p < row.pitch; ++p)
        for (Index q = 0; q < column.pitch; ++q) {
          const Index from = (step * slice.stride * row.stride * column.pitch + q) * plane;
          reduce<false>(
              {down_[slice_phase * row.pitch + p], std::max(count, V), work.between + from,
               in_place ? target : work.results + (p * column.pitch + q) * plane,
               indexed ? work.between_cells + from : nullptr,
               indexed && in_place ? buffers.indices + at : work.result_cells, in_place ? flat_.target_lead : 0},
              box, z, work);
        }
      if (!in_place) flat_.write(work.results, rows.size(), target);
      if (!in_place && indexed)
        flat_.write(reinterpret_cast<T*>(work.result_cells), rows.size(), reinterpret_cast<T*>(buffers.indices + at));
      if (job_.kind == Pooling::norm) in_range &= finish(target, buffers.x ? buffers.x + at : nullptr, rows);
    });
    return in_range;
  }

  // Takes the roots or, backward, multiplies by x. It says whether all is finite.
  bool finish(T* target, const T* x, Span rows) const {
    const Index count = rows.size() * flat_.column.target, lead = flat_.target_lead;
    FiniteCheck<T> finite;
    Index i = 0;
    for (; i + V <= count; i += V) {
      if (x) prefetch_far(x + i, lead);
      const Vec<T> value = x ? load(target + i) * load(x + i) : square_root<T>(load(target + i));
      finite(value), store(target + i, value);
    }
    for (; i < count; ++i) finite(splat(target[i] = x ? target[i] * x[i] : std::sqrt(target[i])));
    return finite.passed();
  }

  template <bool Along>
  void reduce(const FlatPass<T>& pass, const FlatBox& box, Index z, Work& work) const {
    if (job_.kind == Pooling::indexed_max) return find_maxima<Along>(pass, box, z, work.ahead);
    const bool divides = !Along && job_.kind == Pooling::average && !job_.backward;
    if (is_max_) return reduce_values<Along, Maximum<T>>(pass, kLeast, nullptr, 1, work.ahead);
    reduce_values<Along, Sum<T>>(pass, 0, divides ? work.factors : nullptr, divides ? share(3, z) : 1, work.ahead);
  }

  template <bool Along, int N>
  SW_INLINE void load_tap(const FlatPass<T>& pass, const FlatTap& tap, Index i, T padding, Vec<T> (&next)[N]) const {
    SW_EACH(n, N) next[n] = load(pass.source + tap.offset + i + n * V);
    if (!Along || tap.shift == 0) return;
    SW_EACH(n, N) next[n] = flat_.masked(flat_.columns(i + n * V), tap.shift, next[n], splat(padding));
  }

  template <bool Along, class Reducer>
  __attribute__((noinline)) void reduce_values(FlatPass<T> pass, T padding, const T* shares, T of_slice,
                                               Ahead& given) const {
    Ahead ahead = given;
    for_each_block<T, 4>(pass.count, [&]<int N>(std::integral_constant<int, N>, Index i) SW_LAMBDA {
      Reducer results[N];
      SW_EACH(n, N) results[n] = Reducer(splat(padding)), ahead.fetch_far();
      if (!Along && pass.lead) prefetch_vectors<N>(pass.target + i, pass.lead);
      for (const FlatTap& tap : pass.taps) {
        Vec<T> next[N];
        load_tap<Along>(pass, tap, i, padding, next);
        SW_EACH(n, N) results[n].add(next[n]);
      }
      SW_EACH(n, N) {
        const Vec<T> result = results[n].result();
        store(pass.target + i + n * V, !Along && shares ? result * (load(shares + i + n * V) * of_slice) : result);
      }
    });
    given = ahead;
  }

  template <bool Along>
  __attribute__((noinline)) void find_maxima(FlatPass<T> pass, const FlatBox& box, Index z, Ahead& given) const {
    Ahead ahead = given;
    const SweepAxis &slice = flat_.slice, &row = flat_.row, &column = flat_.column;
    const Index area = row.source * column.source;
    const Int top = Int(box.rows.begin * row.stride * column.source), front = Int(z * slice.stride * area);
    const Int first_slice = Int(std::max<Index>(0, front + slice.low * area));
    const Int row_low = Int(row.low * column.source), column_low = Int(column.low), doubles = Int(column.stride - 1);
    for_each_block<T, kRegisters / 8>(pass.count, [&]<int N>(std::integral_constant<int, N>, Index i) SW_LAMBDA {
      const auto cells = [&](const FlatTap& tap, int n) SW_LAMBDA {
        return (Along ? Mask<T>{} : load(pass.source_cells + tap.offset + i + n * V)) + Int(tap.cell);
      };
      Vec<T> best[N];
      Mask<T> where[N];
      load_tap<Along>(pass, pass.taps[0], i, kLeast, best);
      SW_EACH(n, N) where[n] = cells(pass.taps[0], n), ahead.fetch_far();
      if (!Along && pass.lead)
        prefetch_vectors<N>(pass.target + i, pass.lead), prefetch_vectors<N>(pass.target_cells + i, pass.lead);
      for (const FlatTap& tap : pass.taps.subspan(1)) {
        Vec<T> next[N];
        load_tap<Along>(pass, tap, i, kLeast, next);
        SW_EACH(n, N) keep_greater<T>(best[n], where[n], next[n], cells(tap, n));
      }
      SW_EACH(n, N) {
        if constexpr (!Along) {
          // Where nothing beats the padding, the first cell inside the image wins.
          const Mask<T> y = load(&row_cells_[i + n * V]) + top, x = flat_.columns(i + n * V) << doubles;
          const Mask<T> first = first_slice + at_least(y + row_low, Mask<T>{}) + at_least(x + column_low, Mask<T>{});
          where[n] = best[n] == kLeast ? first : where[n] + front + y + x;
        }
        store(pass.target + i + n * V, best[n]), store(pass.target_cells + i + n * V, where[n]);
      }
    });
    given = ahead;
  }

  PoolJob job_;
  FlatTile<T> flat_;
  int threads_;
  bool is_max_;
  std::vector<std::vector<FlatTap>> along_, down_;  // For each phase.
  std::vector<Int> row_cells_;                      // For each element of a plane, where its row starts in x.
  std::vector<T> column_shares_;
};

}  // namespace

bool suits_flat_pool(const PoolJob& job) {
  const auto is_plain = [&](const Axis& a) {
    const bool meets_image = a.dilation == 1 && a.before < a.kernel && (a.out - 1) * a.stride - a.before < a.size;
    return a.kernel > 0 && a.kernel <= tuning::flat::kMostReach && (job.kind != Pooling::indexed_max || meets_image);
  };
  return job.x.planar && job.y.planar && (job.kind != Pooling::norm || job.p == 2) &&
         !(job.kind == Pooling::indexed_max && job.backward) && std::ranges::all_of(job.axes, is_plain) &&
         job.window_cells() <= tuning::flat::kMostTerms && FlatSweep::applies(sweep_of(job));
}

double flat_pool_cycles(const PoolJob& job, Index width) {
  using namespace tuning::flat;
  const FlatSweep flat(sweep_of(job), kFlatCopies, kVectorBytes / width);
  const bool indexed = job.kind == Pooling::indexed_max;
  const double tap = indexed ? kIndexedTapCycles : kPoolTapCycles, phases = flat.column.pitch;
  const double staged = double(flat.boxes) * double(flat.staged_slices * flat.row.stride);
  const double along = staged * (double(flat.plane / width) * (flat.column.kernel * tap + phases) + kPlaneCycles);
  const double down = flat.plane_vectors(width) * phases * (flat.slice.kernel * flat.row.kernel * tap + 1);
  return double(job.batch * job.channels) * (indexed || phases > 1 ? 1 : kPoolFactor) *
         (flat.reading_cycles(width) + along + down + (1 + indexed) * flat.writing_cycles(width));
}

template <class T>
std::unique_ptr<PoolMethod<T>> plan_flat_pool(const PoolJob& job, int threads) {
  return std::make_unique<FlatPool<T>>(job, threads);
}

template std::unique_ptr<PoolMethod<float>> plan_flat_pool(const PoolJob&, int);
template std::unique_ptr<PoolMethod<double>> plan_flat_pool(const PoolJob&, int);

}  // namespace stridewise
