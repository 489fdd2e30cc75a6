// launch.cu over a stand-in for the CUDA runtime. Every limit is 48 KiB, and the kernel `large` has
// 1 KiB of static shared memory. Prints what a block may ask for, and what it takes beyond that.
#include <iostream>

#include "launch.cu"

namespace {
constexpr int kLimit = 49152;
int static_bytes(const void* kernel) { return kernel == reinterpret_cast<const void*>(large) ? 1024 : 0; }
}  // namespace

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = kLimit, cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void* kernel) {
  return found->sharedSizeBytes = static_bytes(kernel), cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  return bytes + static_bytes(kernel) <= kLimit ? cudaSuccess : cudaErrorInvalidValue;
}

int main() {
  const auto limits = haframe::prepare_device(0);
  std::cout << std::get<1>(limits) << " " << std::get<3>(limits);
}
