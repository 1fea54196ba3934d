// The Python face of sampling/sampling.h.
#include "sampling/sampling.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

using Sizes = std::vector<Index>;

constexpr double kMostCells = 0x1p31 - 1024, kMostTerms = 0x1p20;

double counted(const Sizes& sizes) {
  double count = 1;
  for (const Index size : sizes) require(size > 0, "the native core takes no empty array"), count *= double(size);
  require(count < 0x1p56, "the arrays are too large for 64-bit offsets");
  return count;
}

void make_images(Images* self, Element element, Index batch, Index lead, const Sizes& sizes, Index trail) {
  require(!sizes.empty(), "an image has no axes");
  counted({batch, lead, Index(counted(sizes)), trail});
  new (self) Images{floating(element), batch, lead, trail, sizes};
}

KernelPtr sample(const Images& images, const std::vector<std::tuple<std::vector<double>, Index, double, double>>& axes,
                 const Sizes& out, SampleProblem::Points points, Element coordinate, Index taps, bool half_even,
                 Beyond beyond, double fill, bool adjoint, const Options& options) {
  require(axes.size() == images.sizes.size() && images.cells() <= kMostCells, "the axes do not fit the images");
  require(taps > 0 && taps <= kMostSampleTaps && std::pow(taps, axes.size()) <= kMostTerms, "too many taps");
  require(size_of(floating(coordinate)) >= size_of(images.element), "the coordinates are narrower than the images");
  require(points != SampleProblem::Points::affine || !out.empty(), "affine points have no axes");
  counted({images.batch, images.lead, Index(counted(out)), images.trail});
  SampleProblem problem{images, {}, out, points, coordinate, taps, half_even, beyond, fill};
  for (const auto& [polynomials, derivative, scale, shift] : axes) {
    require(std::ssize(polynomials) == taps * taps, "the polynomials do not fit the taps");
    problem.axes.push_back({polynomials, derivative, scale, shift});
  }
  return plan_sample(problem, adjoint, options);
}

KernelPtr regions(const Images& images, Index count, const Sizes& out, const std::vector<RegionProblem::Slope>& slopes,
                  RegionProblem::Kind kind, double scale, Index samples, bool aligned, RegionPass pass,
                  const Options& options) {
  require(out.size() == images.sizes.size() && slopes.size() == out.size(), "the bins do not fit the images");
  require(samples >= 0 && samples <= kMostTerms, "too many samples");
  require(pass == RegionPass::pool || (pass == RegionPass::adjoint) == (kind == RegionProblem::Kind::mean),
          "a mean has no winners, and a maximum no adjoint");
  counted({count, images.lead, Index(counted(out)), images.trail});
  return plan_regions({images, count, out, slopes, kind, scale, samples, aligned}, pass, options);
}

KernelPtr spline_filter(const Images& images, const std::vector<std::tuple<double, Pole::Start, Pole::Start>>& given,
                        bool adjoint, const Options& options) {
  std::vector<Pole> poles;
  for (const auto& [z, causal, anticausal] : given) {
    for (const Pole::Start* start : {&causal, &anticausal})
      for (const auto& [cell, _] : *start) require(cell >= 0 && cell < images.cells(), "a start lies outside the line");
    poles.push_back({z, causal, anticausal});
  }
  return plan_spline_filter(images, poles, adjoint, options);
}

KernelPtr saturate(Index count, Index bytes, float low, float high, const Options& options) {
  require((bytes == 1 || bytes == 2) && -0x1p15 <= low && low <= high && high < 0x1p16, "not a narrow integer");
  return plan_saturate(Index(counted({count})), bytes, low, high, options);
}

// The names are in the order of their declaration.
template <class Enum>
void bind_names(nb::module_& module, const char* type, std::initializer_list<const char*> names) {
  nb::enum_<Enum> bound(module, type);
  for (int value = 0; const char* name : names) bound.value(name, Enum(value++));
}

}  // namespace

void bind_sampling(nb::module_& module) {
  bind_names<Beyond>(module, "Beyond", {"constant", "edge", "symmetric", "reflect", "wrap", "cut", "overlap"});
  bind_names<SampleProblem::Points>(module, "Points", {"cells", "grid", "affine"});
  bind_names<RegionProblem::Kind>(module, "RegionKind", {"mean", "max_term", "max_cell"});
  bind_names<RegionProblem::Slope>(module, "Slope", {"none", "start", "length"});
  bind_names<RegionPass>(module, "RegionPass", {"pool", "adjoint", "winners"});
  nb::class_<Images>(module, "Images").def("__init__", make_images);
  module.attr("most_sampled_cells") = kMostCells;
  module.def("plan_sample", sample);
  module.def("plan_regions", regions);
  module.def("plan_spline_filter", spline_filter);
  module.def("plan_saturate", saturate);
}

}  // namespace stridewise
