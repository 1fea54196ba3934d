// Ranks of small windows by sorting networks, with one window in each lane.
#include "ranks/network.h"

#include <bit>

#include "ranks/method.h"
#include "tuning.h"

namespace stridewise::ranks {
namespace {

constexpr int kMostGroup = 16;
constexpr int kCompiledGroup = 4;

// The commonest medians are straight code, which shares work as a designed network would and keeps values in registers.
// Both kinds of network fill `count` keys of each target. `offsets` has the place of each input.
template <class Key, int Slices, int Columns>
void compiled_median(Key* const* targets, const Key* keys, const Index* offsets, Index count) {
  constexpr int pair = 2 * Columns, candidates = Columns + 1;
  for (Index start = 0; start < count; start += kLanes<Key>) {
    const Index i = std::min(start, count - kLanes<Key>);
    const auto slice = [&](int s) SW_LAMBDA { return sorted_from<Columns>(opaque(keys + i + offsets[s * Columns]), offsets); };
    const auto finish = [&](int window, const auto& shared, const auto& own)
                            SW_LAMBDA { store(targets[window] + i, merged<1>(shared, own).values[0]); };
    if constexpr (Slices == 3) {
      const auto third = slice(2);
      const auto upper = merged<candidates>(slice(1), third);
      finish(0, upper, slice(0));
      const auto fourth = slice(3);
      finish(1, upper, fourth);
      const auto lower = merged<candidates>(fourth, slice(4));
      finish(2, lower, third), finish(3, lower, slice(5));
    } else {
      const auto core = merged<pair>(slice(3), slice(4));
      const auto third = slice(2);
      const auto upper = merged<candidates>(core, merged<pair>(slice(1), third));
      finish(0, upper, slice(0));
      const auto sixth = slice(5);
      finish(1, upper, sixth);
      const auto lower = merged<candidates>(core, merged<pair>(sixth, slice(6)));
      finish(2, lower, third), finish(3, lower, slice(7));
    }
  }
}

template <class Key>
auto compiled_median_for(Index slices, Index columns) -> decltype(&compiled_median<Key, 3, 3>) {
  if (slices == 3 && columns == 3) return compiled_median<Key, 3, 3>;
  if (slices == 5 && columns == 5) return compiled_median<Key, 5, 5>;
  if (slices == 3 && columns == 9) return compiled_median<Key, 3, 9>;
  return nullptr;
}

// Any other network is a list of steps on slots in memory. A slot has several vectors, which share a step's decoding.
constexpr int kSlotVectors = 4;
constexpr int kSlotBytes = kSlotVectors * kVectorBytes;

struct Program {
  struct Step {
    std::uint32_t a, b, low, high;  // In bytes.
  };

