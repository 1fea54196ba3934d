// Cuts a filter into tiles, and stages each with its halo as one flat array of keys.
//
// A tap is then a fixed offset in that array, at any rank, so the methods know nothing of strides, borders or types.
#pragma once

#include <span>

#include "ranks/keys.h"
#include "ranks/ranks.h"
#include "runtime/memory.h"
#include "runtime/threads.h"

namespace stridewise::ranks {

// A method may read and write this far past the end of a row of keys.
constexpr Index kSlackBytes = 8 * kVectorBytes;

struct TileAxis : OrderAxis {
  int index;                   // Among the problem's axes.
  Index x_step, y_step;        // In bytes.
  Index piece = 1, pitch = 1;  // The outputs of one tile, and the keys from one staged position to the next.

  bool is_plain() const { return kernel == 1 && stride == 1 && before == 0 && out == size; }
  Index reach() const { return (kernel - 1) * dilation; }
  Index span(Index outputs) const { return (outputs - 1) * stride + reach() + 1; }
  Index tap_step() const { return dilation * pitch; }
};

struct TileNeeds {
  KeyCode code;
  Index keys;              // A tile should stage no more than this, if its halo allows.
  double cycles;           // For each output, roughly.
  bool one_image = false;  // A tile has one position on every plain axis, and its rows lie along a filtered one.
  int channel_axis = -1;   // Rows are told their position on this axis.
  int whole_axis = -1;     // No tile cuts this axis, so y may be x.
  int group_axis = -1;     // Rows come in groups of `group` along this axis.
  Index group = 1;
};

// A row of outputs, or the first of a group.
struct Row {
  Index at;  // Its first tap among the tile's keys.
  char* y;
  Index channel, members;
};

class Tile;

class Tiling {
 public:
  Tiling(const OrderProblem&, const ArrayView& x, const ArrayView& y, const TileNeeds&, int threads);

  // The offset among a tile's keys of each of the problem's taps, whether it counts or not.
  std::vector<Index> tap_offsets() const;

  const TileAxis& axis_of(int index) const;

  // Keys staged for each one that the windows would need without their halos.
  double overhead() const;

  // Calls `body(tile, scratch)` on the threads, with each tile staged.
  template <class Body>
  void run(const Body& body) const {
    run_tiles([](const void* body, Tile& tile, Scratch& scratch) { (*static_cast<const Body*>(body))(tile, scratch); },
              &body);
  }

  std::vector<TileAxis> axes;  // Rows lie along the last.
  Index depth = 1;             // The elements in a cell of a row: a short plain axis that followed it, such as colour.
  Index bytes;                 // Of a key.

 private:
  friend class Tile;

  void arrange(const OrderProblem&);
  void cut();
  Index row_pitch(Index piece) const;
  Index rounded(const TileAxis&, Index piece) const;
  void run_tiles(void (*body)(const void*, Tile&, Scratch&), const void* context) const;

  const ArrayView &x_, &y_;
  TileNeeds needs_;
  std::uint64_t constant_key_;
  int threads_;
};

class Tile {
 public:
  Tile(const Tiling&, Index number, Scratch&);

  template <class Key>
  Key* keys() const {
    return reinterpret_cast<Key*>(keys_);
  }

  // Where to put the keys of a row that belongs at `y`, if a method writes at least `least` of them.
  template <class Key>
  Key* target(char* y, Index least, Index member = 0) const {
    return reinterpret_cast<Key*>(is_direct_ && width >= least ? y : spare_ + member * spare_bytes_);
  }

  // Turns the keys of a row into the elements at `y`.
  void deliver(void* keys, char* y) const;

  Index *first, *outputs;  // On each axis of the tiling.
  Index width;             // The keys in a row of results, those that a stride skips included.
  Index size;              // The keys up to the last staged one.
  std::span<Row> rows;
  std::span<Index> staged_rows;  // Where each begins.

 private:
  template <class Key>
  void stage(Scratch&);
  void list_rows(Scratch&);

  const Tiling& tiling_;
  char *keys_, *spare_;
  Index spare_bytes_;
  bool is_direct_;
};

// Whether the last axis is long enough to be the rows of a tile, though it is not filtered.
bool fills_rows(Index size, Index bytes);

}  // namespace stridewise::ranks
