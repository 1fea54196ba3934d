// A recurrent layer's backward pass. The loop over the steps gives the gradients of the gates' inputs, as one matrix
// with a row for each position. Those of x and of the weights are then a few large products with that matrix.
#include "fused/fused.h"
#include "matmul.h"
#include "sequences/cells.h"
#include "sequences/chains.h"
#include "sequences/panels.h"

namespace stridewise {
namespace {

template <class T>
class RecurrenceGrad final : public Kernel {
  static constexpr Index V = kLanes<T>;
  enum Input { kX, kW, kR, kVectors, kH };

 public:
  RecurrenceGrad(const RecurrentProblem& problem, const std::vector<bool>& wanted, const Options& options)
      : p_(problem),
        sharing_(problem, false, options.threads),
        wanted_(wanted),
        directions_(std::ssize(p_.directions)),
        gate_units_(p_.gates() * p_.units),
        pitch_(odd_lines<T>(directions_ * (gate_units_ + p_.extras() * p_.units))),
        threads_(options.threads) {
    algorithm = sharing_.algorithm + "-grad";
    input_bytes = input_bytes_of(p_);
    for (std::size_t i = 0; i < wanted.size(); ++i)
      if (wanted[i]) output_bytes.push_back(input_bytes[i]);
    for (const Index bytes : result_bytes_of(p_)) input_bytes.push_back(bytes);

    const auto times_gates = [&](Index rows, Index depth, Index columns, bool transposed) {
      return plan_pitched_matmul({p_.element, 1, rows, depth, columns, transposed, false}, pitch_, options);
    };
    dx_ = times_gates(p_.positions(), directions_ * gate_units_, p_.features, false);
    dw_ = times_gates(directions_ * gate_units_, p_.positions(), p_.features, true);
    dr_ = times_gates(is_gru() ? 2 * p_.units : gate_units_, p_.positions(), p_.units, true);
    candidate_dr_ = times_gates(p_.units, p_.positions(), p_.units, true);
    column_sums_ = plan_sum({p_.element, 1, p_.positions(), pitch_, 1}, false, options);
    for (Index d = 0; d < directions_; ++d)
      for (Index k = 0; k < gate_units_; ++k) recurrent_columns_.push_back(recurrent_column(d, k / p_.units) + k % p_.units);
    table_bytes = std::ssize(recurrent_columns_) * Index(sizeof(Index));
  }

  void run(void* const* buffers) const override {
    Arrays arrays{.inputs = reinterpret_cast<T* const*>(buffers)};
    arrays.cotangents = arrays.inputs + kH + p_.states() + p_.has_lengths;
    arrays.lengths = static_cast<const std::int64_t*>(p_.has_lengths ? buffers[kH + p_.states()] : nullptr);
    for (std::size_t i = 0, next = input_bytes.size(); i < wanted_.size(); ++i)
      if (wanted_[i]) arrays.gradients[i] = static_cast<T*>(buffers[next++]);

    const Index packed_size = Panels<T>::size_for(gate_units_, p_.units);
    const Block gates(p_.positions() * pitch_ * Index(sizeof(T))), packed(directions_ * packed_size * Index(sizeof(T)));
    arrays.gates = gates.data<T>();
    parallel_for(directions_, threads_for(double(packed_size), threads_), [&](Index d) {
      const T* const r = arrays.inputs[kR] + d * gate_units_ * p_.units;
      arrays.r[d] = pack_panels(packed.data<T>() + d * packed_size, r, p_.units, gate_units_, p_.units);
    });
    sharing_.for_each_chain(p_, arrays.lengths, [&](const Chain& chain) { Pass(*this, chain, arrays).run(); });
    if (arrays.gradients[kX]) run_product(*dx_, arrays.gates, arrays.inputs[kW], arrays.gradients[kX]);
    if (arrays.gradients[kW]) input_weight_grad(arrays);
    if (arrays.gradients[kR]) recurrent_weight_grad(arrays);
    if (arrays.gradients[kVectors]) vector_grad(arrays);
  }

 private:
  struct Arrays {
    T* const* inputs;
    T* const* cotangents = nullptr;  // Of y and of each last state. The workspace follows them.
    const std::int64_t* lengths = nullptr;
    T* gradients[kH + 2] = {};  // Null where one is not wanted.
    T* gates = nullptr;         // The matrix: every direction's gates, and then every direction's extras.
    Panels<T> r[2] = {};
  };

