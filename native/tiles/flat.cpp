#include "tiles/flat.h"

#include "tiles/boxes.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

SweepAxis axis_from_end(const Sweep& sweep, int place) {
  return place <= sweep.rank() ? sweep.axes[sweep.rank() - place] : SweepAxis{1, 1, 1, 1, 1, 1, 0, {{{0, 0}}}, 0, 0, 0};
}

template <class T>
SW_INLINE void fill_run(T* first, Index count, Vec<T> fill) {
  fill_cells(first, 0, ceil_div(count, kLanes<T>), fill);
}

// Splits rows of `width` cells into `Stride` planes. Whole vectors are stored, so `fill` runs on past each row.
template <class T, int Stride>
void split_rows(const T* from, Index from_pitch, const T* end, Index rows, Index width, Vec<T> fill, T* to, Index pitch,
                Index plane, Ahead& given) {
  constexpr Index V = kLanes<T>;
  Ahead ahead = given;
  Mask<T> lanes;
  SW_EACH(l, V) lanes[l] = l * Stride;
  const Index whole = width / (Stride * V) * V;
  for (; rows > 0; --rows, from += from_pitch, to += pitch) {
    const auto move = [&](Index i, auto&& read, auto&& finish) SW_LAMBDA {
      SW_EACH(j, Stride) ahead.fetch_far();
      const Vec<T> low = read(Stride * i);
      if constexpr (Stride == 1) {
        store(to + i, finish(low, 0));
      } else {
        const Vec<T> high = read(2 * i + V);
        store(to + i, finish(shuffle<V, alternate_lane<0>>(low, high), 0));
        store(to + plane + i, finish(shuffle<V, alternate_lane<1>>(low, high), 1));
      }
    };
    const auto read_whole = [&](Index at) SW_LAMBDA { return load(from + at); };
    Index i = 0;
    for (; i < whole; i += V) move(i, read_whole, [](Vec<T> v, int) SW_LAMBDA { return v; });
    for (; i < pitch; i += V) {
      const auto clip = [&](Vec<T> v, int phase)
                            SW_LAMBDA { return lanes < IntLike<T>(width - Stride * i - phase) ? v : fill; };
      if (end - from >= Stride * (i + V))
        move(i, read_whole, clip);
      else
        move(i, [&](Index at) SW_LAMBDA { return at < width ? load_some(from + at, width - at, end) : fill; }, clip);
    }
  }
  given = ahead;
}

}  // namespace

bool FlatSweep::applies(const Sweep& sweep) {
  using namespace tuning::flat;
  const auto is_modest = [](const SweepAxis& a) {
    return std::ssize(a.phases) == a.pitch && a.stride * a.pitch <= kMostStride && a.source > 0 && a.steps > 0 &&
           std::max({a.high - a.low, a.high, -a.low}) <= kMostReach;
  };
  const SweepAxis& column = sweep.axes.back();
  return sweep.rank() <= 3 && std::ranges::all_of(sweep.axes, is_modest) && column.stride * column.pitch <= 2 &&
         std::max(column.source, column.target) <= kMostColumns;
}

FlatSweep::FlatSweep(const Sweep& sweep, Index channels, Index bytes)
    : slice(axis_from_end(sweep, 3)),
      row(axis_from_end(sweep, 2)),
      column(axis_from_end(sweep, 1)),
      pitch(std::max(ceil_div(column.source, column.stride), column.steps)) {
  using namespace tuning::flat;
  const Index width = kVectorBytes / bytes, halo = (row.high - row.low) / row.stride;
  const Index reach = slice.high - slice.low + 1, phases = row.stride * column.stride;
  const Index fitting = tile_bytes() / bytes / channels / phases / pitch;  // In rows.
  box_rows = even_piece(row.steps,
                        std::max({fitting / reach - halo, kRowsOverHalo * halo, ceil_div(kRunVectors * width, pitch)}));
  staged_rows = box_rows + halo, bands = ceil_div(row.steps, box_rows);
  box_slices = even_piece(slice.steps, std::max((fitting / staged_rows - reach) / slice.stride + 1,
                                                (reach - slice.stride) * kSlicesOverHalo / slice.stride));
  staged_slices = (box_slices - 1) * slice.stride + reach, boxes = bands * ceil_div(slice.steps, box_slices);
  plane = round_up(staged_rows * pitch + width, width), size = staged_slices * phases * plane;
  margin = round_up(std::max(column.high, -column.low) + width, 2 * tuning::kCacheLineBytes / bytes);
}

double FlatSweep::plane_vectors(Index width) const {
  return double(slice.steps) * double(bands * ceil_div(box_rows * pitch, width));
}

