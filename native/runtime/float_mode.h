// Whether a thread's arithmetic takes subnormal numbers for zero. Intel processors are 100 times slower on them.
#pragma once

#include <cstdint>

namespace stridewise {

// Sets the mode of the calling thread, and puts the old one back at the end of its scope.
class FloatMode {
 public:
  explicit FloatMode(bool flush) : before_(read()), changed_((before_ & kFlush) != (flush ? kFlush : 0)) {
    if (changed_) write(flush ? before_ | kFlush : before_ & ~kFlush);
  }
  FloatMode(const FloatMode&) = delete;
  ~FloatMode() {
    if (changed_) write(before_);
  }

  static bool flushes() { return read() & kFlush; }

 private:
#if defined(__x86_64__)
  using Word = std::uint32_t;
  static constexpr Word kFlush = 0x8040;  // MXCSR's FTZ for results, and DAZ for operands.
  static Word read() { return __builtin_ia32_stmxcsr(); }
  static void write(Word word) { __builtin_ia32_ldmxcsr(word); }
#elif defined(__aarch64__)
  using Word = std::uint64_t;
  static constexpr Word kFlush = 1 << 24;  // FPCR's FZ, for both.
  static Word read() {
    Word word;
    asm volatile("mrs %0, fpcr" : "=r"(word));
    return word;
  }
  static void write(Word word) { asm volatile("msr fpcr, %0" : : "r"(word) : "memory"); }
#else
  using Word = unsigned;
  static constexpr Word kFlush = 0;
  static Word read() { return 0; }
  static void write(Word) {}
#endif

  Word before_;
  bool changed_;
};

}  // namespace stridewise
