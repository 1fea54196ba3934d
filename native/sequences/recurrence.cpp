// A recurrent layer's forward pass. The inputs of many steps share one product, whose result waits in the cache.
#include <span>

#include "runtime/threads.h"
#include "sequences/cells.h"
#include "sequences/chains.h"
#include "sequences/panels.h"
#include "tiles/block_product.h"

namespace stridewise {
namespace {

template <class T>
class GatePacking final : public Kernel {
  static constexpr Index V = kLanes<T>;

 public:
  GatePacking(Index gates, Index units, Index depth, int threads)
      : units_(units), depth_(depth), vectors_(round_up(units, Sharing::kUnitMultiple) / V), panels_(gates * vectors_) {
    threads_ = threads_for(double(panels_ * depth) * tuning::staging::kTransposeCycles, threads);
    algorithm = "gate-packing";
    input_bytes = {gates * units * depth * Index(sizeof(T))};
    output_bytes = {panels_ * Panels<T>::step_for(depth) * Index(sizeof(T))};
  }

  void run(void* const* buffers) const override {
    parallel_for(panels_, threads_, [&](Index panel) {
      const Index step = Panels<T>::step_for(depth_), first = panel % vectors_ * V;
      const T* const gate = static_cast<const T*>(buffers[0]) + panel / vectors_ * units_ * depth_;
      const T* rows[V];
      for (Index l = 0; l < V; ++l) rows[l] = gate + std::min(first + l, units_ - 1) * depth_;
      T* const packed = static_cast<T*>(buffers[1]) + panel * step;
      transpose_rows(packed, rows, V, depth_);
      std::fill(packed + depth_ * V, packed + step, T(0));
    });
  }

 private:
  Index units_, depth_, vectors_, panels_;
  int threads_;
};

template <class T>
class Recurrence final : public Kernel {
  static constexpr Index V = kLanes<T>;

 public:
  Recurrence(const RecurrentProblem& problem, bool saves, bool prepacked, const Options& options)
      : p_(problem), sharing_(problem, true, options.threads), saves_(saves), prepacked_(prepacked) {
    algorithm = sharing_.algorithm;
    const Index rows = std::min(p_.positions(), tuning::recurrence::kProjectedRows);
    projection_ = Neighbours::in_depth(blocks_factor(allowed_blocks(p_.element, options), Neighbours::in_depth(true),
                                                     rows, p_.features, ceil_div(p_.units, V)) < 1);
    input_bytes = input_bytes_of(p_), output_bytes = result_bytes_of(p_);
    if (!saves) output_bytes.pop_back();
    for (const Index i : {0, 1}) {
      const Index depth = i ? p_.units : p_.features;
      packings_[i] = plan_gate_packing(p_.element, std::ssize(p_.directions) * p_.gates(), p_.units, depth, options);
      if (prepacked) input_bytes.push_back(packings_[i]->output_bytes[0]);
    }
    for (Index k = 0; k < std::max(p_.features, p_.units); ++k) counting_.push_back(k);
    table_bytes = std::ssize(counting_) * Index(sizeof(Index));
  }

  void run(void* const* buffers) const override {
    void* packed[] = {buffers[input_bytes.size() - 2], buffers[input_bytes.size() - 1]};
    Block blocks[2];
    for (Index i = 0; i < 2 && !prepacked_; ++i) {
      blocks[i] = Block(packings_[i]->output_bytes[0]);
      void* const arrays[] = {buffers[1 + i], packed[i] = blocks[i].data()};
      packings_[i]->run(arrays);
    }
    const auto* lengths = static_cast<const std::int64_t*>(p_.has_lengths ? buffers[4 + p_.states()] : nullptr);
    sharing_.for_each_chain(p_, lengths, [&](const Chain& chain) { Pass(*this, chain, buffers, packed).run(); });
  }

 private:
  // One chain's way through the steps.
  class Pass {
   public:
    Pass(const Recurrence& kernel, const Chain& chain, void* const* buffers, void* const* packed)
        : kernel_(kernel),
          p_(kernel.p_),
          sharing_(kernel.sharing_),
          chain_(chain),
          inputs_(reinterpret_cast<const T* const*>(buffers)),
          results_(reinterpret_cast<T* const*>(buffers) + kernel.input_bytes.size()),
          padded_(sharing_.padded_units),
          state_pitch_(odd_lines<T>(padded_)),
          gates_pitch_(odd_lines<T>(p_.gates() * padded_)),
          y_pitch_(std::ssize(p_.directions) * p_.units),
          batch_steps_(even_piece(chain.length(0), ceil_div(tuning::recurrence::kProjectedRows, chain.size()))),
          w_(own_weights(packed[0], p_.features)),
          r_(own_weights(packed[1], p_.units)),
          positions_(batch_steps_ * chain.size()),
          y_(results_[0] + chain.direction * p_.units) {
      const Index state = chain.size() * state_pitch_, vectors = (p_.gates() + p_.extras()) * padded_;
      memory_ = Block((3 * state + vectors + std::ssize(positions_) * gates_pitch_) * Index(sizeof(T)));
      h_[0] = memory_.data<T>(), h_[1] = h_[0] + state, second_ = h_[1] + state;
      vectors_ = second_ + state, projected_ = vectors_ + vectors;
    }

