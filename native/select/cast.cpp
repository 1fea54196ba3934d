// Changes of type between float32 and the types in which models take and give their data.
#include "runtime/threads.h"
#include "select/select.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

using Conversion = void(const void* from, void* to, Index count);

// By way of `Middle`, for which the processor has an instruction where it has none for the whole.
template <class Source, class Target, class Middle = Target>
void convert_numbers(const void* from, void* to, Index count) {
  constexpr int V = kVectorBytes / std::max({sizeof(Source), sizeof(Middle), sizeof(Target)});
  const auto* const x = static_cast<const Source*>(from);
  auto* const y = static_cast<Target*>(to);
  const auto converted = [](const Source* some) SW_LAMBDA {
    const auto middle = __builtin_convertvector(load<V * sizeof(Source)>(some), Vec<Middle, V * sizeof(Middle)>);
    return __builtin_convertvector(middle, Vec<Target, V * sizeof(Target)>);
  };
  Index i = 0;
  for (; i + V <= count; i += V) store(y + i, converted(x + i));
  Source tail[V] = {};
  std::copy(x + i, x + count, tail);
  const auto last = converted(tail);
  for (int l = 0; i + l < count; ++l) y[i + l] = last[l];
}

Conversion* conversion(Element source, Element target) {
  using enum Element;
  const struct {
    Element source, target;
    Conversion* function;
  } known[] = {
      {float16, float32, [](const void* x, void* y, Index n) { convert_halves(x, float16, y, float32, n); }},
      {float32, float16, [](const void* x, void* y, Index n) { convert_halves(x, float32, y, float16, n); }},
      {float64, float32, convert_numbers<double, float>},
      {float32, float64, convert_numbers<float, double>},
      {uint8, float32, convert_numbers<std::uint8_t, float, std::int32_t>},
      {int32, float32, convert_numbers<std::int32_t, float>},
      {float32, int32, convert_numbers<float, std::int32_t>},
      {int64, float32, convert_numbers<Index, float>},
      {float32, int64, convert_numbers<float, Index>},
      {int32, int64, convert_numbers<std::int32_t, Index>},
      {int64, int32, convert_numbers<Index, std::int32_t>},
  };
  for (const auto& entry : known)
    if (entry.source == source && entry.target == target) return entry.function;
  return nullptr;
}

class Cast final : public Kernel {
 public:
  Cast(Element source, Element target, Index count, int threads)
      : function_(conversion(source, target)), from_(size_of(source)), to_(size_of(target)), count_(count) {
    algorithm = "cast";
    input_bytes = {count * from_}, output_bytes = {count * to_};
    threads_ = threads_for(double(count) * tuning::copies::kConvertCycles, threads);
  }

  void run(void* const* buffers) const override {
    using tuning::threads::kTaskElements;
    parallel_for(ceil_div(count_, kTaskElements), threads_, [&](Index task) {
      const Span span = piece(task, kTaskElements, count_);
      function_(static_cast<const char*>(buffers[0]) + span.begin * from_,
                static_cast<char*>(buffers[1]) + span.begin * to_, span.size());
    });
  }

 private:
  Conversion* function_;
  Index from_, to_, count_;
  int threads_;
};

}  // namespace

KernelPtr plan_cast(Element source, Element target, Index count, const Options& options) {
  return conversion(source, target) ? std::make_shared<Cast>(source, target, count, options.threads) : nullptr;
}

}  // namespace stridewise
