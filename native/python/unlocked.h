#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <exception>
#include <thread>

namespace stridewise {

// Releases the GIL for its scope.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() { lock(); }

  // Runs Python's signal handlers, unless that was done a moment ago, and throws what they raise.
  void poll_signals() {
    const auto asked = Clock::now();
    if (asked < next_poll_) return;
    lock();
    // A busy thread keeps the GIL for milliseconds, which must stay a small share of the time.
    next_poll_ = asked + kPollInterval + 30 * (Clock::now() - asked);
    const bool raised = PyErr_CheckSignals() != 0;
    const auto error = raised ? std::make_exception_ptr(nanobind::python_error()) : nullptr;
    state_ = PyEval_SaveThread();
    if (error) std::rethrow_exception(error);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kPollInterval = std::chrono::milliseconds(25);

  // Once the interpreter is shutting down, it ends a daemon thread here by unwinding its stack. That would abort in a
  // destructor, and free Python objects without the GIL. So the thread sleeps until the process ends.
  __attribute__((noinline)) void lock() {
    struct Trap {
      bool is_set = true;
      ~Trap() {
        while (is_set) std::this_thread::sleep_for(std::chrono::hours(1));
      }
    } trap;
    PyEval_RestoreThread(state_);
    trap.is_set = false;
  }

  PyThreadState* state_;
  Clock::time_point next_poll_ = Clock::now() + kPollInterval;
};

}  // namespace stridewise