  bool is_gru() const { return p_.cell == CellKind::gru || p_.cell == CellKind::gru_linear; }
  Index gate_column(Index direction, Index gate) const { return direction * gate_units_ + gate * p_.units; }
  Index extra_column(Index direction, Index extra) const {
    return directions_ * gate_units_ + (direction * p_.extras() + extra) * p_.units;
  }
  // Where the gradient of a gate's recurrent product lies.
  Index recurrent_column(Index direction, Index gate) const {
    return p_.cell == CellKind::gru_linear && gate == 2 ? extra_column(direction, 0) : gate_column(direction, gate);
  }
  T* saved(const Arrays& arrays, Index direction, Index plane) const {
    return arrays.cotangents[1 + p_.states()] + (direction * p_.planes() + plane) * p_.positions() * p_.units;
  }

  static void run_product(const Kernel& product, T* a, T* b, T* c) {
    void* const buffers[] = {a, b, c};
    product.run(buffers);
  }

  void input_weight_grad(const Arrays& arrays) const {
    if (!arrays.lengths) return run_product(*dw_, arrays.gates, arrays.inputs[kX], arrays.gradients[kW]);
    // The padding may hold NaN, which its gradient of zero would not cancel.
    const Block x(input_bytes[kX]);
    std::memcpy(x.data(), arrays.inputs[kX], input_bytes[kX]);
    for (Index n = 0; n < p_.batch; ++n)
      Chain(p_, 0, {n, n + 1}, arrays.lengths).for_each_padded_position([&](Index position) {
        std::fill_n(x.data<T>() + position * p_.features, p_.features, T(0));
      });
    run_product(*dw_, arrays.gates, x.data<T>(), arrays.gradients[kW]);
  }

  void recurrent_weight_grad(const Arrays& arrays) const {
    for (Index d = 0; d < directions_; ++d) {
      T* const dr = arrays.gradients[kR] + d * gate_units_ * p_.units;
      run_product(*dr_, arrays.gates + gate_column(d, 0), saved(arrays, d, p_.gates()), dr);
      if (!is_gru()) continue;
      T* const state = saved(arrays, d, p_.gates() + (p_.cell == CellKind::gru));
      run_product(*candidate_dr_, arrays.gates + recurrent_column(d, 2), state, dr + 2 * p_.units * p_.units);
    }
  }

  void vector_grad(const Arrays& arrays) const {
    const Block sums(pitch_ * Index(sizeof(T)));
    void* const buffers[] = {arrays.gates, sums.data()};
    column_sums_->run(buffers);
    T* next = arrays.gradients[kVectors];
    for (Index d = 0; d < directions_; ++d) {
      next = std::copy_n(sums.data<T>() + gate_column(d, 0), gate_units_, next);
      next = std::copy_n(sums.data<T>() + extra_column(d, 0), p_.extras() * p_.units, next);
    }
  }

  // One chain's way back through the steps.
  class Pass {
   public:
    Pass(const RecurrenceGrad& kernel, const Chain& chain, const Arrays& arrays)
        : kernel_(kernel),
          p_(kernel.p_),
          sharing_(kernel.sharing_),
          chain_(chain),
          arrays_(arrays),
          state_pitch_(odd_lines<T>(sharing_.padded_units)),
          memory_(2 * chain.size() * state_pitch_ * Index(sizeof(T))),
          states_{memory_.data<T>(), memory_.data<T>() + chain.size() * state_pitch_} {}

    void run() {
      start();
      const Index all = kernel_.gate_units_, looped = p_.cell == CellKind::gru ? 2 * p_.units : all;
      Step step{std::vector<Index>(chain_.size())}, later = step;
      for (Index number = chain_.length(0) - 1; number >= -1; --number, std::swap(step, later)) {
        step.rows = number < 0 ? 0 : chain_.list_positions(number, step.positions.data());
        sharing_.for_each_share([&](Span units) {
          pull_back(later, {0, looped}, units, states_[0], true);
          retreat(step, units, false);
        });
        if (p_.cell != CellKind::gru) continue;
        sharing_.for_each_share([&](Span units) {
          pull_back(step, {looped, all}, units, states_[1], false);
          retreat(step, units, true);
        });
      }
      for (Index s = 0; s < p_.states(); ++s)
        for (Index row = 0; arrays_.gradients[kH + s] && row < chain_.size(); ++row)
          std::copy_n(states_[s] + row * state_pitch_, p_.units, arrays_.gradients[kH + s] + state_offset(row));
    }

   private:
    struct Step {
      std::vector<Index> positions;
      Index rows = 0;
    };

    Index state_offset(Index row) const { return (chain_.direction * p_.batch + chain_.sequences[row]) * p_.units; }

