// Sums over a warp or a block, in a fixed order. Every thread of the block must take part.
#pragma once

#include "elements.cuh"

namespace haframe {

HF_DEVICE int thread() { return threadIdx.x; }
HF_DEVICE int threads() { return blockDim.x; }
HF_DEVICE int lane() { return threadIdx.x % kWarp; }
HF_DEVICE int warp() { return threadIdx.x / kWarp; }
HF_DEVICE int warps() { return blockDim.x / kWarp; }

struct Add {
  template <class V>
  HF_DEVICE V operator()(V a, V b) const {
    return a + b;
  }
};

// Reduces over the lanes that are a multiple of Step apart, and gives each of them the result.
template <int Step, int Distance = kWarp / 2, class V, class Op = Add>
HF_DEVICE V lane_reduce(V value, Op op = {}) {
#pragma unroll
  for (int distance = Distance; distance >= Step; distance /= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Sums N values over the warp into out[0..N). Each exchange halves what a lane still carries,
// so 8 values take 9 shuffles in place of 40.
template <int N, int Distance = kWarp / 2>
HF_DEVICE void warp_reduce(Floats<N> values, float* out) {
  if constexpr (N == 1) {
    const float all = lane_reduce<1, Distance>(values[0]);
    if (lane() % (2 * Distance) == 0) *out = all;
  } else {
    const bool upper = lane() & Distance;
    Floats<N / 2> kept;
    HF_EACH(i, N / 2) {
      const float low = values[i], high = values[i + N / 2];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, Distance);
    }
    warp_reduce<N / 2, Distance / 2>(kept, out + (upper ? N / 2 : 0));
  }
}

// Gives every thread the result. It uses the first 256 bytes of shared memory.
template <class V, class Op = Add>
HF_DEVICE V block_reduce(V value, Op op = {}) {
  V* of_warp = reinterpret_cast<V*>(shared_memory());
  value = lane_reduce<1>(value, op);
  if (lane() == 0) of_warp[warp()] = value;
  __syncthreads();
  value = of_warp[0];
#pragma unroll 4
  for (int w = 1; w < warps(); ++w) value = op(value, of_warp[w]);
  __syncthreads();  // the next call writes the same words
  return value;
}

}  // namespace haframe
