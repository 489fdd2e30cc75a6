// 128-bit vectors, which every 64-bit target has: SSE2 on x86, NEON on Arm.
#include "prelude.h"

#ifndef HAFRAME_VECTOR_BYTES  // a test widens it, to run the AVX-512 shape on any machine
#define HAFRAME_VECTOR_BYTES 16
#endif
namespace haframe::portable {
#include "kernels.h"
}
