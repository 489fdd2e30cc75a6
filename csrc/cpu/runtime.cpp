#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace haframe {
namespace {

constexpr size_t kMiB = 1 << 20;

// Tiny probabilities would otherwise turn subnormal, which many x86 cores take a hundred cycles over.
// With `flush` false, the caller's own mode holds again, even inside a scope that flushes.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  explicit FlushSubnormals(bool flush) : mode_(_mm_getcsr()), outer_(added_) {
    const unsigned own = mode_ & ~added_;
    added_ = flush ? 0x8040 & ~own : 0;
    _mm_setcsr(own | added_);
  }
  ~FlushSubnormals() { _mm_setcsr(mode_), added_ = outer_; }

 private:
  static inline thread_local unsigned added_ = 0;  // the bits of the mode that are ours
  unsigned mode_, outer_;
#else
 public:
  explicit FlushSubnormals(bool) {}
#endif
};

char* aligned(char* block) { return block + (-reinterpret_cast<uintptr_t>(block) & 63); }

}  // namespace

void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t, int)>& work) {
  // Each thread starts on its own share, which its cache may still hold from the operator before,
  // and then helps the others.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
  };
  const int team = static_cast<int>(std::min<int64_t>(threads, tasks));
  if (team <= 1) {  // never enters OpenMP, which hangs in a forked child
    const FlushSubnormals flush(true);
    for (int64_t task = 0; task < tasks; ++task) work(task, 0);
    return;
  }
  const FlushSubnormals inherited(false);  // a new thread starts in this one's mode, and torch keeps it
  std::vector<Share> shares(team);
  for (int i = 0; i < team; ++i) shares[i].next = tasks * i / team;
  const auto member = [&](int thread) {
    const FlushSubnormals flush(true);
    for (int turn = 0; turn < team && thread < team; ++turn) {
      const int share = (thread + turn) % team;
      const int64_t end = tasks * (share + 1) / team;
      while (shares[share].next.load(std::memory_order_relaxed) < end) {
        if (const int64_t task = shares[share].next++; task < end) work(task, thread);
      }
    }
  };
#ifdef _OPENMP
  // The whole pool, as in torch: libgomp ends and restarts threads whenever a team's size changes.
#pragma omp parallel num_threads(threads)
  member(omp_get_thread_num());
#else
  std::vector<std::thread> others;
  try {
    for (int thread = 1; thread < team; ++thread) others.emplace_back(member, thread);
  } catch (const std::system_error&) {
    // The threads that did start take over the other shares.
  }
  member(0);
  for (auto& other : others) other.join();
#endif
}

int useful_threads(int threads, int64_t elements) {
#ifdef _OPENMP
  constexpr int64_t kWorthWaking = 1 << 14;
#else
  constexpr int64_t kWorthWaking = 1 << 18;
#endif
  return elements < kWorthWaking ? 1 : std::max(threads, 1);
}

void expect_writes([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (data == nullptr || bytes < 8 * kMiB) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + 2 * kMiB - 1) & -(2 * kMiB), last = (start + bytes) & -(2 * kMiB);
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // only advice: it may fail
#endif
}

Scratch::Scratch(size_t bytes, int threads) {
  thread_local std::unique_ptr<char[]> kept;
  thread_local size_t kept_bytes = 0;
  if (bytes > std::max(kept_bytes, 16 * kMiB * threads)) {
    owned_.reset(new char[bytes + 63]);
    expect_writes(owned_.get(), bytes);
  } else if (bytes > kept_bytes) {
    kept.reset(new char[bytes + 63]);
    kept_bytes = bytes;
  }
  data_ = aligned(owned_ ? owned_.get() : kept.get());
}

}  // namespace haframe
