#include "prelude.h"

#ifdef HAFRAME_X86
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
#endif

#define HAFRAME_VECTOR_BYTES 64
#define HAFRAME_AVX512
namespace haframe::avx512 {
#include "kernels.h"
}

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
