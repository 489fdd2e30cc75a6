// The calls that each instruction set implements. Python has checked every tensor behind a pointer.
#pragma once

#include <cstdint>

#include "plan.h"

namespace haframe {

enum class DType { kFloat32, kBFloat16, kFloat16, kFloat64 };
enum class Reduction { kMean, kSum, kNone };
enum LabelKind { kIgnored, kClass, kAncestor };  // on a shard

constexpr double kTinyNorm = 1e-8;  // a shorter row has cosine 0

// Pointers marked "real" are double where the features are, and float otherwise.
struct Objective {
  const int64_t* labels;      // [rows], in range or ignored; on a shard [rows, 3]; or null
  const void* probabilities;  // real [rows, K] where there are no labels
  const void* weight;         // real, for each label; or null
  double alpha, beta, smoothing;
  int64_t ignore_index;
  bool partial_labels;
};

struct TreeLossCall {
  const Plan* plan;
  DType dtype;
  int64_t rows;
  const void* features;
  Objective objective;
  Reduction reduction;
  void* loss;         // real [] or [rows]
  void* terms;        // real [2] or [2, rows]
  void* grad;         // like the features, or null
  float* grad_scale;  // [rows], beside a float16 grad
  void* logits;       // like the features, or null
  int threads;
  // On a shard one of these stands in place of the loss: [rows, parts, ...], to write or to read.
  double* summaries = nullptr;
  const double* coefficients = nullptr;
};

struct TreeProductCall {
  const Plan* plan;
  DType dtype;
  int64_t rows;
  const void* input;
  void* output;
  bool transpose;
  int threads;
};

// The row kernel between the dense loss's two matrix products: `Chunk` in interface/dense.py.
struct DenseRowsCall {
  DType dtype;  // float32 or float64
  int64_t rows, classes, dim;
  void* logits;
  const void* features;
  Objective objective;
  const void* cosine_targets;
  bool by_label;
  const void* inv_norms;
  double factor;
  void* terms;
  void* grad;
  int threads;
};

struct ScaleCall {
  DType dtype;
  int64_t rows, dim;
  const void* input;
  void* output;         // may be the input
  const void* factors;  // real
  bool per_row;
  int threads;
};

struct Kernels {
  void (*tree_loss)(const TreeLossCall&);
  void (*tree_product)(const TreeProductCall&);
  void (*dense_rows)(const DenseRowsCall&);
  void (*scale_rows)(const ScaleCall&);
};

#if defined(__x86_64__)
#define HAFRAME_X86 1
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
#endif
namespace portable {
extern const Kernels kKernels;
}

}  // namespace haframe