    void run() {
      start();
      std::vector<Step> steps;
      for (Index first = 0; first < chain_.length(0); first += batch_steps_, steps.clear()) {
        Index rows = 0;
        for (Index number = first; number < std::min(first + batch_steps_, chain_.length(0)); ++number) {
          const Index running = chain_.list_positions(number, positions_.data() + rows);
          if (p_.cell == CellKind::gru) steps.push_back({number, rows, running, true});
          steps.push_back({number, rows, running, false});
          rows += running;
        }
        sharing_.for_each_share([&](Span units) { project(rows, units); });
        const std::size_t unbroken = sharing_.shares_steps ? 1 : steps.size();
        for (std::size_t i = 0; i < steps.size(); i += unbroken)
          sharing_.for_each_share([&](Span units) { advance({&steps[i], unbroken}, units); });
      }
      finish();
    }

   private:
    struct Step {
      Index number, first_row, rows;  // Its rows in `positions_` and `projected_`.
      bool resets;  // A `gru` has a stage that only resets its state, since its candidate needs that of every unit.
    };

    Panels<T> own_weights(const void* packed, Index depth) const {
      return Panels<T>::packed(static_cast<const T*>(packed), depth)
          .from(0, chain_.direction * p_.gates() * padded_ / V);
    }
    Index state_offset(Index row) const { return (chain_.direction * p_.batch + chain_.sequences[row]) * p_.units; }
    T* saved(Index plane) const {
      return results_[1 + p_.states()] + (chain_.direction * p_.planes() + plane) * p_.positions() * p_.units;
    }

    void start() {
      const Index count = p_.gates() + p_.extras();
      std::fill_n(vectors_, count * padded_, T(0));
      for (Index i = 0; i < count; ++i)
        std::copy_n(inputs_[3] + (chain_.direction * count + i) * p_.units, p_.units, vectors_ + i * padded_);
      for (Index row = 0; row < chain_.size(); ++row)
        for (Index s = 0; s < p_.states(); ++s)
          std::copy_n(inputs_[4 + s] + state_offset(row), p_.units, (s ? second_ : h_[0]) + row * state_pitch_);
    }

    void finish() const {
      for (Index row = 0; row < chain_.size(); ++row)
        for (Index s = 0; s < p_.states(); ++s) {
          const T* const last = s ? second_ : h_[chain_.length(row) % 2];
          std::copy_n(last + row * state_pitch_, p_.units, results_[1 + s] + state_offset(row));
        }
      chain_.for_each_padded_position([&](Index position) {
        std::fill_n(y_ + position * y_pitch_, p_.units, T(0));
        for (Index plane = 0; kernel_.saves_ && plane < p_.planes(); ++plane)
          std::fill_n(saved(plane) + position * p_.units, p_.units, T(0));
      });
    }

    void project(Index rows, Span units) const {
      Scratch scratch;
      Index* const x_rows = scratch.take<Index>(rows);
      for (Index i = 0; i < rows; ++i) x_rows[i] = positions_[i] * p_.features;
      Product<T> product{.rows = rows,
                         .depth = p_.features,
                         .columns = units.size() / V,
                         .a = inputs_[0],
                         .a_rows = x_rows,
                         .a_depth = kernel_.counting_.data(),
                         .c_rows = multiples(scratch, rows, gates_pitch_),
                         .c_column = V,
                         .c_is_far = true,
                         .blocks = kernel_.projection_};
      for (Index g = 0; g < p_.gates(); ++g) {
        const Index column = g * padded_ + units.begin;
        w_.from(0, column / V).set_as_b(product);
        product.c = projected_ + column, product.bias = vectors_ + column;
        multiply(product);
      }
    }

    void advance(std::span<const Step> steps, Span share) const {
      Scratch scratch;
      CellTile<T> tile(p_, p_.directions[chain_.direction], scratch, chain_.size(), sharing_.width, false);
      Index* const tile_rows = scratch.take<Index>(chain_.size());
      Product<T> product{.depth = p_.units,
                         .a_rows = multiples(scratch, chain_.size(), state_pitch_),
                         .a_depth = kernel_.counting_.data(),
                         .c_rows = tile_rows};
      for (const Step& step : steps) advance(step, share, tile, product, tile_rows);
    }

