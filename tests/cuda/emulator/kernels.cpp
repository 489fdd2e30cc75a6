// The shipped kernels, unchanged, behind one C function.
#include "device.h"
// After the built-in names:
#include "catalog.cuh"

namespace {

template <class Argument>
struct Call {
  void (*kernel)(Argument);
  Argument argument;
};

template <class Argument>
const char* run(void (*kernel)(Argument), emulator::Index grid, unsigned threads, size_t shared_bytes,
                bool backwards, const char* bytes, size_t size) {
  if (size != sizeof(Argument)) return "the arguments do not fit the kernel";
  Call<Argument> call{kernel, {}};
  memcpy(&call.argument, bytes, size);
  const auto body = [](const void* pointer) {
    const auto& call = *static_cast<const Call<Argument>*>(pointer);
    call.kernel(call.argument);
  };
  return emulator::run_grid(grid, threads, shared_bytes, backwards, body, &call);
}

}  // namespace

// Returns null, or what went wrong.
extern "C" const char* emulate(const char* name, unsigned grid_x, unsigned grid_y, unsigned threads,
                               unsigned shared_bytes, int backwards, const char* arguments, unsigned size) {
  const char* failure = "there is no such kernel";
  haframe::each_kernel([&](const std::string& candidate, auto kernel) {
    if (candidate == name)
      failure = run(kernel, {grid_x, grid_y}, threads, shared_bytes, backwards, arguments, size);
  });
  return failure;
}
