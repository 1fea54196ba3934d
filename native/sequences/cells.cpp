#include "sequences/cells.h"

#include "sequences/functions.h"
#include "sequences/panels.h"

namespace stridewise {
namespace {

enum LstmRole { kInput, kForget, kCandidate, kOutput };
enum GruRole { kReset, kUpdate };  // Its candidate's role is an LSTM's.

// Calls `body(at)` for each vector of some planes, where at(plane) is that vector itself.
template <class T, class Body>
SW_INLINE void for_each_cell(Index count, Body&& body) {
  using Aliased = typename VectorOf<T, kVectorBytes>::unaligned;
  for (Index i = 0; i < count; i += kLanes<T>)
    body([i](T* plane) SW_LAMBDA -> Aliased& { return *reinterpret_cast<Aliased*>(plane + i); });
}

// Replaces `count` values, a whole number of bundles, by the function of each, and leaves its derivative in `slopes`.
// Where the value alone does not give that, `inputs` keeps what it was computed from.
template <class T>
void apply_gate_function(const GateFunction& function, T* values, T* slopes, T* inputs, Index count) {
  using Kind = GateFunction::Kind;
  using V = Vec<T>;
  const T alpha = T(function.alpha), beta = T(function.beta);
  const V zero{}, one = splat(T(1));
  const auto set = [&](T* target, auto&& of) SW_LAMBDA {
    for (Index i = 0; target && i < count; i += kLanes<T>) store(target + i, of(load(inputs + i), load(values + i)));
  };
  if (function.kind != Kind::sigmoid && function.kind != Kind::tanh) std::copy_n(values, count, inputs);
  switch (function.kind) {
    case Kind::sigmoid:
      kSigmoid<T>(values, count);
      return set(slopes, [](V, V y) SW_LAMBDA { return y * (1 - y); });
    case Kind::tanh:
      kTanh<T>(values, count);
      return set(slopes, [](V, V y) SW_LAMBDA { return 1 - y * y; });
    case Kind::relu:
      set(slopes, [&](V x, V) SW_LAMBDA { return x > 0 ? one : zero; });
      return set(values, [&](V x, V) SW_LAMBDA { return at_least(x, zero); });
    case Kind::affine:
      set(slopes, [&](V, V) SW_LAMBDA { return splat(alpha); });
      return set(values, [&](V x, V) SW_LAMBDA { return x * alpha + beta; });
    case Kind::leaky_relu:
      set(slopes, [&](V x, V) SW_LAMBDA { return x < 0 ? splat(alpha) : one; });
      return set(values, [&](V x, V) SW_LAMBDA { return x < 0 ? x * alpha : x; });
    case Kind::thresholded_relu:
      set(slopes, [&](V x, V) SW_LAMBDA { return x <= alpha ? zero : one; });
      return set(values, [&](V x, V) SW_LAMBDA { return x <= alpha ? zero : x; });
    case Kind::scaled_tanh:
      set(values, [&](V x, V) SW_LAMBDA { return x * beta; });
      kTanh<T>(values, count);
      set(slopes, [&](V, V y) SW_LAMBDA { return (1 - y * y) * (alpha * beta); });
      return set(values, [&](V, V y) SW_LAMBDA { return y * alpha; });
    case Kind::hard_sigmoid:
      set(values, [&](V x, V) SW_LAMBDA { return x * alpha + beta; });
      set(slopes, [&](V, V y) SW_LAMBDA { return y < 0 ? zero : y > 1 ? zero : splat(alpha); });
      return set(values, [&](V, V y) SW_LAMBDA { return at_most(at_least(y, zero), one); });
    case Kind::elu:
      kExpm1<T>(values, count);
      set(slopes, [&](V x, V y) SW_LAMBDA { return x < 0 ? (y + 1) * alpha : one; });
      return set(values, [&](V x, V y) SW_LAMBDA { return x < 0 ? y * alpha : x; });
    case Kind::softsign:
      set(values, [](V x, V) SW_LAMBDA { return 1 + magnitude<T>(x); });
      set(slopes, [](V, V y) SW_LAMBDA { return 1 / (y * y); });
      return set(values, [](V x, V y) SW_LAMBDA { return x / y; });
    case Kind::softplus:
      set(values, [](V x, V) SW_LAMBDA { return -magnitude<T>(x); });
      kExp<T>(values, count);
      set(slopes, [&](V x, V y) SW_LAMBDA { return (x < 0 ? y : one) / (1 + y); });
      kLog1p<T>(values, count);
      return set(values, [&](V x, V y) SW_LAMBDA { return y + at_least(x, zero); });
  }
}

}  // namespace

template <class T>
CellTile<T>::CellTile(const RecurrentProblem& problem, const Direction& direction, Scratch& scratch, Index most_rows,
                      Index most_width, bool has_slopes)
    : problem_(problem), direction_(direction) {
  const Index size = round_up(most_rows * most_width, Bundle<T>::kSize);
  const auto plane = [&] { return scratch.take<T>(odd_lines<T>(size)); };
  // These lie together, so that one product can fill them all.
  T* const first = scratch.take<T>(kMostGates * size);
  for (Index g = 0; g < kMostGates; ++g) gates[g] = first + g * size;
  for (T** own : {&before, &operand, &hidden, &memory, &squashed_, &spare_, extras, extras + 1, extras + 2})
    *own = plane();
  if (!has_slopes) return;
  for (T** own : {&d_hidden, &d_memory, &squashed_slope_, slopes, slopes + 1, slopes + 2, slopes + 3}) *own = plane();
}

template <class T>
void CellTile<T>::cover(Index rows, Span units) {
  rows_ = rows, width_ = units.size(), first_ = units.begin;
  real_units_ = std::min(units.end, problem_.units) - units.begin;
  count_ = round_up(rows * width_, Bundle<T>::kSize);
}

template <class T>
void CellTile<T>::take(T* plane, const T* array, const Index* positions, Index pitch) const {
  for (Index i = 0; i < rows_; ++i) load_row(plane + i * width_, array + positions[i] * pitch + first_, real_units_);
}

template <class T>
void CellTile<T>::add(T* plane, const T* array, const Index* positions, Index pitch) const {
  const Index units = real_units_;
  for (Index i = 0; i < rows_; ++i, plane += width_) {
    const T* const row = array + positions[i] * pitch + first_;
    for (Index u = 0; u < units; u += kLanes<T>)
      store(plane + u, load(plane + u) + load_some(row + u, units - u, row + units));
  }
}

template <class T>
void CellTile<T>::give(const T* plane, T* array, const Index* positions, Index pitch) const {
  for (Index i = 0; i < rows_; ++i) store_row(array + positions[i] * pitch + first_, plane + i * width_, real_units_);
}

template <class T>
T* CellTile<T>::peephole(Index role) const {
  const Index place = problem_.places[role];
  return extras[place - (place > problem_.places[kCandidate])];
}

template <class T>
void CellTile<T>::activate(Index role, Index function) {
  T *const values = gate(role), *const slopes = slope(role), *const unclipped = hidden;  // That is written last.
  const Vec<T> high = splat(T(problem_.clip)), low = -high;
  const bool clips = problem_.clip < HUGE_VAL;
  for_each_cell<T>(clips ? count_ : 0, [&](auto at) SW_LAMBDA {
    at(unclipped) = at(values);
    at(values) = at_most(at_least<Vec<T>>(at(values), low), high);
  });
  apply_gate_function(direction_.functions[function], values, slopes, spare_, count_);
  for_each_cell<T>(clips && slopes ? count_ : 0, [&](auto at) SW_LAMBDA {
    at(slopes) = magnitude<T>(at(unclipped)) > high ? Vec<T>{} : Vec<T>(at(slopes));
  });
}

template <class T>
void CellTile<T>::step() {
  if (problem_.cell == CellKind::lstm) return lstm_step();
  if (problem_.cell != CellKind::rnn) return gru_step();
  activate(0, 0);
  std::copy_n(gates[0], count_, hidden);
}

template <class T>
void CellTile<T>::step_grad() {
  if (problem_.cell == CellKind::lstm) return lstm_step_grad();
  if (problem_.cell != CellKind::rnn) return gru_step_grad();
  T *const dz = slopes[0], *const dh = d_hidden;
  for_each_cell<T>(count_, [=](auto at) SW_LAMBDA { at(dz) *= at(dh), at(dh) = Vec<T>{}; });
}

template <class T>
void CellTile<T>::lstm_step() {
  T *const i = gate(kInput), *const f = gate(kForget), *const g = gate(kCandidate), *const o = gate(kOutput);
  T *const old_c = operand, *const c = memory, *const squashed = squashed_, *const h = hidden;
  const auto peep = [&](Index role, T* cell) {
    T *const z = gate(role), *const weight = peephole(role);
    for_each_cell<T>(problem_.peepholes ? count_ : 0, [=](auto at) SW_LAMBDA { at(z) += at(weight) * at(cell); });
  };
  peep(kInput, old_c), activate(kInput, 0);
  if (problem_.coupled)
    for_each_cell<T>(count_, [=](auto at) SW_LAMBDA { at(f) = 1 - at(i); });
  else
    peep(kForget, old_c), activate(kForget, 0);
  activate(kCandidate, 1);
  for_each_cell<T>(count_, [=](auto at) SW_LAMBDA { at(squashed) = at(c) = at(f) * at(old_c) + at(i) * at(g); });
  peep(kOutput, c), activate(kOutput, 0);
  apply_gate_function(direction_.functions[2], squashed, squashed_slope_, spare_, count_);
  for_each_cell<T>(count_, [=](auto at) SW_LAMBDA { at(h) = at(o) * at(squashed); });
}

template <class T>
void CellTile<T>::lstm_step_grad() {
  using V = Vec<T>;
  T *const i = gate(kInput), *const f = gate(kForget), *const g = gate(kCandidate), *const o = gate(kOutput);
  T *const di = slope(kInput), *const df = slope(kForget), *const dg = slope(kCandidate), *const d_o = slope(kOutput);
  T *const pi = peephole(kInput), *const pf = peephole(kForget), *const po = peephole(kOutput);
  const bool peeps = problem_.peepholes, coupled = problem_.coupled;
  for_each_cell<T>(count_, [&](auto at) SW_LAMBDA {
    const V dh = at(d_hidden), old_c = at(operand);
    at(d_o) *= dh * at(squashed_);
    V dc = at(d_memory) + dh * at(o) * at(squashed_slope_);
    if (peeps) dc += at(d_o) * at(po);
    at(di) *= dc * (coupled ? at(g) - old_c : V(at(g)));
    at(df) = coupled ? V{} : at(df) * dc * old_c;
    at(dg) *= dc * at(i);
    at(d_memory) = dc * at(f), at(d_hidden) = V{};
    if (!peeps) return;
    at(d_memory) += at(di) * at(pi) + at(df) * at(pf);
    at(pi) = at(di) * old_c, at(pf) = at(df) * old_c, at(po) = at(d_o) * at(memory);
  });
}

template <class T>
void CellTile<T>::reset() {
  activate(kReset, 0);
  T *const r = gate(kReset), *const old_h = before, *const kept = operand;
  for_each_cell<T>(count_, [=](auto at) SW_LAMBDA { at(kept) = at(r) * at(old_h); });
}

template <class T>
void CellTile<T>::reset_grad() {
  T *const r = gate(kReset), *const dr = slope(kReset);
  for_each_cell<T>(count_, [&](auto at) SW_LAMBDA {
    at(dr) *= at(d_memory) * at(before);
    at(d_hidden) += at(d_memory) * at(r);
  });
}

template <class T>
void CellTile<T>::gru_step() {
  T *const r = gate(kReset), *const z = gate(kUpdate), *const n = gate(kCandidate);
  T *const old_h = before, *const recurrent = operand, *const h = hidden;
  if (problem_.cell == CellKind::gru_linear) {
    activate(kReset, 0);
    for_each_cell<T>(count_, [=](auto at) SW_LAMBDA { at(n) += at(r) * at(recurrent); });
  }
  activate(kUpdate, 0), activate(kCandidate, 1);
  for_each_cell<T>(count_, [=](auto at) SW_LAMBDA { at(h) = (1 - at(z)) * at(n) + at(z) * at(old_h); });
}

template <class T>
void CellTile<T>::gru_step_grad() {
  T *const r = gate(kReset), *const z = gate(kUpdate), *const n = gate(kCandidate);
  T *const dr = slope(kReset), *const dz = slope(kUpdate), *const dn = slope(kCandidate);
  const bool is_linear = problem_.cell == CellKind::gru_linear;
  for_each_cell<T>(count_, [&](auto at) SW_LAMBDA {
    const Vec<T> dh = at(d_hidden);
    at(dz) *= dh * (at(before) - at(n));
    at(dn) *= dh * (1 - at(z));
    at(d_hidden) = dh * at(z);
    if (is_linear) at(dr) *= at(dn) * at(operand), at(extras[0]) = at(dn) * at(r);
  });
}

template class CellTile<float>;
template class CellTile<double>;

}  // namespace stridewise
