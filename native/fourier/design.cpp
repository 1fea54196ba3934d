// Chooses the tile of a convolution by FFT.
#include "fourier/fft.h"
#include "fourier/fourier.h"

namespace stridewise {
namespace {

struct TileSide {
  Index size, boxes, passes;
};

// The sizes that an axis may have, from its kernel's up to one that takes it whole.
std::vector<TileSide> sides_of(const FftAxis& axis, Index unit, Index least_top) {
  const Index top = std::max(Index(std::bit_ceil(std::uint64_t(axis.whole()))), least_top);
  std::vector<TileSide> sides;
  for (const Index odd : {1, 3, 5, 9, 15, 25})
    for (Index size = odd * unit; size <= top; size *= 2)
      if (size >= axis.kernel)
        sides.push_back({size, ceil_div(axis.target, axis.steps(size)), std::ssize(radices_of(size / unit))});
  std::ranges::sort(sides, {}, &TileSide::size);
  return sides;
}

double cycles_of(const ConvJob& job, Index width, bool weight_grad, std::span<const TileSide> sides) {
  using namespace tuning::fft;
  double cells = 1, boxes = job.batch, passes = radices_of(width).size();
  Index first = 1, twos = 0;
  for (const TileSide& side : sides) {
    cells *= side.size, boxes *= side.boxes, passes += side.passes, twos += std::countr_zero(std::uint64_t(side.size));
    if (first == 1) first = side.size;
  }
  const Index lane_bits = std::countr_zero(std::uint64_t(width));
  if (first % 2 || twos <= 2 * lane_bits) return HUGE_VAL;

  const double pairs = job.inputs * job.outputs, vectors = cells / width, bytes = vectors * kVectorBytes;
  const double spectra = pairs * bytes * (weight_grad ? 1 : job.groups);
  const double arrays = (double(job.source.elements) + job.target.elements + job.weights()) * kVectorBytes / width;
  if (spectra > std::max<double>(kSpectraBytes, kSpectraOverArrays * arrays)) return HUGE_VAL;

  const auto farness = [](double held) { return std::log2(1 + held / near_bytes()); };
  const double transform = kTransformCycles + kRowCycles * cells / sides.back().size +
                           vectors * (kVectorCycles + kPassCycles * passes + kFarCycles * farness(bytes));
  const double product = vectors * (kProductCycles + kFarProductCycles * std::min(farness(pairs * bytes), kFarthest));
  const double rounds = weight_grad ? ceil_div(job.outputs, fft_outputs_together(job, bytes)) : 1;
  const auto gathered = [&](const Layout& layout) { return layout.planar ? 0 : kGatherCycles * cells; };
  const double box = job.inputs * rounds * (transform + gathered(job.source)) +
                     job.outputs * (transform + gathered(job.target)) + pairs * product;
  return job.groups * (boxes * box + pairs * (transform + product));
}

}  // namespace

FftAxis::FftAxis(const Axis& axis, bool transposed)
    : target(transposed ? axis.size : axis.out),
      kernel(axis.kernel),
      low(transposed ? axis.before - (axis.kernel - 1) : -axis.before) {
  source = std::clamp<Index>(target + low + kernel - 1, 0, transposed ? axis.out : axis.size);
}

Index fft_outputs_together(const ConvJob& job, double tile_bytes) {
  return even_piece(job.outputs, Index(tuning::fft::sums_bytes() / (job.inputs * tile_bytes)));
}

// Improves one axis at a time, from tiles of a few sizes.
std::optional<FftDesign> design_fft(const ConvJob& job, Index width, bool weight_grad) {
  const auto is_plain = [](const Axis& axis) { return axis.stride == 1 && axis.dilation == 1; };
  if (job.taps == 1 || !std::ranges::all_of(job.axes, is_plain)) return std::nullopt;
  const std::size_t rank = job.axes.size();
  FftDesign best{{}, {}, HUGE_VAL};
  std::vector<std::vector<TileSide>> choices;
  for (const Axis& axis : job.axes) {
    const bool is_last = &axis == &job.axes.back();
    best.axes.emplace_back(axis, job.transposed);
    choices.push_back(sides_of(best.axes.back(), is_last ? width : 1, 2 * width * (is_last ? width : 1)));
  }
  for (const Index over_kernel : {1, 2, 4, 1 << 20}) {
    std::vector<TileSide> sides;
    for (std::size_t a = 0; a < rank; ++a) {
      const Index wanted = std::min(best.axes[a].whole(), over_kernel * best.axes[a].kernel);
      sides.push_back(*std::ranges::find_if(choices[a], [&](const TileSide& side) { return side.size >= wanted; }));
    }
    for (double least = HUGE_VAL, before = 0; least != before;) {
      before = least;
      for (std::size_t a = rank; a-- > 0;)
        for (const TileSide& side : choices[a]) {
          const TileSide kept = std::exchange(sides[a], side);
          const double cycles = cycles_of(job, width, weight_grad, sides);
          if (cycles < least)
            least = cycles;
          else
            sides[a] = kept;
        }
      if (least < best.cycles) best.cycles = least, best.sizes = values_of(sides, &TileSide::size);
    }
  }
  return best.cycles < HUGE_VAL ? std::optional(best) : std::nullopt;
}

}  // namespace stridewise
