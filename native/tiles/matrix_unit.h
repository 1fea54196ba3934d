// Intel's matrix unit (AMX), which multiplies blocks of 16 by 16 words. Builds for narrower vectors run a plain twin,
// so that the code around it can be tested on any processor.
#pragma once

#include "tiles/dot.h"

namespace stridewise {

#ifdef __AVX512F__
constexpr bool kNeedsMatrixUnit = true;
#else
constexpr bool kNeedsMatrixUnit = false;
#endif

bool has_matrix_unit();

// Whether a product runs in the matrix unit's blocks.
enum class Blocks { never, if_faster, always };

// For floats. Tests force them with an algorithm that ends in "-blocks", where the processor or the twin can run it.
Blocks allowed_blocks(Element, const Options&);

// While one lives, its thread may use the registers.
struct MatrixUnit {
  MatrixUnit();
  MatrixUnit(const MatrixUnit&) = delete;
  ~MatrixUnit();
};

// Registers 0 to 3 hold sums, 4 and 5 rows of a, and 6 and 7 columns of b. Steps are in words. With integer sums a word
// of a or b holds four bytes, and with float sums two bfloat16.
#ifdef __AVX512F__
template <class T, Index Side>
struct MatrixRegisters {
  template <int R>
  SW_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(R));
  }
  template <int R>
  SW_INLINE void read(const T* from, Index step) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(step), "i"(R) : "memory");
  }
  template <int R>
  SW_INLINE void write(T* to, Index step) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(step), "i"(R) : "memory");
  }
  template <int C, int A, int B>
  SW_INLINE void add_product() {
    if constexpr (std::is_integral_v<T>)
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
    else
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  }
};
#else
template <class T, Index Side>
class MatrixRegisters {
 public:
  template <int R>
  void clear() {
    std::memset(rows_[R], 0, sizeof(rows_[R]));
  }
  template <int R>
  void read(const T* from, Index step) {
    for (Index r = 0; r < Side; ++r) std::memcpy(rows_[R][r], from + r * step, 4 * width(R));
  }
  template <int R>
  void write(T* to, Index step) {
    for (Index r = 0; r < Side; ++r) std::memcpy(to + r * step, rows_[R][r], 4 * width(R));
  }
  template <int C, int A, int B>
  void add_product() {
    add_product(C, A, B);
  }

 private:
  using Words = Vec<std::uint32_t>;

  static constexpr Index width(int r) { return r == 4 || r == 5 ? Side : kLanes<T>; }

  [[gnu::noinline]] void add_product(int c, int a, int b) {
    for (Index r = 0; r < Side; ++r) {
      Vec<T> sum{};
      for (Index k = 0; k < Side; ++k) {
        const Words x = splat(rows_[a][r][k]), y = load(rows_[b][k]);
        if constexpr (std::is_integral_v<T>)
          sum = plain_dot<Dot::bytes>(sum, Ints(x), Ints(y));
        else
          sum += Vec<T>(x << 16) * Vec<T>(y << 16) + Vec<T>(x >> 16 << 16) * Vec<T>(y >> 16 << 16);
      }
      if constexpr (std::is_integral_v<T>)
        store(rows_[c][r], load(rows_[c][r]) + Words(sum));
      else
        store(rows_[c][r], Words(Vec<T>(load(rows_[c][r])) + sum));
    }
  }

  std::uint32_t rows_[8][Side][Side];
};
#endif

}  // namespace stridewise
