// What every kernel shares. sources.py puts the element type `T`, the integer type `Index`, the spatial rank `kRank` and
// each file's own constants before this text.
//
// There are no atomics, so results repeat. No header is included, so NVRTC needs no toolkit. The structs that kernels take
// by value hold only pointers and `Index` members, in the order in which the launch code packs them.

// At low ranks, loops over the axes are unrolled so that points stay in registers. The highest would then take minutes to compile.
[[maybe_unused]] constexpr bool kUnrolled = kRank <= 4;
#define EACH_AXIS(a) _Pragma("unroll (kUnrolled ? kRank : 1)") for (int a = 0; a < kRank; ++a)
#define UNROLLED _Pragma("unroll")

[[maybe_unused]] constexpr int kBlockThreads = 256;

// Takes the lowest digit, in base `base`, off `number`, which is at least 0.
__device__ inline Index take_digit(Index& number, Index base) {
  const Index rest = sizeof(Index) == 4 ? Index(unsigned(number) / unsigned(base)) : number / base, digit = number - rest * base;
  number = rest;
  return digit;
}

// For a numerator of at least 0.
__device__ constexpr Index ceil_divide(Index numerator, Index divisor) { return divisor == 1 ? numerator : (numerator + divisor - 1) / divisor; }

// 0 <= position < size, in one comparison.
__device__ inline bool is_within(Index position, Index size) {
  return sizeof(Index) == 4 ? unsigned(position) < unsigned(size) : (unsigned long long)position < (unsigned long long)size;
}

// `pointer + offset` in one instruction. The compiler would widen the offsets and add them again for each address.
template <class Element>
__device__ Element* advanced(Element* pointer, Index offset) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Index) == 4) {
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(int(offset)), "n"(sizeof(Element)));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  } else
#endif
    return pointer + offset;
}

// `is_real ? *source : 0`. Under a branch, the compiler would share no work between the addresses of neighbours.
template <class Element>
__device__ Element read_if(const Element* source, bool is_real) {
#ifdef __CUDA_ARCH__
  Element value;
  if constexpr (sizeof(Element) == 4)
    asm("{ .reg .pred real; setp.ne.u32 real, %2, 0; mov.b32 %0, 0; @real ld.global.nc.b32 %0, [%1]; }"
        : "=&r"(reinterpret_cast<unsigned&>(value)) : "l"(source), "r"(unsigned(is_real)));
  else
    asm("{ .reg .pred real; setp.ne.u32 real, %2, 0; mov.b64 %0, 0; @real ld.global.nc.b64 %0, [%1]; }"
        : "=&l"(reinterpret_cast<unsigned long long&>(value)) : "l"(source), "r"(unsigned(is_real)));
  return value;
#else
  return is_real ? *source : Element(0);
#endif
}
