// Which builds of the core this processor can run. It is a module of its own, so that it can be asked
// before any instruction of those builds is loaded.
#include <nanobind/nanobind.h>

#include "probe/builds.h"

NB_MODULE(detect, module) {
  module.def("supported", [] {
    nanobind::list names;
    for (const char* name : stridewise::runnable_builds()) names.append(name);
    names.append("wide");
    return names;
  });
}
