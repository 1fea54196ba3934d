// What the native core offers: kernels prepared from resolved integers, then run on buffers.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace stridewise {

using Index = std::int64_t;

// A prepared computation. It keeps no buffer and no state, so threads may share it.
class Kernel {
 public:
  virtual ~Kernel() = default;

  // `buffers` holds the inputs, then the outputs. Each is C-contiguous and aligned to its element.
  virtual void run(void* const* buffers) const = 0;

  std::string algorithm;
  std::vector<Index> input_bytes, output_bytes;
  Index table_bytes = 0;            // Roughly what it holds itself, where that grows with the problem.
  bool flushes_subnormals = false;  // The `FloatMode` in which it is to be run.
};

using KernelPtr = std::shared_ptr<Kernel>;

enum class Element {
  float16,
  bfloat16,
  float32,
  float64,
  int32,
  int64,
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  uint32,
  uint64
};

constexpr Index size_of(Element element) {
  constexpr Index bytes[] = {2, 2, 4, 8, 4, 8, 1, 1, 1, 2, 2, 4, 8};
  return bytes[int(element)];
}

// Tap t of output o reads input o * stride - before + t * dilation. A kernel of 0 means adaptive bins.
struct Axis {
  Index size, out, kernel, stride, dilation, before, after;
};

struct Options {
  int threads = 1;
  bool exact = false;
  std::string algorithm;  // Forces one wherever it applies.
};

// Marks a kernel that computes its values. One that only moves or picks them keeps their bits.
template <class Pointer>
Pointer arithmetic(Pointer kernel, const Options& options) {
  kernel->flushes_subnormals = !options.exact;
  return kernel;
}

// `rows` runs of `count` flat positions. The first starts at `first`, and each of the others `pitch` further on.
struct Runs {
  Index first, count, rows = 1, pitch = 0;
};

// An epilogue that needs no bytecode. With v the sum plus the residual, and h = function(v * scale + shift),
// the result is h * gain + offset, or if it `multiplies`, h * v * gain + offset.
struct Activation {
  // A tile applies a clamp in its own store. The others are SiLU and GELU: in float32, with no residual and no shift.
  enum class Function { clamp, sigmoid, normal_cdf };

  Function function = Function::clamp;
  double scale = 1, shift = 0, low = -HUGE_VAL, high = HUGE_VAL;
  bool multiplies = false;
  double gain = 1, offset = 0;
  const void* residual = nullptr;  // Laid out as the result is.
};

void apply_smooth_activation(const Activation&, float* values, const Runs&);

// Work on a finished part of a convolution's result, done while that part is still in the cache.
class Epilogue {
 public:
  virtual ~Epilogue() = default;

  // Updates these elements of `result`. Many threads call it at once.
  virtual void apply(void* const* operands, void* result, const Runs&) const = 0;

  // The same work as an activation, if it is one.
  virtual std::optional<Activation> activation(void* const* operands) const = 0;

  std::vector<Index> operand_bytes;
};

// An epilogue, if there is one, with the buffers of a call. Short runs cost far less if they come together.
struct PostOps {
  const Epilogue* epilogue;
  void* const* operands;
  void* result;
  std::optional<Activation> activation;  // A clamp. A method that applies it does not call the epilogue.
  std::optional<Activation> smooth;

  PostOps(const Epilogue* epilogue, void* const* operands, void* result)
      : epilogue(epilogue), operands(operands), result(result) {
    if (const auto found = epilogue ? epilogue->activation(operands) : std::nullopt)
      (found->function == Activation::Function::clamp ? activation : smooth) = found;
  }

  explicit operator bool() const { return epilogue; }
  void operator()(Index first, Index count, Index rows = 1, Index pitch = 0) const {
    const Runs runs{first, count, rows, pitch};
    smooth ? apply_smooth_activation(*smooth, static_cast<float*>(result), runs)
           : epilogue->apply(operands, result, runs);
  }
};

// A convolution from x to y, with weights [groups * y_channels][x_channels][taps...].
struct ConvProblem {
  Element element;
  Index batch, groups, x_channels, y_channels;
  std::vector<Axis> axes;
  bool x_last, y_last;  // Whether the channels come last.
};

struct ConvForm {
  bool transposed = false;  // From y to x.
  bool biased = false;
  bool prepacked = false;
  std::shared_ptr<const Epilogue> epilogue;
  bool any_size = false;  // The prepacked weights also serve other sizes of image.
};

class ConvKernel : public Kernel {
 public:
  // w -> packed weights. For the same groups and direction, packers of one `algorithm` give the same bytes.
  virtual KernelPtr packer() const = 0;
};

// (source, w, [bias], [packed weights], [epilogue's operands...]) -> target
std::shared_ptr<ConvKernel> plan_conv(const ConvProblem&, const ConvForm&, const Options&);

// (x, dy) -> dw
KernelPtr plan_conv_weight_grad(const ConvProblem&, const Options&);

struct MatmulProblem {
  Element element;
  Index batch, rows, depth, columns;
  bool a_transposed, b_transposed;
};

// (a, b) -> c
KernelPtr plan_matmul(const MatmulProblem&, const Options&);

struct PoolProblem {
  Element element;
  Index batch, channels;
  std::vector<Axis> axes;
  bool channels_last;
};

// An average divides by `constant`, times the count of a window's taps on the cells that are `counted`.
struct Divisor {
  enum class Counted { none, input, input_and_padding };
  Counted counted = Counted::none;
  double constant = 1;
};

// x -> y, or with `indexed`, x -> (y, indices), the indices being integers as wide as the elements.
KernelPtr plan_max_pool(const PoolProblem&, bool indexed, const Options&);

// x -> y, or `backward`, dy -> dx
KernelPtr plan_avg_pool(const PoolProblem&, const Divisor&, bool backward, const Options&);

// x -> y, or `backward`, (dy, y, x) -> dx
KernelPtr plan_lp_pool(const PoolProblem&, double p, bool backward, const Options&);

// (y, indices) -> x. Indices out of range are skipped. `from_window`: each lies in its own window.
KernelPtr plan_unpool(const PoolProblem&, Element index, bool accumulate, bool from_window, const Options&);

// An array with any strides, in bytes, and any alignment.
struct Strided {
  char* data;
  Element element;
  std::vector<Index> strides;
};

// Copies between arrays of one shape that do not overlap. Their types are the same, or are float32
// and a half-width float, to which values are rounded to nearest even.
void convert(const Strided& source, const Strided& target, const std::vector<Index>& shape, int threads);

// The same between contiguous runs, of float32 and of a half-width float.
void convert_halves(const void* from, Element source, void* to, Element target, Index count);

}  // namespace stridewise
