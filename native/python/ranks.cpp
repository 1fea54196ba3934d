// The Python face of ranks/ranks.h.
#include "ranks/ranks.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/arrays.h"
#include "python/unlocked.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

using OrderAxisTuples = std::vector<std::tuple<Index, Index, Index, Index, Index, Index, Border>>;

OrderProblem checked_problem(Element element, const OrderAxisTuples& axes, nb::bytes footprint, std::uint64_t constant) {
  const auto* const flags = static_cast<const std::uint8_t*>(footprint.data());
  OrderProblem problem{element, {}, {flags, flags + footprint.size()}, constant};
  require(!axes.empty(), "an order filter needs an axis");
  double taps = 1;
  for (const auto& [size, out, kernel, stride, dilation, before, border] : axes) {
    require(std::min({size, out, kernel, stride, dilation}) > 0, "sizes and steps must be positive");
    require(double(out) * stride + double(kernel) * dilation + std::abs(double(before)) < 0x1p48,
            "the windows reach too far");
    problem.axes.push_back({size, out, kernel, stride, dilation, before, border});
    taps *= kernel;
  }
  require(taps < 0x1p62, "the window has too many taps");
  require(!footprint.size() || footprint.size() == taps, "the footprint does not have the window's size");
  require(!footprint.size() || std::count(flags, flags + footprint.size(), 0) < taps, "the footprint is empty");
  return problem;
}

// The buffers of a call. An array comes with whether its bytes are swapped.
struct Operands {
  using Array = std::tuple<nb::object, bool>;

  Operands(const OrderProblem& problem, const Array& source, const Array& result, bool writes_result = true)
      : x(view_array(views, std::get<0>(source), problem.element, std::get<1>(source), false)),
        y(view_array(views, std::get<0>(result), problem.element, std::get<1>(result), writes_result)) {
    require(x.shape.size() == problem.axes.size() && y.shape.size() == x.shape.size(), "an array has another rank");
    for (std::size_t a = 0; a < x.shape.size(); ++a)
      require(x.shape[a] == problem.axes[a].size && y.shape[a] == problem.axes[a].out, "an array has another shape");
  }

  template <class T>
  T* contiguous(nb::handle array, Index count, bool writable) {
    const Py_buffer& view = views.add(array, writable);
    require(view.itemsize == sizeof(T) && view.len == count * view.itemsize, "an array does not have the planned size");
    is_ready<true>(view);
    return static_cast<T*>(view.buf);
  }

  Heights heights(const OrderProblem& problem, nb::handle array, int channel_axis) {
    require(problem.taps() < Index(1) << 31, "the window has too many taps");
    if (array.is_none()) return {};
    require(channel_axis < std::ssize(problem.axes), "there is no such axis");
    const OrderAxis channels = channel_axis < 0 ? OrderAxis{1, 1, 1, 1, 1, 0, {}} : problem.axes[channel_axis];
    require(channels.out == channels.size && channels.kernel == 1 && channels.stride == 1 && channels.before == 0,
            "channels cannot be filtered");
    return {contiguous<double>(array, channels.size * problem.taps(), false), channel_axis};
  }

  Views views{6};
  ArrayView x, y;
};

using Array = Operands::Array;

bool is_half(Element element) { return element == Element::float16 || element == Element::bfloat16; }

void run_extreme(const OrderProblem& problem, bool minimum, const Array& x, const Array& y, int threads) {
  const Operands operands(problem, x, y);
  const Unlocked unlocked;
  extreme_filter(problem, minimum, operands.x, operands.y, threads);
}

void run_nonflat(const OrderProblem& problem, bool minimum, nb::object values, int channel_axis, const Array& x,
                 const Array& y, int threads) {
  require(!is_half(problem.element), "heights cannot be added to half-width floats");
  Operands operands(problem, x, y);
  const Heights heights = operands.heights(problem, values, channel_axis);
  const Unlocked unlocked;
  nonflat_filter(problem, minimum, heights, operands.x, operands.y, threads);
}

void run_winners(const OrderProblem& problem, bool minimum, nb::handle values, int channel_axis, const Array& x,
                 nb::object y, nb::handle taps, nb::handle cells, std::vector<Index> cell_steps, bool real_only,
                 int threads) {
  if (size_of(problem.element) > 2 || is_half(problem.element) || !values.is_none()) floating(problem.element);
  require(cell_steps.size() == problem.axes.size(), "each axis needs a step");
  Operands operands(problem, x, {y, false}, false);
  const Py_buffer& results = operands.views.add(y, false);
  is_ready<true>(results);
  const Index count = results.len / results.itemsize;
  const Heights heights = operands.heights(problem, values, channel_axis);
  const Winners winners{operands.contiguous<std::int64_t>(taps, count, true),
                        operands.contiguous<std::int64_t>(cells, count, true), std::move(cell_steps), real_only};
  const Unlocked unlocked;
  find_winners(problem, minimum, heights, operands.x, operands.y, winners, threads);
}

struct PlannedRank {
  PlannedRank(const OrderProblem& problem, Index rank, const std::string& algorithm) : problem(problem) {
    for (const OrderAxis& axis : problem.axes)
      require(axis.stride == 1 && axis.dilation == 1 && axis.out == axis.size && axis.before >= 0 &&
                  axis.before < axis.kernel,
              "a rank filter's windows lie round every cell");
    const Index cells = problem.taps() - std::count(problem.footprint.begin(), problem.footprint.end(), 0);
    require(problem.taps() < 1 << 28, "the window has too many taps");
    require(cells > 1 && rank >= 0 && rank < cells, "the rank does not lie in a window of several cells");
    filter = plan_rank_filter(problem, rank, algorithm);
  }

  void run(const Array& x, const Array& y, int threads) const {
    const Operands operands(problem, x, y);
    const Unlocked unlocked;
    filter->run(operands.x, operands.y, threads);
  }

  OrderProblem problem;
  std::shared_ptr<RankFilter> filter;
};

void run_spread(nb::handle cells, const std::vector<Index>& offsets, Index rounds) {
  Views views(1);
  const Py_buffer& view = views.add(cells, true);
  is_ready<true>(view);
  const Unlocked unlocked;
  spread(static_cast<Spread*>(view.buf), view.len, offsets, rounds);
}

}  // namespace

void bind_ranks(nb::module_& module) {
  using nb::arg;
  nb::class_<OrderProblem>(module, "OrderProblem")
      .def("__init__",
           [](OrderProblem* self, Element element, const OrderAxisTuples& axes, nb::bytes footprint,
              std::uint64_t constant) { new (self) OrderProblem(checked_problem(element, axes, footprint, constant)); })
      .def("extreme", run_extreme)
      .def("nonflat", run_nonflat)
      .def("winners", run_winners, arg(), arg().none(), arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg());
  nb::class_<PlannedRank>(module, "RankFilter")
      .def(nb::init<const OrderProblem&, Index, const std::string&>())
      .def_prop_ro("algorithm", [](const PlannedRank& self) { return self.filter->algorithm; })
      .def_prop_ro("table_bytes", [](const PlannedRank& self) { return self.filter->table_bytes; })
      .def("run", &PlannedRank::run);
  module.def("spread", run_spread);
}

}  // namespace stridewise
