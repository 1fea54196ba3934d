// What nvcc gives a kernel, for a host compiler: the kernels' own text follows this file, unchanged.
#include <cstddef>
#include <cstring>
#include <type_traits>
#include <utility>

#define __global__
#define __device__

// <cmath> would take longer to compile than the kernels.
inline float fabs(float x) { return __builtin_fabsf(x); }
inline double fabs(double x) { return __builtin_fabs(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline double pow(double x, double y) { return __builtin_pow(x, y); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }

struct Dimension {
  unsigned x;
};
static thread_local Dimension gridDim, blockDim, blockIdx, threadIdx;

template <class Parameter>
Parameter read_argument(const void* bytes) {
  Parameter value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class... Parameters, std::size_t... i>
void run_grid(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, void** arguments, std::index_sequence<i...>) {
  gridDim.x = blocks, blockDim.x = threads;
  // Backwards, since a card promises no order.
  for (blockIdx.x = blocks; blockIdx.x-- > 0;)
    for (threadIdx.x = threads; threadIdx.x-- > 0;) kernel(read_argument<Parameters>(arguments[i])...);
}

// A card would take arguments of the wrong number, size or kind without a word. Here the result is false.
template <class... Parameters>
bool launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, void** arguments, const int* signature, int count) {
  const int declared[] = {int(sizeof(Parameters)) * (std::is_floating_point_v<Parameters> ? -1 : 1)...};
  if (count != sizeof...(Parameters) || std::memcmp(signature, declared, sizeof declared)) return false;
  run_grid(kernel, blocks, threads, arguments, std::index_sequence_for<Parameters...>{});
  return true;
}

#define EXPORT_LAUNCHER(kernel)                                                                                           \
  extern "C" bool launch_##kernel(unsigned blocks, unsigned threads, void** arguments, const int* signature, int count) { \
    return launch(kernel, blocks, threads, arguments, signature, count);                                                  \
  }
