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

HF_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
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
