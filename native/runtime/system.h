// Every call of the operating system that the C++ library does not wrap, for Linux, macOS and Windows.
#pragma once

#include <cstddef>

namespace stridewise::os {

// Fresh pages, or null if there are none.
void* map_pages(std::size_t bytes);
void unmap_pages(void* start, std::size_t bytes);
void prefer_huge_pages(void* start, std::size_t bytes);

// Of the data cache of level 1 or 2. Not positive if the system does not say.
long cache_bytes(int level);

// How many cores this thread may run on.
int allowed_cores();

// The core that this thread is on, or -1 where `leave_core` does nothing.
int current_core();

// Moves this thread off `core`, if it is there and `threads` threads can each have a core.
void leave_core(int core, int threads);

// Asks to use the registers of Intel's matrix unit, and says whether the process may.
bool allow_matrix_unit();

// Has these called round every fork. Any of them may be null.
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

}  // namespace stridewise::os
