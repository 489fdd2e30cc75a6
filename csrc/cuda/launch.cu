#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <stdexcept>

#include "catalog.cuh"
#include "launch.h"

namespace haframe {
namespace {

struct Kernel {
  const void* function;
  size_t argument_bytes;

  template <class Argument>
  Kernel(void (*kernel)(Argument))
      : function(reinterpret_cast<const void*>(kernel)), argument_bytes(sizeof(Argument)) {}
};

const std::map<std::string, Kernel> kKernels = [] {
  std::map<std::string, Kernel> all;
  each_kernel([&](const std::string& name, Kernel kernel) { all.emplace(name, kernel); });
  return all;
}();

void check(cudaError_t status, const char* action, const std::string& object = "") {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it is not reported again by a later call
  throw std::runtime_error(std::string("CUDA could not ") + action + object + ": " +
                           cudaGetErrorString(status));
}

// The caller has made `device` PyTorch's current one, and restores the previous one. PyTorch may
// defer the switch, so make sure of it.
void use_device(int device) {
  int current = -1;
  check(cudaGetDevice(&current), "start");
  if (current != device) check(cudaSetDevice(device), "select the device");
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "read the device's limits");
  return value;
}

}  // namespace

std::tuple<int, int, int, int, int, int> prepare_device(int device) {
  use_device(device);
  // A kernel's static shared memory counts against the limit, and the compiler may add some of its own.
  const int limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  int most_static = 0;
  for (const auto& [name, kernel] : kKernels) {
    cudaFuncAttributes found;
    check(cudaFuncGetAttributes(&found, kernel.function), "load the kernel ", name);
    const int own = static_cast<int>(found.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, limit - own),
          "give shared memory to the kernel ", name);
    most_static = std::max(most_static, own);
  }
  return {attribute(cudaDevAttrMultiProcessorCount, device),
          limit - most_static,
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
          attribute(cudaDevAttrReservedSharedMemoryPerBlock, device) + most_static,
          attribute(cudaDevAttrMaxBlocksPerMultiprocessor, device),
          attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device)};
}

void launch(int device, uintptr_t stream, const std::string& name, unsigned grid_x, unsigned grid_y,
            unsigned threads, size_t shared_bytes, std::string_view arguments) {
  const Kernel& kernel = kKernels.at(name);
  if (arguments.size() != kernel.argument_bytes) {
    throw std::runtime_error("the arguments do not fit the kernel " + name + ": install the package again");
  }
  use_device(device);
  void* pointer = const_cast<char*>(arguments.data());  // the runtime copies from it before it returns
  check(cudaLaunchKernel(kernel.function, dim3(grid_x, grid_y), dim3(threads), &pointer, shared_bytes,
                         reinterpret_cast<cudaStream_t>(stream)),
        "launch the kernel ", name);
}

std::tuple<int, std::vector<int>> build_info() { return {CUDART_VERSION, {__CUDA_ARCH_LIST__}}; }

}  // namespace haframe
