// The Python face of quantized.h.
#include "quantized/quantized.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

using RoundingTuple = std::tuple<bool, int, int, int>;
using DecodingTuple = std::tuple<bool, int, float>;

Rounding as_rounding(const RoundingTuple& given) {
  const auto [is_signed, zero, low, high] = given;
  const int least = is_signed ? -128 : 0;
  require(least <= std::min(low, zero) && low <= high && std::max(high, zero) <= least + 255, "a code is out of range");
  return {is_signed, zero, low, high};
}

Decoding as_decoding(const DecodingTuple& given) { return {get<0>(given), get<1>(given), get<2>(given)}; }

Index nonempty(Index count) { return require(count > 0, "the native core takes no empty array"), count; }

}  // namespace

void bind_quantized(nb::module_& module) {
  module.def(
      "plan_integer_conv",
      [](const ConvProblem& problem, const Options& options, std::tuple<bool, bool, bool, bool, bool> flags,
         std::shared_ptr<Epilogue> epilogue, std::optional<RoundingTuple> rounding,
         std::optional<DecodingTuple> residual, std::optional<RoundingTuple> inner_rounding, float inner_scale) {
        const auto [transposed, x_signed, w_signed, has_w_zero, scaled] = flags;
        require((transposed ? problem.x_last : problem.y_last), "the result must have its channels last");
        require((scaled || !(epilogue || rounding)) && !(epilogue && rounding) && (rounding || !residual),
                "these forms of a result do not go together");
        IntegerConvForm form{transposed,          x_signed, w_signed, has_w_zero, scaled,
                             std::move(epilogue), {},       {},       {},         inner_scale};
        if (rounding) form.rounding = as_rounding(*rounding);
        if (residual) form.residual = as_decoding(*residual);
        if (inner_rounding) form.inner_rounding = as_rounding(*inner_rounding);
        return plan_integer_conv(problem, form, options);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
      nb::arg());
  module.def("plan_quantize", [](Index count, bool is_signed, const Options& options) {
    return plan_quantize(nonempty(count), is_signed, options);
  });
  module.def("plan_dequantize", [](Index count, bool is_signed, const Options& options) {
    return plan_dequantize(nonempty(count), is_signed, options);
  });
  module.def("plan_dynamic_quantize",
             [](Index count, const Options& options) { return plan_dynamic_quantize(nonempty(count), options); });
  module.def("plan_lookup", [](Index count, const Options& options) { return plan_lookup(nonempty(count), options); });
  module.def("plan_requantize", [](Index count, const std::vector<DecodingTuple>& given, const RoundingTuple& rounding,
                                   const Options& options) {
    require(given.size() == 1 || given.size() == 2, "a sum of codes has one term or two");
    std::vector<Decoding> terms;
    for (const DecodingTuple& term : given) terms.push_back(as_decoding(term));
    return plan_requantize(nonempty(count), terms, as_rounding(rounding), options);
  });
  module.def("plan_greatest", [](Index outer, const std::vector<std::tuple<Index, Index, std::vector<Index>>>& given,
                                 Index inner, bool is_signed, const Options& options) {
    require(!given.empty() && given.size() <= 16, "the native core takes 1 to 16 spatial axes");
    std::vector<CellTable> axes;
    for (const auto& [size, taps, cells] : given) {
      require(nonempty(std::ssize(cells)) % nonempty(taps) == 0, "a table must have the same taps for every output");
      for (const Index cell : cells) require(0 <= cell && cell < size, "a table reaches outside its axis");
      axes.push_back({size, taps, cells});
    }
    return plan_greatest(nonempty(outer), axes, nonempty(inner), is_signed, options);
  });
}

}  // namespace stridewise