  struct Load {
    std::uint32_t input, slot;
  };
  // A stage copies in the inputs that its steps are the first to read, so that few slots are live at once.
  struct Stage {
    std::size_t loads_end, steps_end;
  };
  std::vector<Load> loads;
  std::vector<Step> steps;
  std::vector<Stage> stages;
  std::vector<std::uint32_t> results;
  std::uint32_t slot_bytes = kSlotBytes;  // The first slot takes what nothing reads.
};

Program program_for(const NetworkDesign& design) {
  const int count = design.exchanges.size(), inputs = design.inputs;
  std::vector<int> last_reader(inputs + 2 * count, -1);
  for (const int value : design.results) last_reader[value] = count;
  const auto is_live = [&](int e) { return last_reader[inputs + 2 * e] >= 0 || last_reader[inputs + 2 * e + 1] >= 0; };
  for (int e = count - 1; e >= 0; --e)
    for (const int value : {design.exchanges[e].a, design.exchanges[e].b})
      if (is_live(e)) last_reader[value] = std::max(last_reader[value], e);

  Program program;
  std::vector<std::uint32_t> slots(last_reader.size()), unused;
  const auto allocate = [&](int value) {
    if (unused.empty()) unused.push_back(program.slot_bytes), program.slot_bytes += kSlotBytes;
    slots[value] = unused.back();
    unused.pop_back();
  };
  const auto fetch = [&](int value) {
    if (slots[value]) return;
    allocate(value);
    program.loads.push_back({std::uint32_t(value), slots[value]});
  };
  constexpr int stage_length = 64;
  for (int begin = 0; begin < count; begin += stage_length) {
    const int end = std::min(count, begin + stage_length);
    for (int e = begin; e < end; ++e)
      for (const int value : {design.exchanges[e].a, design.exchanges[e].b})
        if (is_live(e) && value < inputs) fetch(value);
    for (int e = begin; e < end; ++e) {
      if (!is_live(e)) continue;
      const auto [a, b] = design.exchanges[e];
      const int low = inputs + 2 * e, high = low + 1;
      for (const int value : {a, b})
        if (last_reader[value] == e) unused.push_back(slots[value]);
      for (const int value : {low, high})
        if (last_reader[value] >= 0) allocate(value);
      program.steps.push_back({slots[a], slots[b], slots[low], slots[high]});
    }
    program.stages.push_back({program.loads.size(), program.steps.size()});
  }
  for (const int value : design.results) fetch(value), program.results.push_back(slots[value]);
  program.stages.push_back({program.loads.size(), program.steps.size()});
  return program;
}

template <class Key>
void run_program(const Program& program, char* slots, Key* const* targets, const Key* keys, const Index* offsets,
                 Index count) {
  constexpr Index lanes = kLanes<Key>, block = kSlotVectors * lanes;
  const auto slot = [&](std::uint32_t bytes) SW_LAMBDA { return reinterpret_cast<Key*>(opaque(slots + bytes)); };
  const auto copy = [](Key* to, const Key* from)
                        SW_LAMBDA { SW_EACH(v, kSlotVectors) store(to + v * lanes, load(from + v * lanes)); };
  for (Index start = 0; start < count; start += block) {
    const Index i = std::min(start, count - block);
    const Program::Load* next_load = program.loads.data();
    const Program::Step* step = program.steps.data();
    for (const Program::Stage& stage : program.stages) {
      for (const auto* const end = program.loads.data() + stage.loads_end; next_load != end; ++next_load)
        copy(slot(next_load->slot), keys + i + offsets[next_load->input]);
      for (const auto* const end = program.steps.data() + stage.steps_end; step != end; ++step) {
        const Key *const a = slot(step->a), *const b = slot(step->b);
        Key *const low = slot(step->low), *const high = slot(step->high);
        Vec<Key> first[kSlotVectors], second[kSlotVectors];
        SW_EACH(v, kSlotVectors) {
          first[v] = in_register(load(a + v * lanes)), second[v] = in_register(load(b + v * lanes));
        }
        SW_EACH(v, kSlotVectors) store(low + v * lanes, first[v] < second[v] ? first[v] : second[v]);
        SW_EACH(v, kSlotVectors) store(high + v * lanes, first[v] < second[v] ? second[v] : first[v]);
      }
    }
    for (std::size_t w = 0; w < program.results.size(); ++w) copy(targets[w] + i, slot(program.results[w]));
  }
}

// The axis along which a group's windows lie. It cannot be that of the rows, which lie along the lanes.
int group_axis_for(const OrderProblem& problem) {
  std::vector<int> axes = filtered_axes(problem);
  const OrderAxis& last = problem.axes.back();
  const bool rows_are_plain = last.kernel == 1 && fills_rows(last.size, size_of(problem.element));
  if (!axes.empty() && !rows_are_plain) axes.pop_back();
  const auto is_shorter = [&](int a, int b) { return problem.axes[a].kernel < problem.axes[b].kernel; };
  return axes.empty() ? -1 : *std::max_element(axes.begin(), axes.end(), is_shorter);
}

class Network final : public RankMethod {
 public:
  Network(const OrderProblem& problem, Index rank)
      : RankMethod(problem, rank),
        axis_(group_axis_for(problem)),
        slices_(axis_ < 0 ? 1 : problem.axes[axis_].kernel),
        columns_(problem.taps() / slices_) {
    algorithm = "rank-network";
    for (int a = axis_ + 1; a < std::ssize(problem.axes); ++a) inner_taps_ *= problem.axes[a].kernel;
    const double lanes = kVectorBytes / size_of(problem.element);
    is_compiled_ = problem.footprint.empty() && rank == problem.taps() / 2 &&
                   compiled_median_for<std::uint8_t>(slices_, columns_);
    if (is_compiled_) {
      group_ = kCompiledGroup, cycles = 2 * problem.taps() / lanes;
      return;
    }
    const Index outputs = axis_ < 0 ? 1 : problem.axes[axis_].out;
    group_ = std::bit_floor<std::uint64_t>(std::min<Index>({slices_ * 5 / 6 + 1, outputs, kMostGroup}));
    std::vector<std::uint8_t> footprint;
    for (Index i = 0; i < problem.taps(); ++i) footprint.push_back(problem.has_tap(tap_at(i / columns_, i % columns_)));
    program_ = program_for(NetworkDesign(footprint.data(), slices_, columns_, group_, rank));
    const double stores = 2 * program_.steps.size() + program_.loads.size();
    cycles = tuning::rank::kStoreCycles * stores / (group_ * lanes);
    table_bytes += program_.steps.size() * sizeof(Program::Step);
  }

