// The Python face of kernel.h. Sizes and buffers are checked here; the loops below check nothing.
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>

#include "filters/array.h"
#include "kernel.h"
#include "python/bindings.h"
#include "python/unlocked.h"
#include "python/views.h"
#include "runtime/float_mode.h"
#include "runtime/memory.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace stridewise {
namespace {

using AxisTuples = std::vector<std::array<Index, 7>>;

// Below this many bytes a call is over sooner than another thread could take the GIL.
constexpr Index kBriefCall = 4096;

// Checks that `count` images of either size are not empty, and that their offsets fit an Index.
std::vector<Axis> checked_axes(const AxisTuples& tuples, std::initializer_list<Index> counts, bool allow_adaptive) {
  require(!tuples.empty() && tuples.size() <= 16, "the native core takes 1 to 16 spatial axes");
  std::vector<Axis> axes;
  double cells = 1;
  for (const Index count : counts) require(count > 0, "the native core takes no empty array"), cells *= count;
  for (const auto& [size, out, kernel, stride, dilation, before, after] : tuples) {
    require(std::min({size, out, kernel + allow_adaptive, stride, dilation}) > 0, "sizes and steps must be positive");
    const double reach =
        double(out) * stride + double(kernel) * dilation + std::abs(double(before)) + std::abs(double(after));
    require(reach < 0x1p52, "the windows reach too far for 64-bit offsets");
    axes.push_back({size, out, kernel, stride, dilation, before, after});
    cells *= std::max(size, out);
  }
  require(cells < 0x1p60, "the arrays are too large for 64-bit offsets");
  return axes;
}

// If a buffer is not contiguous and aligned, nothing is written: `run` raises, and `try_run` gives false.
template <bool Insist>
bool run(const Kernel& kernel, const nb::args& arrays) {
  const std::size_t inputs = kernel.input_bytes.size(), count = inputs + kernel.output_bytes.size();
  require(arrays.size() == count, "the kernel takes another number of arrays");
  Views views(count);
  std::vector<void*> buffers(count);
  Index bytes = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const Py_buffer& view = views.add(arrays[i], i >= inputs);
    require(view.len == (i < inputs ? kernel.input_bytes[i] : kernel.output_bytes[i - inputs]),
            "an array does not have the planned size");
    if (!is_ready<Insist>(view)) return false;
    buffers[i] = view.buf, bytes += view.len;
  }
  std::optional<Unlocked> unlocked;
  if (bytes > kBriefCall) unlocked.emplace();
  const FloatMode mode(kernel.flushes_subnormals);
  kernel.run(buffers.data());
  return true;
}

void convert_arrays(nb::handle source, Element from, nb::handle target, Element to, int threads) {
  Views views(2);
  const Py_buffer &in = views.add(source, false), &out = views.add(target, true);
  const std::vector<Index> shape(in.shape, in.shape + in.ndim);
  require(std::equal(shape.begin(), shape.end(), out.shape, out.shape + out.ndim), "the shapes differ");
  require(in.itemsize == size_of(from) && out.itemsize == size_of(to), "the element sizes are not those named");
  require(from == to || (in.itemsize + out.itemsize == 6 && (from == Element::float32 || to == Element::float32)),
          "no such conversion");
  if (in.len == 0) return;
  const Unlocked unlocked;
  convert({static_cast<char*>(in.buf), from, {in.strides, in.strides + in.ndim}},
          {static_cast<char*>(out.buf), to, {out.strides, out.strides + out.ndim}}, shape, threads);
}

int export_block(PyObject* self, Py_buffer* view, int flags) {
  const Block& block = *nb::inst_ptr<Block>(self);
  return PyBuffer_FillInfo(view, self, block.data(), block.capacity(), 0, flags);
}