    void advance(const Step& step, Span share, CellTile<T>& tile, Product<T>& product, Index* tile_rows) const {
      const Index gates = p_.gates(), *const rows = chain_.rows.data(), *const positions = &positions_[step.first_row];
      const T *const old_h = h_[step.number % 2], *const projected = projected_ + step.first_row * gates_pitch_;
      const bool is_gru = p_.cell == CellKind::gru, is_linear = p_.cell == CellKind::gru_linear;
      const auto is_due = [&](Index g) { return !is_gru || (g == p_.places[0]) == step.resets; };
      const auto save = [&](const T* values, Index plane) {
        if (kernel_.saves_) tile.give(values, saved(plane), positions, p_.units);
      };
      // Every other step reads the weights backwards, so that it starts with those that are still in the cache.
      const bool backwards = step.number % 2;
      sharing_.for_each_tile(share, backwards, [&](Span units) {
        tile.cover(step.rows, units);
        for (Index i = 0; i < step.rows; ++i) tile_rows[i] = i * units.size();
        // A short row's gates lie evenly, and a wider product keeps more sums under way.
        const Index plane_size = tile.gates[1] - tile.gates[0];
        const bool is_even = units.size() == padded_ && (plane_size == padded_ || padded_ == V);
        const Index together = is_even && p_.cell == CellKind::lstm ? gates : 1;
        product.rows = step.rows, product.columns = together * units.size() / V;
        product.c_column = together > 1 && padded_ == V ? plane_size : V;
        for (Index i = 0; i < gates; i += together) {
          const Index g = backwards ? gates - together - i : i;
          r_.from(0, (g * padded_ + units.begin) / V).set_as_b(product);
          product.a = is_gru && g == 2 ? second_ : old_h;
          product.c = is_linear && g == 2 ? tile.operand : tile.gates[g];
          if (is_due(g)) multiply(product);
        }
        if (is_linear) {
          tile.add(tile.operand, vectors_ + gates * padded_, rows, 0);
          tile.take(tile.gates[2], projected + 2 * padded_, rows, gates_pitch_);
        }
        for (Index g = 0; g < gates; ++g) {
          if (!is_due(g)) continue;
          if (!(is_linear && g == 2)) tile.add(tile.gates[g], projected + g * padded_, rows, gates_pitch_);
          save(tile.gates[g], g);
        }
        if (is_gru || is_linear || kernel_.saves_) tile.take(tile.before, old_h, rows, state_pitch_);
        if (step.resets) {
          tile.reset();
          tile.give(tile.operand, second_, rows, state_pitch_);
          return save(tile.operand, gates + 1);
        }
        if (p_.cell == CellKind::lstm) tile.take(tile.operand, second_, rows, state_pitch_);
        for (Index e = 0; p_.peepholes && e < 3; ++e) tile.take(tile.extras[e], vectors_ + (4 + e) * padded_, rows, 0);
        save(tile.before, gates);
        if (p_.cell == CellKind::lstm || is_linear) save(tile.operand, gates + 1);
        tile.step();
        tile.give(tile.hidden, h_[1 - step.number % 2], rows, state_pitch_);
        tile.give(tile.hidden, y_, positions, y_pitch_);
        if (p_.cell == CellKind::lstm) tile.give(tile.memory, second_, rows, state_pitch_);
      });
    }

    const Recurrence& kernel_;
    const RecurrentProblem& p_;
    const Sharing& sharing_;
    const Chain& chain_;
    const T* const* inputs_;
    T* const* results_;
    Index padded_, state_pitch_, gates_pitch_, y_pitch_;
    Index batch_steps_;  // How many steps' inputs are multiplied at once.
    Panels<T> w_, r_;
    std::vector<Index> positions_;  // Of those steps.
    Block memory_;
    T *y_, *vectors_, *projected_;
    T* h_[2];    // Before an even step, and before an odd one.
    T* second_;  // An LSTM's c, or a `gru`'s reset state.
  };

  RecurrentProblem p_;
  Sharing sharing_;
  bool saves_, prepacked_;
  Neighbours projection_;
  KernelPtr packings_[2];  // Of w and of r.
  std::vector<Index> counting_;
};

}  // namespace

KernelPtr plan_gate_packing(Element element, Index gates, Index units, Index depth, const Options& options) {
  return with_float(element, [&]<class T>(T) -> KernelPtr {
    return std::make_shared<GatePacking<T>>(gates, units, depth, options.threads);
  });
}

KernelPtr plan_recurrence(const RecurrentProblem& problem, bool saves, bool prepacked, const Options& options) {
  return with_float(problem.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<Recurrence<T>>(problem, saves, prepacked, options), options);
  });
}

}  // namespace stridewise