  void run(const ArrayView& x, const ArrayView& y, int threads) const override {
    const TileNeeds needs{.code = ordered_keys(problem.element, false),
                          .keys = tuning::order::tile_bytes() / size_of(problem.element),
                          .cycles = cycles,
                          .group_axis = axis_,
                          .group = group_};
    const Tiling tiling(problem, x, y, needs, threads);
    const Index pitch = axis_ < 0 ? 0 : tiling.axis_of(axis_).pitch;
    const Index y_step = axis_ < 0 ? 0 : tiling.axis_of(axis_).y_step;
    const std::vector<Index> taps = tiling.tap_offsets();
    std::vector<Index> offsets;
    for (Index slice = 0; slice < slices_ + group_ - 1; ++slice)
      for (Index column = 0; column < columns_; ++column) offsets.push_back(taps[tap_at(0, column)] + slice * pitch);
    const auto method = with_key(tiling.bytes, []<class Key>(Key) { return &Network::run_tile<Key>; });
    tiling.run([&](Tile& tile, Scratch& scratch) { (this->*method)(offsets.data(), y_step, tile, scratch); });
  }

 private:
  Index tap_at(Index slice, Index column) const {
    return (column / inner_taps_ * slices_ + slice) * inner_taps_ + column % inner_taps_;
  }

  template <class Key>
  void run_tile(const Index* offsets, Index y_step, Tile& tile, Scratch& scratch) const {
    const Index least = (is_compiled_ ? 1 : kSlotVectors) * kLanes<Key>, count = std::max(tile.width, least);
    char* const slots = scratch.take<char>(program_.slot_bytes);
    Key* const discarded = scratch.take<Key>(count);
    for (const Row& row : tile.rows) {
      Key* targets[kMostGroup];
      for (Index w = 0; w < group_; ++w)
        targets[w] = w < row.members ? tile.target<Key>(row.y + w * y_step, least, w) : discarded;
      const Key* const keys = tile.keys<Key>() + row.at;
      if (is_compiled_)
        compiled_median_for<Key>(slices_, columns_)(targets, keys, offsets, count);
      else
        run_program(program_, slots, targets, keys, offsets, count);
      for (Index w = 0; w < row.members; ++w) tile.deliver(targets[w], row.y + w * y_step);
    }
  }

  int axis_;
  Index slices_, columns_, inner_taps_ = 1, group_;
  bool is_compiled_;
  Program program_;
};

}  // namespace

RankMethodPtr plan_rank_network(const OrderProblem& problem, Index rank, double most_cycles) {
  // Sorting n cells takes n log2(n)^2 / 4 exchanges of two stores, and sharing saves at most nine tenths of those.
  const double cells = footprint_cells(problem), stores = cells * std::pow(std::log2(cells), 2) / 20;
  const double least_cycles = tuning::rank::kStoreCycles * stores * size_of(problem.element) / kVectorBytes;
  if (least_cycles > most_cycles || problem.taps() > 1 << 16) return nullptr;
  return std::make_shared<Network>(problem, rank);
}

}  // namespace stridewise::ranks
