// Memory for results and scratch, and the sizes of the caches that scratch should fit.
#pragma once

#include <utility>

#include "kernel.h"

namespace stridewise {

// Uninitialised memory on a cache-line boundary. Large blocks are recycled within a bound, because
// faulting in fresh pages costs more than most kernels take to fill them.
class Block {
 public:
  Block() = default;
  explicit Block(Index bytes, bool recycled = true);  // What lives long is not `recycled`, but goes back at once.
  Block(Block&& other) noexcept { *this = std::move(other); }
  Block& operator=(Block&& other) noexcept {
    std::swap(data_, other.data_), std::swap(capacity_, other.capacity_), std::swap(recycled_, other.recycled_);
    return *this;
  }
  ~Block();

  template <class T = char>
  T* data() const {
    return static_cast<T*>(data_);
  }
  Index capacity() const { return capacity_; }

 private:
  void* data_ = nullptr;
  Index capacity_ = 0;
  bool recycled_ = true;
};

// Gives the blocks that wait to be recycled back to the system.
void release_idle_blocks();

// A task's scratch, cut from memory that its thread keeps. One may be live on a thread at a time.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(count * Index(sizeof(T))));
  }

 private:
  void* take_bytes(Index bytes);

  Block& kept_;
  Index wanted_ = 0;
  std::vector<Block> overflow_;
};

struct Caches {
  Index l1, l2;  // Bytes of data for one core.
};

const Caches& caches();

}  // namespace stridewise
