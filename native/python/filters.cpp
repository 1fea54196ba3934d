// The Python face of filters/filter.h and filters/polyphase.h.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "filters/elements.h"
#include "filters/filter.h"
#include "filters/polyphase.h"
#include "python/arrays.h"
#include "python/unlocked.h"
#include "runtime/float_mode.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

using Described = std::tuple<nb::handle, Element, bool>;  // An array, its element, and whether its bytes are swapped.

constexpr Index kMostTaps = Index(1) << 31;

void check(const Filter& filter, const ArrayView& x, const ArrayView& y) {
  require(x.shape.size() == y.shape.size() && !filter.axes.empty(), "the ranks differ, or no axis is filtered");
  std::vector<bool> is_filtered(x.shape.size());
  double volume = 1;
  for (const FilterAxis& axis : filter.axes) {
    require(axis.axis >= 0 && axis.axis < std::ssize(x.shape) && !is_filtered[axis.axis], "the axes are not distinct");
    require(axis.taps > 0 && axis.taps < kMostTaps && axis.before >= 0 && axis.before < kMostTaps, "a bad window");
    is_filtered[axis.axis] = true, volume *= axis.taps;
  }
  for (std::size_t a = 0; a < x.shape.size(); ++a) {
    require(x.shape[a] > 0 && y.shape[a] > 0, "the native core takes no empty array");
    require(is_filtered[a] || x.shape[a] == y.shape[a], "the shapes differ on an axis that is not filtered");
  }
  const std::size_t arrays = filter.weights.size(), passes = filter.axes.size();
  bool fits = filter.kind == Filter::Kind::box     ? arrays == 0
              : filter.kind == Filter::Kind::dense ? arrays == 1 && filter.weights[0].size() == volume
                                                   : arrays > 0 && arrays % passes == 0;
  for (std::size_t i = 0; i < arrays && filter.kind == Filter::Kind::separable; ++i)
    fits &= std::ssize(filter.weights[i]) == filter.axes[i % passes].taps;
  require(fits, "the weights do not fit the windows");
  require(is_float(y.element) || (filter.terms() == 1 && !filter.norm), "terms are combined in floats only");
}

void apply(Filter filter, const nb::list& weights, const Described& source, const Described& target,
           const Options& options) {
  Views views(2 + weights.size());
  const auto view = [&](const Described& array, bool writable) {
    return view_array(views, std::get<0>(array), std::get<1>(array), std::get<2>(array), writable);
  };
  const ArrayView x = view(source, false), y = view(target, true);
  for (const nb::handle array : weights) {
    const Py_buffer& buffer = views.add(array, false);
    require(buffer.itemsize == sizeof(double) && is_ready<true>(buffer), "the weights must be float64");
    filter.weights.emplace_back(static_cast<const double*>(buffer.buf), buffer.len / sizeof(double));
  }
  check(filter, x, y);
  const Unlocked unlocked;
  const FloatMode mode(!options.exact);
  apply_filter(filter, x, y, options);
}

}  // namespace

void bind_filters(nb::module_& module) {
  nb::enum_<Filter::Kind>(module, "FilterKind")
      .value("dense", Filter::Kind::dense)
      .value("separable", Filter::Kind::separable)
      .value("box", Filter::Kind::box);
  nb::class_<Filter>(module, "Filter")
      .def("__init__",
           [](Filter* self, Filter::Kind kind, const std::vector<std::tuple<Index, Index, Index, Border>>& axes,
              double constant, bool skips_zeros, bool norm) {
             new (self) Filter{kind, {}, {}, constant, skips_zeros, true, norm};
             for (const auto& [axis, taps, before, border] : axes) self->axes.push_back({axis, taps, before, border});
           })
      .def("apply", apply);
  module.def("plan_polyphase", [](Element element, Index outer, Index size, Index inner, Index out, Index taps,
                                  Index up, Index down, Index offset, const Options& options) {
    require(std::min({outer, size, inner, out, taps, up, down}) > 0, "sizes and rates must be positive");
    const double reach = (double(out) + up) * down + double(size) * up + taps + std::abs(double(offset));
    require(reach < 0x1p62 && (reach / up + out) * outer * inner < 0x1p60, "the signal is too long for 64-bit offsets");
    return plan_polyphase({floating(element), outer, size, inner, out, taps, up, down, offset}, options);
  });
}

}  // namespace stridewise
