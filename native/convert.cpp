// The one copy that an unusual layout or a half-width type costs.
#include <algorithm>

#include "runtime/threads.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

using Words = Vec<std::uint32_t>;
using Halves = Vec<std::uint16_t, kVectorBytes / 2>;
using Floats = Vec<float>;

constexpr Index kRun = 512;

SW_INLINE Words widen(Words half, bool brain) {
  if (brain) return half << 16;
  const Words magnitude = half & 0x7fff, shifted = magnitude << 13;
  // A subnormal is built as a normal number and its implicit one subtracted, which avoids slow arithmetic.
  const Words subnormal = Words(Floats(shifted + (113 << 23)) - 0x1p-14f);
  return (half & 0x8000) << 16 | (magnitude >= 0x7c00 ? shifted | 0x7f800000
                                  : magnitude < 0x400 ? subnormal
                                                      : shifted + (112 << 23));
}

SW_INLINE Words narrow(Words single, bool brain) {
  const Words magnitude = single & 0x7fffffff;
  const auto is_nan = magnitude > 0x7f800000;
  if (brain) return is_nan ? single >> 16 | 0x40 : (single + 0x7fff + (single >> 16 & 1)) >> 16;
  // Adding a half leaves a subnormal's bits at the bottom, rounded by the processor.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words finite = magnitude < 113 << 23 ? subnormal : normal;
  return (single >> 16 & 0x8000) | (is_nan ? 0x7e00 : magnitude >= 143 << 23 ? 0x7c00 : finite);
}

// Converts whole vectors between contiguous runs.
template <bool Widening, bool Brain>
void convert_vectors(const char* from, char* to, Index count) {
  for (Index i = 0; i < count; i += kLanes<float>) {
    if constexpr (Widening) {
      Halves halves;
      std::memcpy(&halves, from + 2 * i, sizeof halves);
      const Words words = widen(__builtin_convertvector(halves, Words), Brain);
      std::memcpy(to + 4 * i, &words, sizeof words);
    } else {
      Words words;
      std::memcpy(&words, from + 4 * i, sizeof words);
      const Halves halves = __builtin_convertvector(narrow(words, Brain), Halves);
      std::memcpy(to + 2 * i, &halves, sizeof halves);
    }
  }
}

void copy_run(const char* from, Index from_step, char* to, Index to_step, Index count, Index size) {
  if (from_step == size && to_step == size) return void(std::memcpy(to, from, count * size));
  with_constant<3>(size == 8 ? 3 : size / 2, [&](auto log) {
    for (Index i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, 1 << log);
  });
}

struct CopyAxis {
  Index count, from, to;
};

void convert_run(const char* from, Element source, char* to, Element target, const CopyAxis& run) {
  const Index from_size = size_of(source), to_size = size_of(target);
  if (source == target) return copy_run(from, run.from, to, run.to, run.count, from_size);
  const bool brain = source == Element::bfloat16 || target == Element::bfloat16;
  const auto vectors = from_size == 2 ? brain ? convert_vectors<true, true> : convert_vectors<true, false>
                       : brain        ? convert_vectors<false, true>
                                      : convert_vectors<false, false>;
  const Index direct = run.from == from_size && run.to == to_size ? run.count / kLanes<float> * kLanes<float> : 0;
  vectors(from, to, direct);
  for (Index i = direct; i < run.count; i += kRun) {
    const Index count = std::min(kRun, run.count - i);
    char in[kRun * 4 + kVectorBytes], out[kRun * 4];
    std::memset(in + count * from_size, 0, kVectorBytes);
    copy_run(from + i * run.from, run.from, in, from_size, count, from_size);
    vectors(in, out, count);
    copy_run(out, to_size, to + i * run.to, run.to, count, to_size);
  }
}

// Copies a block in which `row` is contiguous in the target, and `column` in the source.
template <class T>
void transpose(const char* from, char* to, const CopyAxis& column, const CopyAxis& row) {
  constexpr Index V = kLanes<T>, size = sizeof(T);
  for (Index next = 0; next < row.count; next += V) {
    const Index i = std::min(next, row.count - V);
    const EvenRows lanes(reinterpret_cast<const T*>(from + i * row.from), row.from / size, V);
    rows_to_lanes(lanes.rows, 0, 1, column.count, 0, reinterpret_cast<T*>(to) + i, column.to / size);
  }
}

