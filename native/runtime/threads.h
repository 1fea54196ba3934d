// The thread pool. It starts lazily, spins briefly between jobs, sleeps, and restarts after fork.
#pragma once

#include "tuning.h"

namespace stridewise {

// Runs every task once, in the caller's `FloatMode`. A call made while the pool is busy runs on its own thread alone.
void run_tasks(Index tasks, int threads, void (*task)(const void* context, Index), const void* context);

template <class Task>
void parallel_for(Index tasks, int threads, const Task& task) {
  run_tasks(tasks, threads, [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); }, &task);
}

// How many of `threads` a job of about this many cycles keeps busy for longer than it takes to reach them.
inline int threads_for(double cycles, int threads) {
  const double worthwhile = (cycles + tuning::threads::kHeadStartCycles) / tuning::threads::kCyclesEach;
  return worthwhile < 2 ? 1 : worthwhile < threads ? int(worthwhile) : threads;
}

}  // namespace stridewise
