// Gives one instruction set's build its module name. The bindings themselves are compiled once.
#include "python/bindings.h"

#define SW_MODULE(name, variable) NB_MODULE(name, variable)

SW_MODULE(STRIDEWISE_ISA, module) {
  module.attr("vector_bytes") = STRIDEWISE_VECTOR_BYTES;
  // Two builds cannot bind the same types in one process, and tools import every module of a package.
  // So importing does nothing, and only the build that is chosen is asked to bind.
  module.def("bind", [](nanobind::module_ self) { stridewise::bind_kernels(self); });
}