    void start() {
      const Index d = chain_.direction;
      for (Index s = 0; s < p_.states(); ++s)
        for (Index row = 0; row < chain_.size(); ++row)
          load_row(states_[s] + row * state_pitch_, arrays_.cotangents[1 + s] + state_offset(row), p_.units);
      chain_.for_each_padded_position([&](Index position) {
        T* const row = arrays_.gates + position * kernel_.pitch_;
        std::fill_n(row + kernel_.gate_column(d, 0), kernel_.gate_units_, T(0));
        std::fill_n(row + kernel_.extra_column(d, 0), p_.extras() * p_.units, T(0));
      });
    }

    // Multiplies the gradients of a step's gates by those `rows` of r.
    void pull_back(const Step& step, Span rows, Span units, T* target, bool accumulate) const {
      Scratch scratch;
      Index* const gate_rows = scratch.take<Index>(step.rows);
      for (Index i = 0; i < step.rows; ++i) gate_rows[i] = step.positions[i] * kernel_.pitch_;
      Product<T> product{.rows = step.rows,
                         .depth = rows.size(),
                         .columns = ceil_div(std::min(units.end, p_.units) - units.begin, V),
                         .a = arrays_.gates,
                         .a_rows = gate_rows,
                         .a_depth = &kernel_.recurrent_columns_[chain_.direction * kernel_.gate_units_ + rows.begin],
                         .c = target + units.begin,
                         .c_rows = multiples(scratch, step.rows, state_pitch_),
                         .c_column = V,
                         .accumulate = accumulate};
      arrays_.r[chain_.direction].from(rows.begin, units.begin / V).set_as_b(product);
      multiply(product);
    }

    // The gates' functions are applied again, which costs less than saving both their values and their slopes.
    void retreat(const Step& step, Span share, bool resets) const {
      const Index d = chain_.direction, gates = p_.gates(), units = p_.units;
      const Index *const rows = chain_.rows.data(), *const positions = step.positions.data();
      const bool is_lstm = p_.cell == CellKind::lstm;
      const auto is_due = [&](Index g) { return p_.cell != CellKind::gru || (g == p_.places[0]) == resets; };
      Scratch scratch;
      CellTile<T> tile(p_, p_.directions[d], scratch, chain_.size(), sharing_.width, true);
      const auto restore = [&](T* values, Index plane) {
        tile.take(values, kernel_.saved(arrays_, d, plane), positions, units);
      };
      const auto put = [&](const T* values, Index column) {
        tile.give(values, arrays_.gates + column, positions, kernel_.pitch_);
      };
      sharing_.for_each_tile(share, false, [&](Span covered) {
        tile.cover(step.rows, covered);
        for (Index g = 0; g < gates; ++g)
          if (is_due(g)) restore(tile.gates[g], g);
        if (kernel_.is_gru()) restore(tile.before, gates);
        if (is_lstm || p_.cell == CellKind::gru_linear) restore(tile.operand, gates + 1);
        for (Index e = 0; p_.peepholes && e < 3; ++e)
          tile.take(tile.extras[e], arrays_.inputs[kVectors] + (7 * d + 4 + e) * units, rows, 0);
        tile.take(tile.d_hidden, states_[0], rows, state_pitch_);
        if (is_lstm || resets) tile.take(tile.d_memory, states_[1], rows, state_pitch_);
        if (resets) {
          tile.reset(), tile.reset_grad();
        } else {
          tile.add(tile.d_hidden, arrays_.cotangents[0] + d * units, positions, kernel_.directions_ * units);
          tile.step(), tile.step_grad();
        }
        tile.give(tile.d_hidden, states_[0], rows, state_pitch_);
        if (is_lstm) tile.give(tile.d_memory, states_[1], rows, state_pitch_);
        for (Index g = 0; g < gates; ++g)
          if (is_due(g)) put(tile.slopes[g], kernel_.gate_column(d, g));
        for (Index e = 0; e < p_.extras(); ++e) put(tile.extras[e], kernel_.extra_column(d, e));
      });
    }

    const RecurrenceGrad& kernel_;
    const RecurrentProblem& p_;
    const Sharing& sharing_;
    const Chain& chain_;
    const Arrays& arrays_;
    Index state_pitch_;
    Block memory_;
    T* states_[2];  // The gradient of h, and that of an LSTM's c or of a `gru`'s reset state.
  };

  RecurrentProblem p_;
  Sharing sharing_;
  std::vector<bool> wanted_;
  Index directions_, gate_units_, pitch_;
  int threads_;
  KernelPtr dx_, dw_, dr_, candidate_dr_, column_sums_;
  std::vector<Index> recurrent_columns_;  // For each row of each direction's r.
};

}  // namespace

KernelPtr plan_recurrence_grad(const RecurrentProblem& problem, const std::vector<bool>& wanted,
                               const Options& options) {
  return with_float(problem.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<RecurrenceGrad<T>>(problem, wanted, options), options);
  });
}

}  // namespace stridewise
