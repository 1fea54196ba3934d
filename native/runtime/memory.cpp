#include "runtime/memory.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <new>

#include "runtime/system.h"

namespace stridewise {
namespace {

constexpr Index kLine = 64;
constexpr Index kLarge = Index(1) << 17;
constexpr Index kHugePage = Index(1) << 21;
constexpr Index kFirstIdleBytes = Index(32) << 20, kMaxIdleBytes = Index(256) << 20;
constexpr std::size_t kMaxIdleBlocks = 32;
constexpr Index kMaxKeptScratch = Index(16) << 20;

// The sanitizer watches the heap, where each block and each piece of scratch must then stand alone.
#ifdef STRIDEWISE_SANITIZE
constexpr bool kRecycle = false;
#else
constexpr bool kRecycle = true;
#endif

bool fits(Index bytes, Index capacity) { return bytes <= capacity && capacity <= bytes + bytes / 3; }

// The limit grows only when a block that was released turns out to be wanted, so one large call leaves little behind.
struct Idle {
  std::mutex mutex;
  std::vector<std::pair<void*, Index>> blocks;  // Oldest first.
  Index bytes = 0, limit = kFirstIdleBytes;
  std::array<Index, kMaxIdleBlocks> released{};  // The latest capacities that were over the limit.
  std::size_t releases = 0;

  void release(std::size_t number) {
    const auto [data, capacity] = blocks[number];
    os::unmap_pages(data, capacity);
    bytes -= capacity;
    blocks.erase(blocks.begin() + number);
  }

  void add(void* data, Index capacity) {
    blocks.emplace_back(data, capacity), bytes += capacity;
    if (blocks.size() > kMaxIdleBlocks) release(0);
    while (bytes > limit) {
      const std::size_t number = capacity > limit ? blocks.size() - 1 : 0;
      released[releases++ % released.size()] = blocks[number].second;
      release(number);
    }
  }

  void note_miss(Index wanted) {
    const auto found = std::ranges::find_if(released, [&](Index capacity) { return fits(wanted, capacity); });
    if (found != released.end()) limit = std::min(kMaxIdleBytes, limit + std::exchange(*found, 0));
  }
};

// Never destroyed: arrays may be freed while the interpreter shuts down.
Idle& idle = []() -> Idle& {
  os::at_fork([] { idle.mutex.lock(); }, [] { idle.mutex.unlock(); }, [] { idle.mutex.unlock(); });
  auto* created = new Idle;
  created->blocks.reserve(kMaxIdleBlocks + 1);
  return *created;
}();

Index round_up(Index n, Index unit) { return (n + unit - 1) / unit * unit; }

// Found at load: a static inside the function would take a lock, which a fork could leave held.
const Caches found_caches = [] {
  Caches sizes{32 << 10, 512 << 10};
  if (const long l1 = os::cache_bytes(1); l1 > 0) sizes.l1 = std::clamp(l1, 16L << 10, 128L << 10);
  if (const long l2 = os::cache_bytes(2); l2 > 0) sizes.l2 = std::clamp(l2, 256L << 10, 2L << 20);
  return sizes;
}();

}  // namespace

Block::Block(Index bytes, bool recycled) : recycled_(recycled) {
  if (bytes < kLarge || !kRecycle) {
    data_ = ::operator new(bytes, std::align_val_t(kLine));
    capacity_ = bytes;
    return;
  }
  if (recycled) {
    const std::lock_guard lock(idle.mutex);
    // The newest block that fits is the likeliest to be in the cache.
    const auto found = std::find_if(idle.blocks.rbegin(), idle.blocks.rend(),
                                    [&](const auto& block) { return fits(bytes, block.second); });
    if (found != idle.blocks.rend()) {
      data_ = found->first, capacity_ = found->second;
      idle.bytes -= capacity_;
      idle.blocks.erase(std::next(found).base());
      return;
    }
    idle.note_miss(bytes);
  }
  const Index capacity = round_up(bytes, bytes >= 3 * kHugePage ? kHugePage : kLarge / 4);
  void* const mapped = os::map_pages(capacity);
  if (!mapped) throw std::bad_alloc();
  // A block that no larger one will follow has small pages at its end, so that what is rounded up costs nothing.
  if (capacity >= kHugePage) os::prefer_huge_pages(mapped, recycled ? capacity : bytes);
  data_ = mapped, capacity_ = capacity;
}

Block::~Block() {
  if (capacity_ < kLarge || !kRecycle) {
    ::operator delete(data_, std::align_val_t(kLine));
  } else if (!recycled_ || capacity_ > kMaxIdleBytes) {
    os::unmap_pages(data_, capacity_);
  } else {
    const std::lock_guard lock(idle.mutex);
    idle.add(data_, capacity_);
  }
}

void release_idle_blocks() {
  const std::lock_guard lock(idle.mutex);
  while (!idle.blocks.empty()) idle.release(0);
  idle.limit = kFirstIdleBytes;
}

Scratch::Scratch()
    : kept_([]() -> Block& {
        thread_local Block kept;
        return kept;
      }()) {}

Scratch::~Scratch() {
  if (overflow_.empty() || wanted_ > kMaxKeptScratch || !kRecycle) return;
  overflow_.clear();
  try {
    kept_ = Block(wanted_ + wanted_ / 4);
  } catch (const std::bad_alloc&) {
    // The next task allocates piece by piece, as this one did.
  }
}

void* Scratch::take_bytes(Index bytes) {
  const Index start = wanted_;
  wanted_ += round_up(bytes, kLine);
  if (wanted_ <= kept_.capacity() && kRecycle) return kept_.data() + start;
  return overflow_.emplace_back(bytes).data();
}

const Caches& caches() { return found_caches; }

}  // namespace stridewise
