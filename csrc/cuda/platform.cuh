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

// What one thread moves with one instruction.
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
HF_DEVICE void* shared_pointer(unsigned address) { return __cvta_shared_to_generic(address); }

// Rows are read once. They stay out of L1, which is left to the tables.
HF_DEVICE Vector load_once(const Vector* from) {
  Vector v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(__cvta_generic_to_global(from)));
  return v;
}

// For a table that may outgrow L1 and is read ahead of its use: it must not push out the others.
HF_DEVICE Vector load_evict_first(const Vector* from) {
  Vector v;
  asm volatile("ld.global.nc.L1::evict_first.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(__cvta_generic_to_global(from)));
  return v;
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

HF_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#endif

}  // namespace haframe
