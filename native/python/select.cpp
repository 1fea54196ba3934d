// The Python face of select/select.h.
#include "select/select.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

using Sizes = std::vector<Index>;

void check_sizes(std::initializer_list<Sizes> parts) {
  double elements = 1;
  for (const Sizes& part : parts)
    for (const Index size : part) require(size > 0, "the native core takes no empty array"), elements *= double(size);
  require(elements < 0x1p56, "the arrays are too large for 64-bit offsets");
}

GatherProblem checked(Index outer, const Sizes& sizes, Index row_bytes, const Sizes& shape,
                      const std::vector<Sizes>& index_shapes, bool from_end, const std::string& where) {
  check_sizes({{outer, row_bytes}, sizes}), check_sizes({{outer, row_bytes}, shape});
  require(!shape.empty() && !sizes.empty() && sizes.size() == index_shapes.size(), "each axis needs its indices");
  const auto broadcasts = [](Index size, Index full) { return size == 1 || size == full; };
  for (const Sizes& own : index_shapes) require(std::ranges::equal(own, shape, broadcasts), "indices do not broadcast");
  return {outer, sizes, row_bytes, shape, index_shapes, from_end, where};
}

void raise_out_of_range(const std::exception_ptr& thrown, void* python_class) {
  try {
    std::rethrow_exception(thrown);
  } catch (const OutOfRange& error) {
    PyErr_SetString(static_cast<PyObject*>(python_class), error.what());
  }
}

}  // namespace

void bind_select(nb::module_& module) {
  module.def("raise_for_bad_indices", [](nb::object python_class) {
    nb::register_exception_translator(raise_out_of_range, python_class.release().ptr());
  });
  module.def("plan_gather", [](Index outer, const Sizes& sizes, Index row_bytes, const Sizes& shape,
                               const std::vector<Sizes>& index_shapes, bool from_end, const std::string& where,
                               const Options& options) {
    return plan_gather(checked(outer, sizes, row_bytes, shape, index_shapes, from_end, where), options);
  });
  module.def("plan_scatter", [](const Sizes& sizes, Index row_bytes, const Sizes& shape,
                                const std::vector<Sizes>& index_shapes, const std::string& where) {
    return plan_scatter(checked(1, sizes, row_bytes, shape, index_shapes, true, where));
  });
  module.def("plan_plane_pick", [](bool wide, bool wide_places, Index planes, Index cells, Index count, Index channels,
                                   const Options& options) {
    check_sizes({{planes, cells, channels}}), check_sizes({{planes, count, channels}});
    return plan_plane_pick(wide, wide_places, planes, cells, count, channels, options);
  });
  module.def("plan_extremes", [](const Grouping& grouping, bool largest, bool places, const Options& options) {
    require(!places || ((grouping.rows == 1 || grouping.run == 1) && grouping.rows <= INT32_MAX),
            "places are along one axis, of under 2^31 rows");
    return plan_extremes(grouping, largest, places, options);
  });
  module.def("plan_top_indices",
             [](Element element, Index outer, Index length, Index inner, Index k, bool largest, const Options& options) {
               check_sizes({{outer, length, inner}});
               require(k > 0 && k <= length, "k is out of range");
               const Element checked = element == Element::int64 ? element : floating(element);
               return plan_top_indices(checked, outer, length, inner, k, largest, options);
             });
  module.def("plan_suppression", [](Element element, Index images, Index classes, Index count, const Options& options) {
    check_sizes({{images, classes, count, 4}});
    return plan_suppression(floating(element), images, classes, count, options);
  });
  module.def("plan_cast", [](Element source, Element target, Index count, const Options& options) {
    check_sizes({{count}});
    return plan_cast(source, target, count, options);
  });
}

}  // namespace stridewise
