// CUDA's built-in names, and the functions of csrc/cuda/platform.cuh, for a
// host compiler.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>

#include "scheduler.h"

#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#ifdef __SANITIZE_THREAD__  // GCC does not watch the store of a struct that a call returns
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif
#define __launch_bounds__(...)
#define __grid_constant__

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size
#define __syncthreads() emulator::block_barrier({__FILE__, __LINE__})
#define __syncwarp() emulator::warp_barrier({__FILE__, __LINE__})
#define __shfl_xor_sync(lanes, value, mask) haframe::shuffle_xor(value, mask, {__FILE__, __LINE__})

#include "platform.cuh"

namespace haframe {

using std::max;
using std::min;

template <class V>
V shuffle_xor(V value, int mask, emulator::Site site) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(V));
  bits = emulator::exchange(bits, mask, site);
  memcpy(&value, &bits, sizeof(V));
  return value;
}

template <class V>
V __ldg(const V* from) {
  return *from;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= static_cast<uint32_t>(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline char* shared_memory() { return emulator::shared; }
inline unsigned shared_address(unsigned offset) { return offset; }
inline void* shared_pointer(unsigned address) { return emulator::shared + address; }
inline uint32_t load_once(const uint32_t* from) { return *from; }
inline uint32_t load_once(const uint16_t* from) { return *from; }
inline uint32_t opaque(uint32_t value) { return value; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline void prefetch_to_l2(const Vector* from, int count) {
  if (count > 0) static_cast<void>(*static_cast<const volatile uint32_t*>(from[count - 1].word));
}

// As bad as the hardware may be: subnormal results are flushed, and the last
// bit is arbitrary.
inline float blur(float exact) {
  uint32_t bits;
  memcpy(&bits, &exact, 4);
  if (std::isnormal(exact)) bits ^= bits >> 5 & 1;
  memcpy(&exact, &bits, 4);
  return std::fpclassify(exact) == FP_SUBNORMAL ? 0.0f : exact;
}
inline float fast_exp2(float x) { return blur(exp2f(x)); }
inline float fast_log2(float x) { return blur(log2f(x)); }
inline float rsqrtf(float x) { return blur(1.0f / sqrtf(x)); }
inline float fast_reciprocal(float x) { return blur(1.0f / x); }

}  // namespace haframe
