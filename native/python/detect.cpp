// Which builds of the core this processor can run. It is a module of its own, so that it can be asked
// before any instruction of those builds is loaded.
#include <nanobind/nanobind.h>

NB_MODULE(detect, module) {
  module.def("supported", [] {
    nanobind::list names;
#ifdef __x86_64__
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"))
      names.append("avx512");
    if (avx2) names.append("avx2");
#endif
    names.append("baseline");
    names.append("wide");
    return names;
  });
}
