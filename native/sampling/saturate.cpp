// Blended values as the narrow integers of an image.
#include <algorithm>

#include "runtime/threads.h"
#include "sampling/sampling.h"
#include "simd.h"

namespace stridewise {
namespace {

template <class Word>
class Saturate final : public Kernel {
  static constexpr Index V = kLanes<float>, kEach = tuning::threads::kTaskElements;
  using Words = Vec<Word, V * sizeof(Word)>;

 public:
  Saturate(Index count, float low, float high, int threads) : count_(count), low_(low), high_(high) {
    algorithm = "round";
    input_bytes = {count * 4}, output_bytes = {count * Index(sizeof(Word))};
    threads_ = threads_for(double(count) * tuning::copies::kConvertCycles, threads);
  }

  void run(void* const* buffers) const override {
    const float* const x = static_cast<const float*>(buffers[0]);
    Word* const y = static_cast<Word*>(buffers[1]);
    const Vec<float> low = splat(low_), high = splat(high_), zero{}, half = splat(std::nextafter(0.5f, 0.f));
    parallel_for(ceil_div(count_, kEach), threads_, [=, count = count_](Index task) {
      for (Index i = task * kEach, end = std::min(i + kEach, count); i < end; i += V) {
        const Vec<float> given = load_some(x + i, end - i, x + count);
        const Vec<float> value = given == given ? at_most(at_least(given, low), high) : zero;
        const auto whole = __builtin_convertvector(value + (value < 0 ? -half : half), Mask<float>);
        const Words words = __builtin_convertvector(whole, Words);
        i + V <= end ? store(y + i, words) : void(std::memcpy(y + i, &words, (end - i) * sizeof(Word)));
      }
    });
  }

 private:
  Index count_;
  float low_, high_;
  int threads_;
};

}  // namespace

KernelPtr plan_saturate(Index count, Index bytes, float low, float high, const Options& options) {
  if (bytes == 1) return std::make_shared<Saturate<std::uint8_t>>(count, low, high, options.threads);
  return std::make_shared<Saturate<std::uint16_t>>(count, low, high, options.threads);
}

}  // namespace stridewise
