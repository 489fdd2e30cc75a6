// All that the kernels use beyond plain CUDA C++. The host emulator supplies its own versions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>

#define HF_DEVICE __device__ __forceinline__

namespace haframe {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// The most that one thread can move with one instruction.
struct alignas(16) Vector {
  uint32_t word[4];
};

#ifdef __CUDACC__

HF_DEVICE char* shared_memory() {
  extern __shared__ Vector dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

// 32-bit addresses, which a loop can step through with no further arithmetic.
HF_DEVICE unsigned shared_address(unsigned offset) {
  return __cvta_generic_to_shared(shared_memory()) + offset;
}
// Not __cvta_shared_to_generic: with it, nvcc 13.0 never ends its search for the pointers' address spaces.
HF_DEVICE void* shared_pointer(unsigned address) { return shared_memory() + (address - shared_address(0)); }

// Hides where a value came from, or the compiler would take it apart into more instructions.
HF_DEVICE uint32_t opaque(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// Rows are read once. They stay out of L1, which is left to the tables.
HF_DEVICE uint32_t load_once(const uint32_t* from) {
  uint32_t word;
  asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];"
               : "=r"(word)
               : "l"(__cvta_generic_to_global(from)));
  return word;
}

HF_DEVICE uint32_t load_once(const uint16_t* from) {
  uint32_t word;
  asm volatile("ld.global.nc.L1::no_allocate.u16 %0, [%1];"
               : "=r"(word)
               : "l"(__cvta_generic_to_global(from)));
  return word;
}

// A whole warp calls this, with the same arguments.
HF_DEVICE void prefetch_to_l2(const Vector* from, int count) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 12
  constexpr int kStep = 256;
  if (threadIdx.x % kWarp) return;
#pragma unroll 1
  for (int i = 0; i < count; i += kStep) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from + i)),
                 "r"(16 * min(kStep, count - i)));
  }
#else
  constexpr int kStep = 4;  // L2 fetches 64 bytes at a time
#pragma unroll 1
  for (int i = threadIdx.x % kWarp * kStep; i < count; i += kWarp * kStep) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from + i)));
  }
#endif
}

// One instruction each, good to 2 ulp. Results below 2^-126 become 0.
HF_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HF_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HF_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#endif

}  // namespace haframe
