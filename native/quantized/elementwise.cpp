// Into codes, out of them, and from codes to codes.
#include "quantized/codes.h"
#include "runtime/threads.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

Rounding whole_range(bool is_signed, int zero) {
  return {is_signed, zero, is_signed ? -128 : 0, is_signed ? 127 : 255};
}

int code_at(const void* buffer, bool is_signed) {
  return is_signed ? *static_cast<const std::int8_t*>(buffer) : *static_cast<const Byte*>(buffer);
}

// Cuts an array into spans for threads.
struct Spans {
  Spans(Index count, double cycles_each, const Options& options)
      : count(count),
        tasks(ceil_div(count, tuning::threads::kTaskElements)),
        threads(threads_for(double(count) * cycles_each, options.threads)) {}

  template <class Body>
  void run(Body&& body) const {
    parallel_for(tasks, threads, [&](Index task) { body(piece(task, tuning::threads::kTaskElements, count)); });
  }

  Index count, tasks;
  int threads;
};

template <class Run>
KernelPtr make_kernel(const char* algorithm, std::vector<Index> inputs, std::vector<Index> outputs, Run run) {
  struct Made final : Kernel {
    explicit Made(Run run) : body(std::move(run)) {}
    void run(void* const* buffers) const override { body(buffers); }
    Run body;
  };
  auto kernel = std::make_shared<Made>(std::move(run));
  kernel->algorithm = algorithm, kernel->input_bytes = std::move(inputs), kernel->output_bytes = std::move(outputs);
  return kernel;
}

void quantize(const Spans& spans, const float* x, float scale, const Rounding& rounding, Byte* codes) {
  spans.run([&](Span span) {
    const Rounder rounder(rounding);
    const float *const first = x + span.begin, *const end = x + spans.count;
    const auto each = [&](auto&& divide) SW_LAMBDA {
      rounder.store_all(codes + span.begin, span.size(), [&](Index i, Index lanes) SW_LAMBDA {
        return divide(lanes == kIntLanes ? load(first + i) : load_some(first + i, lanes, end));
      });
    };
    if (!(scale > 0x1p-60f && scale < 0x1p60f)) return each([&](Floats v) SW_LAMBDA { return v / scale; });
    // A division takes several times as long. The remainder makes this quotient the same one, so that ties stay ties.
    const Floats inverse = splat(1 / scale), negated = splat(-scale), bound = splat(1024 * scale);
    each([&](Floats v) SW_LAMBDA {
      const Floats quotient = (v = at_most(v, bound)) * inverse;
      return multiply_add(multiply_add(quotient, negated, v), inverse, quotient);
    });
  });
}

// The least and the greatest of the values and 0. Both are NaN if any value is not finite.
std::pair<float, float> range_of(const float* x, Index count) {
  Floats least[4] = {}, most[4] = {};
  FiniteCheck<float> finite;
  const auto take = [&](int j, Floats v)
                        SW_LAMBDA { least[j] = at_most(least[j], v), most[j] = at_least(most[j], v), finite(v); };
  Index i = 0;
  for (; i + 4 * kIntLanes <= count; i += 4 * kIntLanes)
    SW_EACH(j, 4) take(j, load(x + i + j * kIntLanes));
  for (; i < count; i += kIntLanes) take(0, load_some(x + i, count - i, x + count));
  if (!finite.passed()) return {NAN, NAN};
  SW_EACH(j, 3) take(3, least[j]), take(3, most[j]);
  float low = 0, high = 0;
  SW_EACH(l, kIntLanes) low = std::min(low, least[3][l]), high = std::max(high, most[3][l]);
  return {low, high};
}

}  // namespace

KernelPtr plan_quantize(Index count, bool is_signed, const Options& options) {
  const Spans spans(count, tuning::integers::kConversionCycles / kIntLanes, options);
  return make_kernel("quantize", {4 * count, 4, 1}, {count}, [=](void* const* buffers) {
    quantize(spans, static_cast<const float*>(buffers[0]), *static_cast<const float*>(buffers[1]),
             whole_range(is_signed, code_at(buffers[2], is_signed)), static_cast<Byte*>(buffers[3]));
  });
}

KernelPtr plan_dequantize(Index count, bool is_signed, const Options& options) {
  const Spans spans(count, tuning::integers::kConversionCycles / kIntLanes, options);
  return make_kernel("dequantize", {count, 4, 1}, {4 * count}, [=](void* const* buffers) {
    spans.run([&](Span span) {
      const Decoder decoder({is_signed, code_at(buffers[2], is_signed), *static_cast<const float*>(buffers[1])});
      const Byte* const codes = static_cast<const Byte*>(buffers[0]);
      float* const y = static_cast<float*>(buffers[3]);
      for (Index i = span.begin; i < span.end; i += kIntLanes)
        store_some(y + i, decoder.steps(codes + i, span.end - i) * decoder.scale, span.end - i);
    });
  });
}

KernelPtr plan_dynamic_quantize(Index count, const Options& options) {
  const Spans spans(count, tuning::integers::kConversionCycles / kIntLanes, options);
  return make_kernel("quantize", {4 * count}, {count, 4, 1}, [=](void* const* buffers) {
    const float* const x = static_cast<const float*>(buffers[0]);
    std::vector<std::pair<float, float>> ranges(spans.tasks);
    spans.run([&](Span s) { ranges[s.begin / tuning::threads::kTaskElements] = range_of(x + s.begin, s.size()); });
    float low = 0, high = 0;
    for (const auto& [least, most] : ranges)
      low = std::isnan(least) ? least : std::min(low, least), high = std::max(high, most);
    const float scale = high == low ? 1 : (high - low) / 255;
    const int zero = int(std::nearbyint(std::fmin(std::fmax(-low / scale, 0.f), 255.f)));
    *static_cast<float*>(buffers[2]) = scale, *static_cast<Byte*>(buffers[3]) = Byte(zero);
    quantize(spans, x, scale, whole_range(false, zero), static_cast<Byte*>(buffers[1]));
  });
}

KernelPtr plan_requantize(Index count, const std::vector<Decoding>& terms, const Rounding& rounding,
                          const Options& options) {
  const Spans spans(count, tuning::integers::kConversionCycles / kIntLanes, options);
  return make_kernel("requantize", std::vector(terms.size(), count), {count}, [=](void* const* buffers) {
    spans.run([&](Span span) {
      const Rounder rounder(rounding);
      const Decoder first(terms.front()), second(terms.back());
      const auto at = [&](std::size_t n) { return static_cast<Byte*>(buffers[n]) + span.begin; };
      const auto one = [&, a = at(0)](Index i, Index lanes)
                           SW_LAMBDA { return first.steps(a + i, lanes) * first.scale; };
      if (terms.size() == 1) return rounder.store_all(at(1), span.size(), one);
      rounder.store_all(at(2), span.size(), [&, b = at(1)](Index i, Index lanes) SW_LAMBDA {
        return multiply_add(second.steps(b + i, lanes), second.scale, one(i, lanes));
      });
    });
  });
}

KernelPtr plan_lookup(Index count, const Options& options) {
  const Spans spans(count, 1, options);
  return make_kernel("lookup", {count, 256}, {count}, [=](void* const* buffers) {
    spans.run([&](Span span) {
      const Byte *const codes = static_cast<const Byte*>(buffers[0]), *const table =
                                                                          static_cast<const Byte*>(buffers[1]);
      Byte* const y = static_cast<Byte*>(buffers[2]);
      _Pragma("GCC unroll 8") for (Index i = span.begin, end = span.end; i < end; ++i) y[i] = table[codes[i]];
    });
  });
}

}  // namespace stridewise
