// What nvcc gives a kernel, for a host compiler: the kernels' own text follows this file, unchanged.
#include <ucontext.h>

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__
#define __noinline__
#define __launch_bounds__(...)
#define __builtin_assume(condition) ((condition) ? void() : std::abort())
#define __shared__ static thread_local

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

// The threads of a block take turns, each running on to its next barrier, on stacks of their own.
struct Block {
  static constexpr std::size_t kStackBytes = 1 << 16;
  ucontext_t scheduler, threads[1024];
  void (*run_thread)(void*);
  void* call;
  unsigned finished;
  bool has_turns, has_barriers;
  char stacks[1024][kStackBytes];
};
static thread_local Block* block;

inline void __syncthreads() {
  if (!block->has_turns) std::abort();
  block->has_barriers = true;
  swapcontext(&block->threads[threadIdx.x], &block->scheduler);
}

// Backwards, since a card promises no order. If the first thread meets no barrier, a plain loop runs the others.
inline void run_block() {
  block->finished = 0, block->has_turns = true, block->has_barriers = false;
  for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;) {
    if (!block->has_turns) {
      block->run_thread(block->call);
      continue;
    }
    ucontext_t& thread = block->threads[threadIdx.x];
    getcontext(&thread);
    thread.uc_stack.ss_sp = block->stacks[threadIdx.x], thread.uc_stack.ss_size = Block::kStackBytes;
    thread.uc_link = &block->scheduler;
    makecontext(&thread, +[] { block->run_thread(block->call), ++block->finished; }, 0);
    swapcontext(&block->scheduler, &thread);
    block->has_turns = block->has_barriers;
  }
  while (block->has_barriers && block->finished < blockDim.x) {
    if (block->finished) std::abort();  // Some threads have left while others wait at a barrier.
    for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;) swapcontext(&block->scheduler, &block->threads[threadIdx.x]);
  }
}

template <class Parameter>
Parameter read_argument(const void* bytes) {
  Parameter value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class... Parameters, std::size_t... i>
void run_grid(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, void** arguments, std::index_sequence<i...>) {
  gridDim.x = blocks, blockDim.x = threads;
  auto call = [&] { kernel(read_argument<Parameters>(arguments[i])...); };
  block = static_cast<Block*>(std::malloc(sizeof(Block)));
  block->call = &call, block->run_thread = [](void* erased) { (*static_cast<decltype(call)*>(erased))(); };
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();
  std::free(block);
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
