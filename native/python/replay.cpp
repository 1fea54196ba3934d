// Many kernels in one call, so that no Python runs between the layers of a network.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "kernel.h"
#include "python/bindings.h"
#include "python/views.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

// Where a kernel's buffer is: which of the arrays that `run` is given, and how many bytes into it.
using Location = std::pair<std::size_t, Index>;

class Replay {
 public:
  // `locations` holds the buffers of the first kernel, then those of the second, and so on.
  Replay(std::vector<KernelPtr> kernels, std::vector<Location> locations, std::size_t arrays)
      : kernels_(std::move(kernels)), locations_(std::move(locations)), needs_(arrays) {
    std::size_t next = 0;
    const auto note = [&](Index bytes, bool written) {
      const auto [array, offset] = locations_.at(next++);
      if (offset < 0 || offset % 8) throw nb::value_error("an offset is negative or unaligned");
      Need& need = needs_.at(array);
      need = {std::max(need.bytes, offset + bytes), need.written || written};
    };
    for (const KernelPtr& kernel : kernels_) {
      for (const Index bytes : kernel->input_bytes) note(bytes, false);
      for (const Index bytes : kernel->output_bytes) note(bytes, true);
    }
    if (next != locations_.size()) throw nb::value_error("the kernels take another number of buffers");
  }

  // False, with nothing written, if an array is not contiguous and aligned.
  bool run(const nb::list& arrays) const {
    if (arrays.size() != needs_.size()) throw nb::value_error("the replay takes another number of arrays");
    Views views(needs_.size());
    std::vector<char*> starts;
    for (const Need& need : needs_) {
      const Py_buffer& view = views.add(arrays[starts.size()], need.written);
      if (view.len < need.bytes) throw nb::value_error("an array is smaller than planned");
      if (!PyBuffer_IsContiguous(&view, 'C') || reinterpret_cast<std::uintptr_t>(view.buf) % view.itemsize)
        return false;
      starts.push_back(static_cast<char*>(view.buf));
    }
    std::vector<void*> buffers;
    buffers.reserve(locations_.size());
    for (const auto& [array, offset] : locations_) buffers.push_back(starts[array] + offset);
    const nb::gil_scoped_release unlocked;
    void* const* own = buffers.data();
    for (const KernelPtr& kernel : kernels_) {
      kernel->run(own);
      own += kernel->input_bytes.size() + kernel->output_bytes.size();
    }
    return true;
  }

 private:
  struct Need {
    Index bytes = 0;
    bool written = false;
  };

  std::vector<KernelPtr> kernels_;
  std::vector<Location> locations_;
  std::vector<Need> needs_;
};

}  // namespace

void bind_replay(nb::module_& module) {
  nb::class_<Replay>(module, "Replay")
      .def(nb::init<std::vector<KernelPtr>, std::vector<Location>, std::size_t>())
      .def("run", &Replay::run);
}

}  // namespace stridewise
