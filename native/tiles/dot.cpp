#include "tiles/dot.h"

#if defined(__AVX2__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace stridewise {

bool has_byte_dot() {
#if defined(__AVX2__)
  static const bool found = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    __get_cpuid_count(7, kVectorBytes == 64 ? 0 : 1, &a, &b, &c, &d);
    return bool(kVectorBytes == 64 ? c >> 11 & 1 : a >> 4 & 1);  // AVX-512 VNNI, or AVX-VNNI.
  }();
  return found;
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}

}  // namespace stridewise
