// The CUDA runtime's side of the extension. Failures throw std::runtime_error.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace haframe {

constexpr int kInterfaceVersion = 4;

// Loads the kernels on a device and lets them use all its shared memory. Returns its multiprocessors,
// the dynamic shared memory that a block can have, all that a multiprocessor has, what else each block
// takes of that, and the blocks and threads that a multiprocessor can hold.
std::tuple<int, int, int, int, int, int> prepare_device(int device);

void launch(int device, uintptr_t stream, const std::string& name, unsigned grid_x, unsigned grid_y,
            unsigned threads, size_t shared_bytes, std::string_view arguments);

// The toolkit's version, and the virtual architectures that were compiled, such as 900.
std::tuple<int, std::vector<int>> build_info();

}  // namespace haframe
