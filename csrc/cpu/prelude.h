// Everything that the kernels include, read before an isa_*.cpp file switches its target. The
// library's inline functions are shared between files, so they must stay at the baseline.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "calls.h"
#include "plan.h"
#include "runtime.h"

#ifdef HAFRAME_X86
#include <immintrin.h>
#endif

#define HAFRAME_INLINE inline __attribute__((always_inline))
// A function of its own, with all that it calls inlined, so that vectors stay in registers.
#define HAFRAME_WHOLE __attribute__((noinline, flatten))

// Otherwise Clang may fuse another product of the same sum on each path, and rounds differently.
#ifdef __clang__
#pragma STDC FP_CONTRACT ON
#endif
