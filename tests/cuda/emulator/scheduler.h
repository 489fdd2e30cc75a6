// Runs a CUDA grid on the host: one fiber for each thread, one block after
// another.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct Index {
  unsigned x, y;
};
extern Index thread_index, block_index, block_size, grid_size;
extern char* shared;

struct Site {
  const char* file;
  int line;
};

void block_barrier(Site site);
void warp_barrier(Site site);
uint64_t exchange(uint64_t value, int lane_mask, Site site);

// Makes the barriers on one line of one file do nothing, to show that their
// loss is noticed.
void drop_barrier(const char* file, int line);

// Returns null, or what went wrong. `backwards` runs the threads in descending
// order.
const char* run_grid(Index grid, unsigned threads, size_t shared_bytes, bool backwards,
                     void (*body)(const void*), const void* argument);

}  // namespace emulator
