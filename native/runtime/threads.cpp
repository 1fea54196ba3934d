#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <system_error>
#include <thread>

#include "runtime/float_mode.h"
#include "runtime/system.h"

namespace stridewise {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two calls, short enough not to disturb other libraries.
constexpr auto kSpin = std::chrono::microseconds(500);
constexpr auto kLeastPatience = std::chrono::microseconds(100);
constexpr int kMaxThreads = 1024;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// False if that took too long. It never yields, since on a busy machine that gives away a whole time slice.
template <class Done>
bool spin_until(Clock::duration patience, Done&& done) {
  const auto deadline = Clock::now() + patience;
  for (unsigned spins = 1; !done(); ++spins, relax())
    if (spins % 64 == 0 && Clock::now() > deadline) return false;
  return true;
}

class Pool {
 public:
  explicit Pool(bool is_forked) : is_forked_(is_forked) {}

  bool try_run(Index tasks, int threads, void (*task)(const void*, Index), const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    // A child inherits plans that were made for its parent's cores.
    if (is_forked_ && threads > workers_ + 1) threads = std::min(threads, os::allowed_cores());
    hire(threads - 1);
    task_ = task, context_ = context, threads_ = threads, flushes_ = FloatMode::flushes();
    for (int t = 0; t < threads; ++t) {
      shares_[t].next.store(tasks * t / threads, std::memory_order_relaxed);
      shares_[t].end = tasks * (t + 1) / threads;
    }
    caller_core_ = os::current_core();
    open_ = true;
    ++generation_;
    generation_.notify_all();
    const auto start = Clock::now();
    const Index done = work(0);
    // Workers that wake late find the job closed, so nobody waits for a sleeper.
    open_ = false;
    // A worker that needs much longer than a task takes has lost its core. Sleeping offers it this one.
    if (!spin_until(kLeastPatience + 3 * (Clock::now() - start) / (2 * done + 1), [&] { return inside_ == 0; })) {
      caller_sleeps_ = true;
      for (int left; (left = inside_);) inside_.wait(left);
      caller_sleeps_ = false;
    }
    std::exception_ptr error;
    if (failed_.exchange(false)) std::swap(error, error_);
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

 private:
  struct alignas(64) Share {
    std::atomic<Index> next;
    Index end;
  };

  void hire(int workers) {
    try {
      for (; workers_ < workers; ++workers_)
        std::thread([this, id = workers_ + 1, seen = generation_.load()] { serve(id, seen); }).detach();
    } catch (const std::system_error&) {
      // At the system's limit of threads, those that exist take over the other shares.
    }
  }

  [[noreturn]] void serve(int id, std::uint32_t seen) {
    for (bool wanted = true;;) {
      if (wanted) spin_until(kSpin, [&] { return generation_.load(std::memory_order_relaxed) != seen; });
      generation_.wait(seen);
      seen = generation_;
      os::leave_core(caller_core_, threads_);
      ++inside_;
      if (open_ && (wanted = id < threads_)) work(id);
      --inside_;
      // The caller may wake on this core, and should not have to wait for the spinning to end.
      if (caller_sleeps_) inside_.notify_one(), wanted = false;
    }
  }

  // A thread's own share is contiguous, so that neighbouring tasks share its cache. Then it helps the others.
  // Returns how many it has run.
  Index work(int id) {
    const FloatMode mode(flushes_);
    Index done = 0;
    try {
      for (int t = 0, threads = threads_; t < threads; ++t) {
        Share& share = shares_[(id + t) % threads];
        while (share.next.load(std::memory_order_relaxed) < share.end)
          if (const Index i = share.next.fetch_add(1, std::memory_order_relaxed); i < share.end)
            task_(context_, i), ++done;
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    return done;
  }

  Share shares_[kMaxThreads];
  alignas(64) std::atomic<std::uint32_t> generation_ = 0;
  std::atomic<bool> open_ = false;
  std::atomic<int> caller_core_ = -1, threads_ = 0;
  void (*task_)(const void*, Index) = nullptr;
  const void* context_ = nullptr;
  bool flushes_ = false;
  alignas(64) std::atomic<int> inside_ = 0;
  std::atomic<bool> caller_sleeps_ = false;
  alignas(64) std::atomic<bool> busy_ = false, failed_ = false;
  int workers_ = 0;
  const bool is_forked_;
  std::exception_ptr error_;
};

// Never destroyed, since its workers outlive main. A forked child has none of them, and starts afresh.
Pool* pool = [] {
  os::at_fork(nullptr, nullptr, [] { new (pool) Pool(true); });
  return new Pool(false);
}();

}  // namespace

void run_tasks(Index tasks, int threads, void (*task)(const void*, Index), const void* context) {
  threads = int(std::min<Index>({tasks, threads, kMaxThreads}));
  if (threads > 1 && pool->try_run(tasks, threads, task, context)) return;
  for (Index i = 0; i < tasks; ++i) task(context, i);
}

}  // namespace stridewise
