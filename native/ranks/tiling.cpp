#include "ranks/tiling.h"

#include "tuning.h"

namespace stridewise::ranks {
namespace {

// Steps `position` on in row-major order, over the first `rank` axes. Gives false after the last.
bool advance(Index* position, const Index* counts, Index rank) {
  for (Index a = rank - 1; a >= 0; --a) {
    if (++position[a] < counts[a]) return true;
    position[a] = 0;
  }
  return false;
}

Index* zeros(Scratch& scratch, Index count) {
  Index* const values = scratch.take<Index>(count);
  std::fill_n(values, count, 0);
  return values;
}

// Copies `count` cells of `depth` elements. The cells lie so many bytes apart, and the elements of each side by side.
void copy_cells(const char* from, Index from_step, char* to, Index to_step, Index count, Index depth, Index bytes) {
  if (from_step == depth * bytes && to_step == from_step) return void(std::memcpy(to, from, count * from_step));
  if (depth > 4) {
    for (Index i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, depth * bytes);
    return;
  }
  for (Index d = 0; d < depth; ++d)
    copy_elements(from + d * bytes, from_step, to + d * bytes, to_step, count, bytes, false);
}

// Moves every second key of a row to its front.
template <class Key>
void keep_even(Key* row, Index count) {
  constexpr Index lanes = kLanes<Key>;
  for (Index i = 0; i < count; i += lanes)
    store(row + i, shuffle<lanes, [](int lane) { return 2 * lane; }>(load(row + 2 * i), load(row + 2 * i + lanes)));
}

}  // namespace

bool fills_rows(Index size, Index bytes) { return size * bytes > tuning::order::kCellBytes; }

Tiling::Tiling(const OrderProblem& problem, const ArrayView& x, const ArrayView& y, const TileNeeds& needs, int threads)
    : bytes(size_of(problem.element)),
      x_(x),
      y_(y),
      needs_(needs),
      constant_key_(needs.code.key_of(problem.constant, bytes)) {
  double cycles = needs.cycles;
  for (const OrderAxis& axis : problem.axes) cycles *= axis.out;
  threads_ = threads_for(cycles, threads);
  arrange(problem);
  cut();
}

// Joins neighbouring plain axes, and finds an axis that gives long rows. Filtered axes keep their order.
void Tiling::arrange(const OrderProblem& problem) {
  const auto is_batch = [&](const TileAxis& axis) { return axis.is_plain() && axis.index != needs_.channel_axis; };
  const auto encloses = [](const TileAxis& outer, const TileAxis& inner) {
    return outer.x_step == inner.x_step * inner.size && outer.y_step == inner.y_step * inner.size;
  };
  for (int a = 0; a < std::ssize(problem.axes); ++a) {
    TileAxis axis{problem.axes[a], a, x_.strides[a], y_.strides[a]};
    if (axis.is_plain() && axis.size == 1) continue;
    if (!axes.empty() && is_batch(axis) && is_batch(axes.back()) && encloses(axes.back(), axis)) {
      axis.out = axis.size *= axes.back().size;
      axes.pop_back();
    }
    axes.push_back(axis);
  }
  const bool is_filtered = std::any_of(axes.begin(), axes.end(), [](const TileAxis& axis) { return !axis.is_plain(); });
  if (!is_filtered && (axes.empty() || !is_batch(axes.back())))
    axes.push_back({{1, 1, 1, 1, 1, 0, Border::constant}, int(problem.axes.size()), bytes, bytes});

  while (is_filtered && axes.back().is_plain()) {
    const TileAxis last = axes.back(), &previous = axes.end()[-2];
    const bool may_be_in_rows = is_batch(last) && !needs_.one_image;
    if (may_be_in_rows && fills_rows(last.size, bytes)) break;
    const bool is_cell = may_be_in_rows && !previous.is_plain() && last.x_step == bytes && last.y_step == bytes;
    axes.pop_back();
    if (is_cell)
      depth = last.size;
    else
      axes.insert(axes.begin(), last);
  }
}

Index Tiling::row_pitch(Index piece) const {
  const Index row_bytes = round_up(axes.back().span(piece) * depth * bytes, kVectorBytes);
  return (row_bytes < 512 ? row_bytes : odd_lines<char>(row_bytes)) / bytes;
}

Index Tiling::rounded(const TileAxis& axis, Index piece) const {
  return axis.index == needs_.group_axis ? round_up(piece, needs_.group) : piece;
}

// Shortens the axis on which that wastes least, until a tile fits and every thread has several.
void Tiling::cut() {
  for (TileAxis& axis : axes) {
    const bool is_single = needs_.one_image && axis.is_plain() && &axis != &axes.back();
    axis.piece = is_single ? 1 : rounded(axis, axis.out);
  }
  while (true) {
    double keys = row_pitch(axes.back().piece), tiles = 1;
    for (const TileAxis& axis : axes) {
      if (&axis != &axes.back()) keys *= axis.span(axis.piece);
      tiles *= ceil_div(axis.out, axis.piece);
    }
    if (keys <= needs_.keys && (threads_ == 1 || tiles >= tuning::threads::kFewTasks * threads_)) break;

    TileAxis* best = nullptr;
    Index best_piece = 0;
    double least_waste = 1;  // Past this a tile would be more halo than outputs.
    for (TileAxis& axis : axes) {
      if (axis.index == needs_.whole_axis) continue;
      const Index unit = rounded(axis, 1), units = axis.piece / unit;
      if (units == 1) continue;
      const Index most = keys > 4.0 * needs_.keys ? units / 2 : units - ceil_div(units, 5);
      const Index piece = even_piece(ceil_div(axis.out, unit), most) * unit;
      const bool has_row_cost = &axis == &axes.back() && !needs_.one_image;
      const double row_cost = has_row_cost ? double(tuning::order::kRowCostBytes) / (depth * bytes) : 0;
      const double waste = (axis.reach() + row_cost) / (double(piece) * axis.stride);
      if (waste < least_waste || piece * axis.stride > std::max(needs_.keys, axis.reach()))
        best = &axis, best_piece = piece, least_waste = waste;
    }
    if (!best) break;
    best->piece = best_piece;
  }
  axes.back().pitch = depth;
  Index pitch = row_pitch(axes.back().piece);
  for (Index a = std::ssize(axes) - 2; a >= 0; --a) {
    axes[a].pitch = pitch;
    if (double(pitch) * axes[a].span(axes[a].piece) > 0x1p44) throw std::bad_alloc();
    pitch *= axes[a].span(axes[a].piece);
  }
}

std::vector<Index> Tiling::tap_offsets() const {
  std::vector<Index> offsets{0};
  for (const TileAxis& axis : axes) {
    std::vector<Index> longer;
    longer.reserve(offsets.size() * axis.kernel);
    for (const Index offset : offsets)
      for (Index tap = 0; tap < axis.kernel; ++tap) longer.push_back(offset + tap * axis.tap_step());
    offsets.swap(longer);
  }
  return offsets;
}

const TileAxis& Tiling::axis_of(int index) const {
  return *std::find_if(axes.begin(), axes.end(), [&](const TileAxis& axis) { return axis.index == index; });
}

double Tiling::overhead() const {
  double ratio = 1;
  for (const TileAxis& axis : axes) ratio *= double(axis.span(axis.piece)) / (axis.piece * axis.stride);
  return ratio;
}

void Tiling::run_tiles(void (*body)(const void*, Tile&, Scratch&), const void* context) const {
  Index tiles = 1;
  for (const TileAxis& axis : axes) tiles *= ceil_div(axis.out, axis.piece);
  parallel_for(tiles, threads_, [&](Index number) {
    Scratch scratch;
    Tile tile(*this, number, scratch);
    body(context, tile, scratch);
  });
}

Tile::Tile(const Tiling& tiling, Index number, Scratch& scratch) : tiling_(tiling) {
  const std::vector<TileAxis>& axes = tiling.axes;
  const Index rank = std::ssize(axes), bytes = tiling.bytes;
  first = scratch.take<Index>(rank), outputs = scratch.take<Index>(rank);
  size = tiling.depth;
  for (Index a = rank - 1; a >= 0; --a) {
    const Index pieces = ceil_div(axes[a].out, axes[a].piece);
    first[a] = number % pieces * axes[a].piece, number /= pieces;
    outputs[a] = std::min(axes[a].piece, axes[a].out - first[a]);
    size += (axes[a].span(outputs[a]) - 1) * axes[a].pitch;
  }
  const TileAxis &outer = axes.front(), &last = axes.back();
  width = ((outputs[rank - 1] - 1) * last.stride + 1) * tiling.depth;
  keys_ = scratch.take<char>(outer.span(outer.piece) * outer.pitch * bytes + kSlackBytes);
  spare_bytes_ = round_up(width * bytes, kVectorBytes) + kSlackBytes;
  spare_ = scratch.take<char>(tiling.needs_.group * spare_bytes_);
  list_rows(scratch);

  bool is_aligned = reinterpret_cast<std::uintptr_t>(tiling.y_.data) % bytes == 0;
  for (const TileAxis& axis : axes) is_aligned &= axis.y_step % bytes == 0;
  is_direct_ = is_aligned && last.stride == 1 && last.y_step == tiling.depth * bytes && width * bytes >= kVectorBytes;
  with_key(bytes, [&]<class Key>(Key) { stage<Key>(scratch); });
}

void Tile::list_rows(Scratch& scratch) {
  const std::vector<TileAxis>& axes = tiling_.axes;
  const Index outer = std::ssize(axes) - 1;
  Index *const counts = scratch.take<Index>(outer), *const units = scratch.take<Index>(outer), total = 1;
  for (Index a = 0; a < outer; ++a) {
    units[a] = tiling_.rounded(axes[a], 1);
    total *= counts[a] = ceil_div(outputs[a], units[a]);
  }
  rows = {scratch.take<Row>(total), std::size_t(total)};
  Index* const position = zeros(scratch, outer);
  for (Row& row : rows) {
    row = {0, tiling_.y_.data + first[outer] * axes[outer].y_step, 0, 1};
    for (Index a = 0; a < outer; ++a) {
      const Index output = position[a] * units[a];
      row.at += output * axes[a].stride * axes[a].pitch;
      row.y += (first[a] + output) * axes[a].y_step;
      if (axes[a].index == tiling_.needs_.channel_axis) row.channel = first[a] + output;
      if (units[a] > 1) row.members = std::min(units[a], outputs[a] - output);
    }
    advance(position, counts, outer);
  }
}

template <class Key>
void Tile::stage(Scratch& scratch) {
  const std::vector<TileAxis>& axes = tiling_.axes;
  const Index outer = std::ssize(axes) - 1, depth = tiling_.depth;
  const TileAxis& last = axes.back();
  const Key constant = Key(tiling_.constant_key_);

  // Every row has the same cells inside x, and copies the same ones into its borders.
  const Index start = first[outer] * last.stride - last.before, cells = last.span(outputs[outer]);
  const Index head = std::clamp<Index>(-start, 0, cells), tail = std::clamp(last.size - start, head, cells);
  struct Copy {
    Index key, byte;
  };
  Copy* const copies = scratch.take<Copy>(last.border == Border::constant ? 0 : (cells - tail + head) * depth);
  Index copy_count = 0;
  for (Index cell = 0; cell < cells && last.border != Border::constant; ++cell) {
    if (cell == head) cell = tail;
    if (cell == cells) break;
    const Index byte = source_cell(start + cell, last.size, last.border) * last.x_step;
    for (Index d = 0; d < depth; ++d) copies[copy_count++] = {cell * depth + d, byte + d * Index(sizeof(Key))};
  }

  Index *const spans = scratch.take<Index>(outer), total = 1;
  for (Index a = 0; a < outer; ++a) total *= spans[a] = axes[a].span(outputs[a]);
  staged_rows = {scratch.take<Index>(total), std::size_t(total)};
  Index* const position = zeros(scratch, outer);
  const Index length = cells * depth, whole_vectors = round_up(length, kLanes<Key>);
  for (Index& at : staged_rows) {
    const char* source = tiling_.x_.data;
    bool is_constant = false;
    at = 0;
    for (Index a = 0; a < outer; ++a) {
      const TileAxis& axis = axes[a];
      const Index cell = source_cell(first[a] * axis.stride - axis.before + position[a], axis.size, axis.border);
      is_constant |= cell < 0;
      source += std::max<Index>(cell, 0) * axis.x_step;
      at += position[a] * axis.pitch;
    }
    advance(position, spans, outer);
    Key* const row = keys<Key>() + at;
    if (is_constant) {
      for (Index i = 0; i < length; i += kLanes<Key>) store(row + i, splat(constant));
      continue;
    }
    if (head < tail)
      copy_cells(source + (start + head) * last.x_step, last.x_step, reinterpret_cast<char*>(row + head * depth),
                 depth * sizeof(Key), tail - head, depth, sizeof(Key));
    for (const Copy& copy : std::span(copies, copy_count)) std::memcpy(row + copy.key, source + copy.byte, sizeof(Key));
    if (tiling_.x_.swapped) copy_elements(row, sizeof(Key), row, sizeof(Key), length, sizeof(Key), true);
    tiling_.needs_.code.encode(row, whole_vectors, sizeof(Key));
    if (last.border != Border::constant) continue;
    std::fill(row, row + head * depth, constant);
    std::fill(row + tail * depth, row + length, constant);
  }
}

void Tile::deliver(void* keys, char* y) const {
  const TileAxis& last = tiling_.axes.back();
  const Index bytes = tiling_.bytes, depth = tiling_.depth, cells = outputs[tiling_.axes.size() - 1];
  Index count = width, stride = last.stride;
  if (stride == 2 && depth == 1) {
    with_key(bytes, [&]<class Key>(Key) { keep_even(static_cast<Key*>(keys), cells); });
    count = cells, stride = 1;
  }
  tiling_.needs_.code.decode(keys, keys == y ? count : round_up(count, kVectorBytes / bytes), bytes);
  if (tiling_.y_.swapped) copy_elements(keys, bytes, keys, bytes, count, bytes, true);
  if (keys != y) copy_cells(static_cast<char*>(keys), stride * depth * bytes, y, last.y_step, cells, depth, bytes);
}

}  // namespace stridewise::ranks
