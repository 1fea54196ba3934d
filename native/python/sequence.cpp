// Many kernels in one call, so that no Python runs between the layers of a network.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "kernel.h"
#include "python/bindings.h"
#include "select/select.h"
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

// What joins one turn of a loop to the next. Arrays are given by their numbers.
struct Joints {
  std::vector<std::size_t> stacks;                          // Each turn sees its own row of these.
  std::vector<std::pair<std::size_t, std::size_t>> copies;  // After the kernels, from the first to the second,
  std::vector<std::pair<std::size_t, std::size_t>> swaps;   // and then these change places.
  std::optional<std::size_t> flag;                          // The loop ends once this bool is false.
  bool is_tentative;  // Whether an index out of range only ends the loop, before the turn in which it arises.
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
    add_pins(pinned, starts);
    std::vector<void*> buffers(locations_.size());
    Unlocked unlocked;
    run_kernels(starts, buffers, unlocked);
    return true;
  }

  // Runs the kernels up to `turns` times, and gives how often it has. The `others` are arrays that only the joints
  // use, and are numbered after the pinned ones.
  Index repeat(const nb::list& arrays, const Pinned& pinned, const nb::list& others, const Joints& joints, Index turns,
               bool reverse) const {
    require(arrays.size() + pins_.size() == needs_.size() && turns > 0, "the loop takes other arrays, or no turn");
    std::vector<Need> needs = needs_;
    needs.resize(needs_.size() + others.size());
    for (const auto& [_, target] : joints.copies) needs.at(target).written = true;
    for (const auto& [a, b] : joints.swaps) needs.at(a).written = needs.at(b).written = true;

    Views views(arrays.size() + others.size());
    std::vector<char*> starts;
    std::vector<Index> bytes;
    const auto add = [&](const nb::list& list) {
      for (const nb::handle array : list) {
        const Py_buffer& view = views.add(array, needs[starts.size()].written);
        is_ready<true>(view);
        starts.push_back(static_cast<char*>(view.buf)), bytes.push_back(view.len);
      }
    };
    add(arrays);
    for (const std::size_t pin : pins_) {
      require(!needs[bytes.size()].written, "a pinned array is only read");
      bytes.push_back(pinned.spans.at(pin).second);
    }
    add_pins(pinned, starts);
    add(others);
    for (const std::size_t stack : joints.stacks) {
      bytes.at(stack) /= turns;
      if (reverse) starts[stack] += (turns - 1) * bytes[stack];
    }
    for (std::size_t k = 0; k < needs.size(); ++k) require(bytes[k] >= needs[k].bytes, "an array is smaller than planned");
    for (const auto* pairs : {&joints.copies, &joints.swaps})
      for (const auto& [a, b] : *pairs) require(bytes.at(a) == bytes.at(b), "joined arrays differ in size");
    require(!joints.flag || bytes.at(*joints.flag) == 1, "the flag is not one bool");

    std::vector<void*> buffers(locations_.size());
    Unlocked unlocked;
    for (Index done = 1;; ++done) {
      try {
        run_kernels(starts, buffers, unlocked);
      } catch (const OutOfRange&) {
        if (!joints.is_tentative) throw;
        if (joints.flag) *starts[*joints.flag] = 1;
        return done - 1;
      }
      for (const auto& [source, target] : joints.copies) std::memcpy(starts[target], starts[source], bytes[target]);
      for (const auto& [a, b] : joints.swaps) std::swap(starts[a], starts[b]);
      if (done == turns || (joints.flag && !*starts[*joints.flag])) return done;
      for (const std::size_t stack : joints.stacks) starts[stack] += reverse ? -bytes[stack] : bytes[stack];
    }
  }

 private:
  void add_pins(const Pinned& pinned, std::vector<char*>& starts) const {
    for (const std::size_t pin : pins_) {
      const auto [start, bytes] = pinned.spans.at(pin);
      require(!needs_[starts.size()].written, "a pinned array is only read");
      require(bytes >= needs_[starts.size()].bytes, "an array is smaller than planned");
      starts.push_back(start);
    }
  }

  void run_kernels(const std::vector<char*>& starts, std::vector<void*>& buffers, Unlocked& unlocked) const {
    for (std::size_t k = 0; k < buffers.size(); ++k) buffers[k] = starts[locations_[k].first] + locations_[k].second;
    void* const* own = buffers.data();
    for (const KernelPtr& kernel : kernels_) {
      unlocked.poll_signals();
      const FloatMode mode(kernel->flushes_subnormals);
      kernel->run(own);
      own += kernel->input_bytes.size() + kernel->output_bytes.size();
    }
  }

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
  using Pairs = decltype(Joints::copies);
  nb::class_<Joints>(module, "Joints")
      .def(nb::init<std::vector<std::size_t>, Pairs, Pairs, std::optional<std::size_t>, bool>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::arg());
  nb::class_<KernelSequence>(module, "KernelSequence")
      .def(nb::init<std::vector<KernelPtr>, std::vector<Location>, const std::vector<Index>&, std::size_t,
                    std::vector<std::size_t>>())
      .def("run", &KernelSequence::run<true>)
      .def("repeat", &KernelSequence::repeat)
      .def("try_run", &KernelSequence::run<false>);
  module.def("assign_offsets", assign_offsets);
}

}  // namespace stridewise
