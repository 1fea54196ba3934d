#include "runtime/system.h"

#include <algorithm>
#include <thread>
#include <vector>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/syscall.h>
#endif

namespace stridewise::os {
namespace {

int all_cores() { return std::max(1, int(std::thread::hardware_concurrency())); }

}  // namespace

#ifdef _WIN32

void* map_pages(std::size_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void unmap_pages(void* start, std::size_t) { VirtualFree(start, 0, MEM_RELEASE); }
void at_fork(void (*)(), void (*)(), void (*)()) {}

long cache_bytes(int level) {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
  if (!GetLogicalProcessorInformation(parts.data(), &bytes)) return 0;
  for (const auto& part : parts)
    if (part.Relationship == RelationCache && part.Cache.Level == level && part.Cache.Type != CacheInstruction)
      return long(part.Cache.Size);
  return 0;
}

#else

void* map_pages(std::size_t bytes) {
  void* const start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return start == MAP_FAILED ? nullptr : start;
}
void unmap_pages(void* start, std::size_t bytes) { munmap(start, bytes); }
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) { pthread_atfork(before, in_parent, in_child); }

long cache_bytes([[maybe_unused]] int level) {
#if defined(__APPLE__)
  long bytes = 0;
  std::size_t size = sizeof bytes;
  return sysctlbyname(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize", &bytes, &size, nullptr, 0) ? 0 : bytes;
#elif defined(_SC_LEVEL2_CACHE_SIZE)
  return sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#else
  return 0;
#endif
}

#endif

#ifdef __linux__

void prefer_huge_pages(void* start, std::size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

int allowed_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : all_cores();
}

int current_core() { return sched_getcpu(); }

bool allow_matrix_unit() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// While another library's threads spin, Linux wakes a worker on its caller's core and leaves the two
// to share it for many milliseconds. Forbidding that core for an instant moves the worker off it.
void leave_core(int core, int threads) {
  cpu_set_t allowed;
  if (core < 0 || current_core() != core || sched_getaffinity(0, sizeof allowed, &allowed) ||
      CPU_COUNT(&allowed) < threads)
    return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

#else

void prefer_huge_pages(void*, std::size_t) {}
int allowed_cores() { return all_cores(); }
int current_core() { return -1; }
bool allow_matrix_unit() { return false; }
void leave_core(int, int) {}

#endif

}  // namespace stridewise::os
