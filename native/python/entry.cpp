// Gives one instruction set's build its module name. The bindings themselves are compiled once.
#include "python/bindings.h"

#define SW_MODULE(name, variable) NB_MODULE(name, variable)

SW_MODULE(STRIDEWISE_ISA, module) {
  module.attr("vector_bytes") = STRIDEWISE_VECTOR_BYTES;
  stridewise::bind_kernels(module);
}
