#include "conv/transform.h"

namespace stridewise {
namespace {

// Points near 1 that are close to each other's reciprocals round least. All are exact in binary.
constexpr double point(int points, int pair) {
  constexpr double by_pairs[3][3] = {{1}, {0.625, 1.5}, {1, 0.5, 2}};
  return by_pairs[points / 2 - 2][pair];
}

constexpr double power(double base, int exponent) { return exponent ? base * power(base, exponent - 1) : 1; }

// Coefficient k of the product of (u - p^2) over every pair but `skipped`.
constexpr double coefficient(int points, int skipped, int k) {
  double terms[4] = {1};
  for (int pair = 0; pair < points / 2 - 1; ++pair)
    for (int i = 3; i >= 0 && pair != skipped; --i)
      terms[i] = (i ? terms[i - 1] : 0) - terms[i] * power(point(points, pair), 2);
  return terms[k];
}

// The weight of tap j at point i. Point 0 is zero, points 2q + 1 and 2q + 2 are pair q, and the last is infinity.
double weight_coefficient(const TileShape& shape, Index i, Index j) {
  const int n = int(shape.points);
  if (i == n - 1) return j == shape.taps - 1;
  const auto at = [&](Index k) { return k == 0 ? 0 : point(n, int(k - 1) / 2) * (k % 2 ? 1 : -1); };
  double scale = 1;
  for (Index k = 0; k < n - 1; ++k) scale *= k == i ? 1 : at(i) - at(k);
  return power(at(i), int(j)) / scale;
}

template <class T>
using Pass = typename TransformChain<T>::Pass;

// Calls `body` with the In vectors of each line of each item, and a function that stores its results.
template <class T, int In, class Body>
SW_INLINE void for_each_line(const Pass<T>& pass, const T* from, T* to, Index items, Body&& body) {
  const Index from_step = pass.from_step, from_item = pass.from_item, to_step = pass.to_step, to_item = pass.to_item;
  for (const auto& [from_line, to_line] : pass.lines) {
    const T* source = from + from_line;
    T* target = to + to_line;
    for (Index item = 0; item < items; ++item, source += from_item, target += to_item) {
      Vec<T> in[In];
      SW_EACH(i, In) in[i] = in_register(load(source + i * from_step));
      body(in, item, [&](Index i, Vec<T> value) SW_LAMBDA { store(target + i * to_step, value); });
    }
  }
}

// The sum over k of coefficient k times in[first + 2k].
template <class T, int N, int Skipped, int First>
SW_INLINE Vec<T> alternate_sum(const Vec<T> (&in)[N]) {
  constexpr int degree = N / 2 - 1 - (Skipped >= 0);
  Vec<T> sum = in[First + 2 * degree];
  unroll<degree>([&](auto k) SW_LAMBDA {
    constexpr T factor = T(coefficient(N, Skipped, k));
    sum += factor * in[First + 2 * k];
  });
  return sum;
}

template <class T, int N>
bool input_pass(const Pass<T>& pass, const T* from, T* to, Index items, const T*) {
  for_each_line<T, N>(pass, from, to, items, [](const Vec<T>(&in)[N], Index, auto&& put) SW_LAMBDA {
    put(0, alternate_sum<T, N, -1, 0>(in));
    unroll<N / 2 - 1>([&](auto q) SW_LAMBDA {
      constexpr T p = T(point(N, q));
      const Vec<T> even = alternate_sum<T, N, q, 2>(in), odd = alternate_sum<T, N, q, 1>(in);
      put(2 * q + 1, even + p * odd), put(2 * q + 2, even - p * odd);
    });
    put(N - 1, alternate_sum<T, N, -1, 1>(in));
  });
  return true;
}

template <class T, int N, int M, bool Last>
bool output_pass(const Pass<T>& pass, const T* from, T* to, Index items, const T* bias) {
  FiniteCheck<T> check;
  for_each_line<T, N>(pass, from, to, items, [&](const Vec<T>(&in)[N], Index item, auto&& put) SW_LAMBDA {
    Vec<T> out[M];
    unroll<N / 2 - 1>([&](auto q) SW_LAMBDA {
      const Vec<T> folded[2] = {in[2 * q + 1] + in[2 * q + 2], in[2 * q + 1] - in[2 * q + 2]};
      unroll<M>([&](auto k) SW_LAMBDA {
        constexpr T factor = T(power(point(N, decltype(q)::value), k));
        if constexpr (decltype(q)::value > 0)
          out[k] += factor * folded[k % 2];
        else if constexpr (k == 0)
          out[k] = in[0] + folded[0];
        else if constexpr (k == M - 1)
          out[k] = in[N - 1] + factor * folded[k % 2];
        else
          out[k] = factor * folded[k % 2];
      });
    });
    if constexpr (Last) {
      // Every point reaches the first output or the last.
      check(out[0] + out[M - 1]);
      if (bias) unroll<M>([&](auto k) SW_LAMBDA { out[k] += load(bias + item * kLanes<T>); });
    }
    unroll<M>([&](auto k) SW_LAMBDA { put(k, out[k]); });
  });
  return check.passed();
}

template <class T, int N, int M>
bool output_adjoint_pass(const Pass<T>& pass, const T* from, T* to, Index items, const T*) {
  for_each_line<T, M>(pass, from, to, items, [](const Vec<T>(&in)[M], Index, auto&& put) SW_LAMBDA {
    put(0, in[0]);
    unroll<N / 2 - 1>([&](auto q) SW_LAMBDA {
      constexpr T p = T(point(N, q));
      Vec<T> folded[2] = {in[0], in[1]};
      unroll<M - 2>([&](auto k) SW_LAMBDA {
        constexpr T factor = T(power(point(N, decltype(q)::value), k / 2 * 2 + 2));
        folded[k % 2] += factor * in[k + 2];
      });
      put(2 * q + 1, folded[0] + p * folded[1]), put(2 * q + 2, folded[0] - p * folded[1]);
    });
    put(N - 1, in[M - 1]);
  });
  return true;
}

template <class T, int In>
bool matrix_pass(const Pass<T>& pass, const T* from, T* to, Index items, const T*) {
  const T* const matrix = pass.matrix.data();
  const Index count = pass.count;
  for_each_line<T, In>(pass, from, to, items, [&](const Vec<T>(&in)[In], Index, auto&& put) SW_LAMBDA {
    for (Index i = 0; i < count; ++i) {
      Vec<T> sum = matrix[i * In] * in[0];
      unroll<In - 1>([&](auto j) SW_LAMBDA { sum += matrix[i * In + j + 1] * in[j + 1]; });
      put(i, sum);
    }
  });
  return true;
}

std::pair<Index, Index> lengths(Transform kind, const TileShape& shape) {
  switch (kind) {
    case Transform::input: return {shape.points, shape.points};
    case Transform::output: return {shape.points, shape.outputs};
    case Transform::output_adjoint: return {shape.outputs, shape.points};
    case Transform::weight: return {shape.taps, shape.points};
    default: return {shape.points, shape.taps};
  }
}

template <class T>
void choose_function(Pass<T>& pass, Transform kind, const TileShape& shape, bool last) {
  if (kind == Transform::weight || kind == Transform::weight_adjoint) {
    const auto [in, out] = lengths(kind, shape);
    for (Index i = 0; i < out; ++i)
      for (Index j = 0; j < in; ++j)
        pass.matrix.push_back(
            T(kind == Transform::weight ? weight_coefficient(shape, i, j) : weight_coefficient(shape, j, i)));
    return with_constant<8>(in, [&](auto n) { pass.run = matrix_pass<T, n>; });
  }
  with_constant<3>(shape.points / 2 - 1, [&](auto pairs) {
    constexpr int N = 2 * pairs + 2;
    with_constant<N - 2>(shape.outputs - 1, [&](auto more) {
      constexpr int M = more + 1;
      pass.run = kind == Transform::input            ? input_pass<T, N>
                 : kind == Transform::output_adjoint ? output_adjoint_pass<T, N, M>
                 : last                              ? output_pass<T, N, M, true>
                                                     : output_pass<T, N, M, false>;
    });
  });
}

}  // namespace

template <class T>
TransformChain<T>::TransformChain(Transform kind, const std::vector<TileShape>& shapes, const Side& from,
                                  const Side& to) {
  const int rank = int(shapes.size());
  int last = 0;
  Coord extent{};
  for (int a = 0; a < rank; ++a) {
    extent[a] = lengths(kind, shapes[a]).first;
    if (shapes[a].points > 1) last = a;
  }
  Side source = from;
  for (int a = 0; a < rank; ++a) {
    if (shapes[a].points == 1) continue;
    extent[a] = lengths(kind, shapes[a]).second;
    // The spare line keeps the elements of one transform out of each other's cache sets.
    const Index cell = kMaxItems * kLanes<T> + 64 / Index(sizeof(T));
    const Side target = a == last ? to : Side{dense_strides(rank, extent, cell), kLanes<T>};
    if (a != last) half_ = std::max(half_, volume(rank, extent) * cell);
    Pass pass{nullptr, {}, source.strides[a], source.item, target.strides[a], target.item, extent[a], {}};
    Coord lines = extent;
    lines[a] = 1;
    for_each_point(rank, lines, [&](const Coord& at) {
      pass.lines.emplace_back(dot(rank, at, source.strides), dot(rank, at, target.strides));
    });
    choose_function<T>(pass, kind, shapes[a], a == last);
    passes_.push_back(std::move(pass));
    source = target;
  }
}

double transform_cycles(Transform kind, const std::vector<TileShape>& shapes) {
  using namespace tuning::winograd;
  double cells = 1, cycles = 0;
  for (const TileShape& shape : shapes) cells *= lengths(kind, shape).first;
  for (const TileShape& shape : shapes) {
    if (shape.points == 1) continue;
    const auto [in, out] = lengths(kind, shape);
    const bool dense = kind == Transform::weight || kind == Transform::weight_adjoint;
    const double per_point = shape.points == 8 ? kEightPointCycles : kPointCycles;
    cycles += cells / in * (dense ? in * out * kMatrixEntryCycles + kMatrixCycles : shape.points * per_point);
    cells = cells / in * out;
  }
  return cycles;
}

template class TransformChain<float>;
template class TransformChain<double>;

}  // namespace stridewise
