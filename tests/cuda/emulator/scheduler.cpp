// This file is compiled without sanitizers. With TELL_TSAN it tells the thread
// sanitizer that each fiber is a thread, and that nothing but barriers and the
// ends of a launch orders them. Shuffles order no memory, as on a GPU.
#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#ifdef TELL_TSAN
#include <sanitizer/tsan_interface.h>
#define TSAN(...) __VA_ARGS__
#else
#define TSAN(...)
#endif

namespace emulator {

Index thread_index, block_index, block_size, grid_size;
char* shared;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 1 << 16;

// Consecutive meetings use different halves, since a fast thread reaches the
// next one early.
struct Meeting {
  unsigned arrived, generation;
  Site site;
  uint64_t values[2][kWarp];
};

struct Fiber {
  ucontext_t start;
  void* resume[5];  // for __builtin_longjmp, which unlike swapcontext makes no
                    // system call
  const Meeting* awaited;
  unsigned generation;
  bool started, done;
  void* sanitizer;
};

Fiber fibers[kMostThreads], host;
Meeting of_block, of_warp[kMostThreads / kWarp];
Site dropped{"", 0};
const char* failure;
void (*kernel)(const void*);
const void* kernel_argument;
TSAN(char launch_end;)

[[gnu::noipa]] void jump_to(Fiber& to) {
  TSAN(__tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync));
  if (to.started) __builtin_longjmp(to.resume, 1);
  setcontext(&to.start);
}

[[gnu::noipa]] void switch_to(Fiber& from, Fiber& to) {
  from.started = true;
  if (!__builtin_setjmp(from.resume)) jump_to(to);
}

void fiber_main() {
  kernel(kernel_argument);
  TSAN(__tsan_release(&launch_end));
  fibers[thread_index.x].done = true;
  switch_to(fibers[thread_index.x], host);
}

void meet(Meeting& meeting, unsigned count, Site site) {
  if (meeting.arrived && (meeting.site.line != site.line || meeting.site.file != site.file)) {
    failure = "threads wait at different barriers";
  }
  meeting.site = site;
  Fiber& self = fibers[thread_index.x];
  self.awaited = &meeting, self.generation = meeting.generation;
  if (++meeting.arrived == count) meeting.arrived = 0, ++meeting.generation;
  switch_to(self, host);
}

void barrier(Meeting& meeting, unsigned count, Site site) {
  if (site.line == dropped.line && strstr(site.file, dropped.file)) return;
  TSAN(void* token = meeting.values[meeting.generation % 2]; __tsan_release(token));
  meet(meeting, count, site);
  TSAN(__tsan_acquire(token));
}

char* stacks;

void map_stacks(unsigned count) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (stacks ? MAP_FIXED : 0);
  stacks = static_cast<char*>(mmap(stacks, count * kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0));
  if (stacks == MAP_FAILED) abort();
}

void run_block(bool backwards) {
  const unsigned threads = block_size.x;
  of_block.arrived = 0;
  for (Meeting& meeting : of_warp) meeting.arrived = 0;
  for (unsigned t = 0; t < threads; ++t) {
    Fiber& fiber = fibers[t];
    fiber.awaited = nullptr, fiber.started = fiber.done = false;
    getcontext(&fiber.start);
    fiber.start.uc_stack = {};
    fiber.start.uc_stack.ss_sp = stacks + t * kStackBytes;
    fiber.start.uc_stack.ss_size = kStackBytes;
    makecontext(&fiber.start, fiber_main, 0);
    TSAN(fiber.sanitizer = __tsan_create_fiber(0));
  }
  for (unsigned left = threads; left && !failure;) {
    failure = "some threads wait at a barrier or shuffle that others never reach";
    for (unsigned i = 0; i < threads; ++i) {
      Fiber& fiber = fibers[thread_index.x = backwards ? threads - 1 - i : i];
      if (fiber.done || (fiber.awaited && fiber.awaited->generation == fiber.generation)) continue;
      failure = nullptr;
      switch_to(host, fiber);
      left -= fiber.done;
      if (failure) break;
    }
  }
  TSAN(for (unsigned t = 0; t < threads; ++t) __tsan_destroy_fiber(fibers[t].sanitizer));
}

}  // namespace

void block_barrier(Site site) { barrier(of_block, block_size.x, site); }
void warp_barrier(Site site) { barrier(of_warp[thread_index.x / kWarp], kWarp, site); }
void drop_barrier(const char* file, int line) { dropped = {file, line}; }

uint64_t exchange(uint64_t value, int lane_mask, Site site) {
  const unsigned lane = thread_index.x % kWarp;
  Meeting& meeting = of_warp[thread_index.x / kWarp];
  uint64_t* values = meeting.values[meeting.generation % 2];
  values[lane] = value;
  meet(meeting, kWarp, site);
  return values[lane ^ lane_mask];
}

const char* run_grid(Index grid, unsigned threads, size_t shared_bytes, bool backwards,
                     void (*body)(const void*), const void* argument) {
  grid_size = grid, block_size = {threads, 1}, kernel = body, kernel_argument = argument, failure = nullptr;
  if (!stacks) map_stacks(kMostThreads);
  TSAN(host.sanitizer = __tsan_get_current_fiber());
  // Nothing orders two blocks, so each gets memory of its own that lasts until
  // the launch ends.
  std::vector<void*> memories;
  for (block_index.y = 0; block_index.y < grid.y && !failure; ++block_index.y) {
    for (block_index.x = 0; block_index.x < grid.x && !failure; ++block_index.x) {
      void* memory = nullptr;
      if (posix_memalign(&memory, 16, shared_bytes)) abort();
      memories.push_back(memory);
      shared = static_cast<char*>(memset(memory, 0xff, shared_bytes));  // NaN in every float type
      TSAN(map_stacks(threads));  // which makes the sanitizer forget their last users
      run_block(backwards);
    }
  }
  TSAN(__tsan_acquire(&launch_end));
  for (void* memory : memories) free(memory);
  return failure;
}

}  // namespace emulator