// The axes by falling stride in the target, with neighbours merged, and at least two of them.
std::vector<CopyAxis> order_axes(const Strided& source, const Strided& target, const std::vector<Index>& shape) {
  std::vector<CopyAxis> axes, merged{{1, 0, 0}, {1, 0, 0}};
  for (std::size_t a = 0; a < shape.size(); ++a)
    if (shape[a] != 1) axes.push_back({shape[a], source.strides[a], target.strides[a]});
  std::sort(axes.begin(), axes.end(),
            [](const CopyAxis& a, const CopyAxis& b) { return std::abs(a.to) > std::abs(b.to); });
  for (const CopyAxis& axis : axes) {
    CopyAxis& outer = merged.back();
    if (outer.from == axis.from * axis.count && outer.to == axis.to * axis.count)
      outer = {outer.count * axis.count, axis.from, axis.to};
    else
      merged.push_back(axis);
  }
  return merged;
}

bool is_aligned(const Strided& array) {
  const Index size = size_of(array.element);
  return reinterpret_cast<std::uintptr_t>(array.data) % size == 0 &&
         std::all_of(array.strides.begin(), array.strides.end(), [&](Index stride) { return stride % size == 0; });
}

}  // namespace

void convert_halves(const void* from, Element source, void* to, Element target, Index count) {
  const CopyAxis run{count, size_of(source), size_of(target)};
  convert_run(static_cast<const char*>(from), source, static_cast<char*>(to), target, run);
}

void convert(const Strided& source, const Strided& target, const std::vector<Index>& shape, int threads) {
  std::vector<CopyAxis> axes = order_axes(source, target, shape);
  const CopyAxis row = axes.back();
  axes.pop_back();
  // Blocks span the axes that are the fastest in each array, so that both are read by whole cache lines.
  const auto speed = [](const CopyAxis& axis) {
    return axis.count == 1 || axis.from == 0 ? INT64_MAX : std::abs(axis.from);
  };
  const auto fastest =
      std::min_element(axes.begin(), axes.end(), [&](auto& a, auto& b) { return speed(a) < speed(b); });
  const bool crossed = speed(*fastest) < std::abs(row.from);
  if (crossed) std::rotate(fastest, fastest + 1, axes.end());
  const CopyAxis column = axes.back();
  axes.pop_back();

  const Index size = size_of(source.element);
  using tuning::threads::kTaskElements;
  const Index width = even_piece(row.count, crossed ? tuning::copies::kTransposedColumns : kTaskElements),
              height = even_piece(column.count, crossed ? tuning::copies::kTransposedRows : kTaskElements / width);
  const Index across = ceil_div(row.count, width), down = ceil_div(column.count, height);
  const bool transposes = crossed && source.element == target.element && size > 2 && column.from == size &&
                          row.to == size && is_aligned(source) && is_aligned(target);
  Index blocks = across * down;
  for (const CopyAxis& axis : axes) blocks *= axis.count;
  const Index batch = ceil_div(kTaskElements / 2, width * height);
  const double cycles = tuning::copies::kConvertCycles * blocks * width * height;
  parallel_for(ceil_div(blocks, batch), threads_for(cycles, threads), [&](Index task) {
    for (Index block = task * batch; block < std::min(blocks, (task + 1) * batch); ++block) {
      const Index i = block % across * width, j = block / across % down * height;
      const char* from = source.data + i * row.from + j * column.from;
      char* to = target.data + i * row.to + j * column.to;
      Index outer = block / across / down;
      for (auto axis = axes.rbegin(); axis != axes.rend(); outer /= axis->count, ++axis)
        from += outer % axis->count * axis->from, to += outer % axis->count * axis->to;
      CopyAxis run{std::min(width, row.count - i), row.from, row.to},
          lines{std::min(height, column.count - j), column.from, column.to};
      if (transposes && run.count * size >= kVectorBytes) {
        (size == 4 ? transpose<float> : transpose<double>)(from, to, lines, run);
        continue;
      }
      if (run.count < 8 && lines.count > run.count) std::swap(run, lines);
      for (Index line = 0; line < lines.count; ++line)
        convert_run(from + line * lines.from, source.element, to + line * lines.to, target.element, run);
    }
  });
}

}  // namespace stridewise
