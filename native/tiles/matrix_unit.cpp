#include "tiles/matrix_unit.h"

#ifdef __AVX512F__
#include <cpuid.h>
#endif

#include "runtime/system.h"

namespace stridewise {

bool has_matrix_unit() {
#ifdef __AVX512F__
  static const bool found = [] {
    constexpr unsigned kWanted = 1 << 22 | 1 << 24 | 1 << 25;  // AMX-BF16, AMX-TILE and AMX-INT8.
    unsigned a = 0, b = 0, c = 0, d = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    return (d & kWanted) == kWanted && os::allow_matrix_unit();
  }();
  return found;
#else
  return false;
#endif
}

Blocks allowed_blocks(Element element, const Options& options) {
  if (element != Element::float32 || options.exact) return Blocks::never;
  if (options.algorithm.empty()) return has_matrix_unit() ? Blocks::if_faster : Blocks::never;
  return options.algorithm.ends_with("-blocks") && (!kNeedsMatrixUnit || has_matrix_unit()) ? Blocks::always
                                                                                            : Blocks::never;
}

MatrixUnit::MatrixUnit() {
#ifdef __AVX512F__
  alignas(64) static constexpr struct {
    std::uint8_t palette = 1, reserved[15] = {};
    std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } shapes;
  asm volatile("ldtilecfg %0" ::"m"(shapes));
#endif
}

MatrixUnit::~MatrixUnit() {
#ifdef __AVX512F__
  asm volatile("tilerelease");  // Otherwise every switch of threads would save the registers.
#endif
}

}  // namespace stridewise
