// Many kernels in one call, so that no Python runs between the layers of a network.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "kernel.h"
#include "python/bindings.h"
#include "python/unlocked.h"
#include "python/views.h"
#include "runtime/float_mode.h"

namespace nb = nanobind;

namespace stridewise {
namespace {

// Where a kernel's buffer is: which array, and how many bytes into it.
using Location = std::pair<std::size_t, Index>;

// Arrays that many runs read. Asking NumPy for their buffers every time would cost more than a small layer does.
struct Pinned {
  explicit Pinned(const nb::list& arrays) : views(arrays.size()) {
    for (const nb::handle array : arrays) {
      const Py_buffer& view = views.add(array, false);
      is_ready<true>(view);
      spans.emplace_back(static_cast<char*>(view.buf), view.len);
    }
  }

  Views views;
  std::vector<std::pair<char*, Index>> spans;
};

class KernelSequence {
 public:
  // `locations` holds the buffers of the first kernel, then those of the second, and so on: the array of each,
  // and which of `offsets` it lies at, or -1 for the array's start. A run is given `arrays` arrays, and
  // the pinned ones numbered `pins` follow them.
  KernelSequence(std::vector<KernelPtr> kernels, std::vector<Location> locations, const std::vector<Index>& offsets,
         std::size_t arrays, std::vector<std::size_t> pins)
      : kernels_(std::move(kernels)),
        locations_(std::move(locations)),
        pins_(std::move(pins)),
        needs_(arrays + pins_.size()) {
    std::size_t next = 0;
    const auto note = [&](Index bytes, bool written) {
      auto& [array, offset] = locations_.at(next++);
      offset = offset < 0 ? 0 : offsets.at(offset);
      require(offset >= 0 && offset % 8 == 0, "an offset is negative or unaligned");
      Need& need = needs_.at(array);
      need = {std::max(need.bytes, offset + bytes), need.written || written};
    };
    for (const KernelPtr& kernel : kernels_) {
      for (const Index bytes : kernel->input_bytes) note(bytes, false);
      for (const Index bytes : kernel->output_bytes) note(bytes, true);
    }
    require(next == locations_.size(), "the kernels take another number of buffers");
  }

  // If an array is not contiguous and aligned, nothing is written: `run` raises, and `try_run` gives false.
  template <bool Insist>
  bool run(const nb::list& arrays, const Pinned& pinned) const {
    require(arrays.size() + pins_.size() == needs_.size(), "the sequence takes another number of arrays");
    Views views(arrays.size());
    std::vector<char*> starts;
    starts.reserve(needs_.size());
    const auto add = [&](void* start, Index bytes) {
      require(bytes >= needs_[starts.size()].bytes, "an array is smaller than planned");
      starts.push_back(static_cast<char*>(start));
    };
    for (const nb::handle array : arrays) {
      const Py_buffer& view = views.add(array, needs_[starts.size()].written);
      if (!is_ready<Insist>(view)) return false;
      add(view.buf, view.len);
    }
    for (const std::size_t pin : pins_) {
      const auto [start, bytes] = pinned.spans.at(pin);
      require(!needs_[starts.size()].written, "a pinned array is only read");
      add(start, bytes);
    }
    std::vector<void*> buffers;
    buffers.reserve(locations_.size());
    for (const auto& [array, offset] : locations_) buffers.push_back(starts[array] + offset);
    Unlocked unlocked;
    void* const* own = buffers.data();
    for (const KernelPtr& kernel : kernels_) {
      unlocked.poll_signals();
      const FloatMode mode(kernel->flushes_subnormals);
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
  std::vector<std::size_t> pins_;
  std::vector<Need> needs_;
};

// The steps that write a value and that last read it, and the values that it may overwrite if they are of its size.
using Lifetime = std::tuple<Index, Index, std::vector<std::size_t>>;

// An offset for each value, in the order of writing, and the bytes that all need. Each takes the smallest gap.
std::pair<std::vector<Index>, Index> assign_offsets(const std::vector<Lifetime>& lifetimes, const std::vector<Index>& sizes) {
  constexpr Index kAlignment = 64;
  struct Buffer {
    Index start, end, last;
  };
  require(lifetimes.size() == sizes.size(), "each value needs a size");
  std::vector<Buffer> live;  // By their starts.
  std::vector<Index> offsets;
  Index total = 0;
  for (const auto& [first, last, in_place] : lifetimes) {
    std::erase_if(live, [first = first](const Buffer& buffer) { return buffer.last < first; });
    const Index size = sizes[offsets.size()],
                room = (std::max<Index>(size, 1) - 1) / kAlignment * kAlignment + kAlignment;
    const auto overwritten = std::ranges::find(in_place, size, [&](std::size_t value) { return sizes.at(value); });
    if (overwritten != in_place.end()) {
      const auto buffer = std::ranges::find(live, offsets.at(*overwritten), &Buffer::start);
      require(buffer != live.end() && buffer->last == first, "a value that is overwritten is read later");
      buffer->last = last, offsets.push_back(buffer->start);
      continue;
    }
    const auto start_of = [&](std::size_t gap) { return gap ? live[gap - 1].end : 0; };
    std::size_t best = live.size();
    Index least = INT64_MAX;
    for (std::size_t gap = 0; gap < live.size(); ++gap)
      if (const Index width = live[gap].start - start_of(gap); width >= room && width < least)
        least = width, best = gap;
    const Index start = start_of(best);
    live.insert(live.begin() + best, {start, start + room, last});
    offsets.push_back(start), total = std::max(total, start + room);
  }
  return {offsets, total};
}

}  // namespace

void bind_sequence(nb::module_& module) {
  nb::class_<Pinned>(module, "Pinned").def(nb::init<const nb::list&>());
  nb::class_<KernelSequence>(module, "KernelSequence")
      .def(nb::init<std::vector<KernelPtr>, std::vector<Location>, const std::vector<Index>&, std::size_t,
                    std::vector<std::size_t>>())
      .def("run", &KernelSequence::run<true>)
      .def("try_run", &KernelSequence::run<false>);
  module.def("assign_offsets", assign_offsets);
}

}  // namespace stridewise
