#include "prelude.h"

#ifdef HAFRAME_X86
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define HAFRAME_VECTOR_BYTES 32
#define HAFRAME_AVX2
namespace haframe::avx2 {
#include "kernels.h"
}

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