void bind_runtime(nb::module_& module) {
  nb::enum_<Element>(module, "Element")
      .value("float16", Element::float16)
      .value("bfloat16", Element::bfloat16)
      .value("float32", Element::float32)
      .value("float64", Element::float64)
      .value("int32", Element::int32)
      .value("int64", Element::int64)
      .value("bool", Element::boolean)
      .value("int8", Element::int8)
      .value("uint8", Element::uint8)
      .value("int16", Element::int16)
      .value("uint16", Element::uint16)
      .value("uint32", Element::uint32)
      .value("uint64", Element::uint64);
  nb::enum_<Border>(module, "Border")
      .value("constant", Border::constant)
      .value("edge", Border::edge)
      .value("symmetric", Border::symmetric)
      .value("reflect", Border::reflect)
      .value("wrap", Border::wrap);
  nb::class_<Options>(module, "Options").def(nb::init<int, bool, std::string>(), "threads"_a, "exact"_a, "algorithm"_a);
  nb::class_<Kernel>(module, "Kernel")
      .def_ro("algorithm", &Kernel::algorithm)
      .def_ro("input_bytes", &Kernel::input_bytes)
      .def_ro("output_bytes", &Kernel::output_bytes)
      .def_ro("table_bytes", &Kernel::table_bytes)
      .def("run", run<true>)
      .def("try_run", run<false>);
  static PyType_Slot block_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_block)}, {0, nullptr}};
  nb::class_<Block>(module, "Block", nb::type_slots(block_slots))
      .def(nb::init<Index, bool>(), "bytes"_a, "recycled"_a = true);
  module.def("release_idle_blocks", release_idle_blocks);
  module.def("convert", convert_arrays);
  module.def("caches", [] { return nb::make_tuple(caches().l1, caches().l2); });
}

void bind_products(nb::module_& module) {
  nb::class_<Epilogue>(module, "Epilogue");
  nb::class_<ConvKernel, Kernel>(module, "ConvKernel").def("packer", &ConvKernel::packer);
  nb::class_<ConvProblem>(module, "ConvProblem")
      .def("__init__", [](ConvProblem* self, Element element, Index batch, Index groups, Index x_channels,
                          Index y_channels, const AxisTuples& axes, bool x_last, bool y_last) {
        require(std::min(x_channels, y_channels) > 0, "the native core takes no empty array");
        new (self) ConvProblem{floating(element),
                               batch,
                               groups,
                               x_channels,
                               y_channels,
                               checked_axes(axes, {batch, groups, std::max(x_channels, y_channels)}, false),
                               x_last,
                               y_last};
      });
  module.def(
      "plan_conv",
      [](const ConvProblem& problem, const Options& options, bool transposed, bool biased, bool prepacked,
         std::shared_ptr<Epilogue> epilogue, bool any_size) {
        return plan_conv(problem, {transposed, biased, prepacked, std::move(epilogue), any_size}, options);
      },
      "problem"_a, "options"_a, "transposed"_a, "biased"_a, "prepacked"_a = false, "epilogue"_a.none() = nb::none(),
      "any_size"_a = false);
  module.def("plan_conv_weight_grad", plan_conv_weight_grad);
  module.def("plan_matmul", [](Element element, Index batch, Index rows, Index depth, Index columns, bool a_transposed,
                               bool b_transposed, const Options& options) {
    require(std::min({batch, rows, depth, columns}) > 0, "the native core takes no empty array");
    return plan_matmul({floating(element), batch, rows, depth, columns, a_transposed, b_transposed}, options);
  });
}

void bind_pooling(nb::module_& module) {
  nb::class_<PoolProblem>(module, "PoolProblem")
      .def("__init__",
           [](PoolProblem* self, Element element, Index batch, Index channels, const AxisTuples& axes, bool last) {
             new (self) PoolProblem{element == Element::int64 ? element : floating(element), batch, channels,
                                    checked_axes(axes, {batch, channels}, true), last};
           });
  nb::enum_<Divisor::Counted>(module, "Counted")
      .value("none", Divisor::Counted::none)
      .value("input", Divisor::Counted::input)
      .value("input_and_padding", Divisor::Counted::input_and_padding);
  module.def("plan_max_pool", plan_max_pool);
  module.def("plan_avg_pool", [](const PoolProblem& problem, Divisor::Counted counted, double constant, bool backward,
                                 const Options& options) {
    return floating(problem.element), plan_avg_pool(problem, {counted, constant}, backward, options);
  });
  module.def("plan_lp_pool", [](const PoolProblem& problem, double p, bool backward, const Options& options) {
    return floating(problem.element), plan_lp_pool(problem, p, backward, options);
  });
  module.def("plan_unpool",
             [](const PoolProblem& problem, Element index, bool accumulate, bool from_window, const Options& options) {
               return floating(problem.element), plan_unpool(problem, index, accumulate, from_window, options);
             });
}

}  // namespace

void bind_kernels(nb::module_& module) {
  // Plans in Python's caches and arrays in users' globals rightly live until the process ends.
  nb::set_leak_warnings(false);
  bind_runtime(module);
  bind_products(module);
  bind_pooling(module);
  bind_filters(module);
  bind_fused(module);
  bind_sequence_models(module);
  bind_sampling(module);
  bind_select(module);
  bind_quantized(module);
  bind_sequence(module);
  bind_scalars(module);
  bind_ranks(module);
}

}  // namespace stridewise