double FlatSweep::reading_cycles(Index width) const {
  using namespace tuning::flat;
  const bool is_one_run = row.stride * column.stride == 1 && pitch == column.source;
  const double each = is_one_run ? kMoveCycles * plane / width
                                 : staged_rows * (kRowCycles + kMoveCycles * column.stride * ceil_div(pitch, width));
  return double(boxes) * (kBoxCycles + double(staged_slices * row.stride) * (each + kPlaneCycles));
}

double FlatSweep::writing_cycles(Index width) const {
  using namespace tuning::flat;
  if (is_like_target()) return 0;
  return double(slice.target) * double(row.target) * (kRowCycles + kMoveCycles * ceil_div(column.target, width));
}

template <class T>
FlatTile<T>::FlatTile(const Sweep& sweep, Index inputs, Index outputs, Index copies)
    : FlatSweep(sweep, inputs * copies, sizeof(T)), columns_(plane * sizeof(T)) {
  for (Index i = 0; i < plane; ++i) columns_.data<IntLike<T>>()[i] = IntLike<T>(i % pitch);
  const auto apart = [&](Index SweepAxis::* cells, Index SweepAxis::* step, Index channels) {
    const Index rows = bands > 1   ? box_rows * row.*step
                       : boxes > 1 ? box_slices * slice.*step * row.*cells
                                   : channels * slice.*cells * row.*cells;
    return rows * column.*cells * Index(sizeof(T));
  };
  source_bytes_ = apart(&SweepAxis::source, &SweepAxis::stride, 1);
  source_apart_ = apart(&SweepAxis::source, &SweepAxis::stride, inputs);
  target_lead = round_up(tuning::staging::kLeadBytes, apart(&SweepAxis::target, &SweepAxis::pitch, outputs));
}

template <class T>
T* FlatTile<T>::allocate(Index elements, Scratch& scratch) const {
  T* const first = scratch.take<T>(elements + 2 * margin);
  std::fill_n(first, elements + 2 * margin, T(0));
  return first + margin;
}

template <class T>
void FlatTile<T>::read(const T* channel, const T* end, const FlatBox& box, T fill, T* tile, Ahead& ahead) const {
  const Vec<T> filling = splat(fill);
  const Index width = column.source, first = box.slices.begin * slice.stride + slice.low;
  for (Index phase = 0; phase < row.stride; ++phase) {
    const Index top = box.rows.begin * row.stride + row.low + phase;
    const Span inside = Span::inside(top, row.stride, staged_rows, row.source);
    for (Index z = first; z < first + staged_slices; ++z) {
      T* const planes = tile + ((z - first) * row.stride + phase) * column.stride * plane;
      const Span rows = 0 <= z && z < slice.source ? inside : Span{0, 0};
      for (Index q = 0; q < column.stride; ++q) {
        fill_run(planes + q * plane, rows.begin * pitch, filling);
        fill_run(planes + q * plane + rows.end * pitch, (staged_rows - rows.end) * pitch, filling);
        store(planes + q * plane + staged_rows * pitch, filling);
      }
      if (rows.size() == 0) continue;
      const T* const from = channel + (z * row.source + top + rows.begin * row.stride) * width;
      const Index joined = row.stride == 1 && pitch * column.stride == width ? rows.size() : 1;
      (column.stride == 1 ? split_rows<T, 1> : split_rows<T, 2>)(from, row.stride * width, end, rows.size() / joined,
                                                                 joined * width, filling, planes + rows.begin * pitch,
                                                                 joined * pitch, plane, ahead);
    }
  }
}

template <class T>
void FlatTile<T>::write(const T* planes, Index rows, T* target) const {
  constexpr Index V = kLanes<T>;
  const Index width = column.target, lead = target_lead, odd = plane, phases = row.pitch;
  const bool weaves = column.pitch == 2;
  // A row's last vector runs on into the next row, which is written later.
  for (Index left = rows * width, phase = 0; left > 0; left -= width, target += width) {
    const T* const from = planes + phase * column.pitch * odd;
    if (++phase == phases) phase = 0, planes += pitch;
    const auto put = [&](Index i, Vec<T> value)
                         SW_LAMBDA { prefetch_far(target + i, lead), store_some(target + i, value, left - i); };
    for (Index i = 0; !weaves && i < width; i += V) put(i, load(from + i));
    for (Index i = 0; weaves && i < width; i += 2 * V) {
      const Vec<T> a = load(from + i / 2), b = load(from + odd + i / 2);
      put(i, shuffle<V, woven_lane<V, 0>>(a, b));
      if (i + V < width) put(i + V, shuffle<V, woven_lane<V, 1>>(a, b));
    }
  }
}

template class FlatTile<float>;
template class FlatTile<double>;

}  // namespace stridewise
