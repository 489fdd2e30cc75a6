// Threads and scratch memory. Compiled once, for the baseline instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace haframe {

// Calls `work(task, thread)` for every task, with `thread` below both `threads` and `tasks`.
// Tasks must not throw.
void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t, int)>& work);

// How many of `threads` it pays to wake for this many elements.
int useful_threads(int threads, int64_t elements);

// Asks for huge pages under a fresh output. Faulting it in by small ones costs more than the kernel.
void expect_writes(void* data, size_t bytes);

// Uninitialised memory, aligned to 64 bytes. The calling thread keeps a small block for its next call.
class Scratch {
 public:
  Scratch(size_t bytes, int threads);
  char* data() const { return data_; }

 private:
  std::unique_ptr<char[]> owned_;
  char* data_;
};

// Deals out aligned arrays from a block. Without a block it only measures.
class Arena {
 public:
  explicit Arena(char* block = nullptr) : block_(block) {}
  size_t used() const { return used_; }

  template <class T>
  T* take(size_t count) {
    char* start = block_ ? block_ + used_ : nullptr;
    used_ += (count * sizeof(T) + 63) / 64 * 64;
    return reinterpret_cast<T*>(start);
  }

 private:
  char* block_;
  size_t used_ = 0;
};

}  // namespace haframe
