// The calls that each instruction set implements. Python passes a call's fields in their order, with a
// tensor that it has checked, or None, for each pointer.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "plan.h"

namespace haframe {

enum class DType { kFloat32, kBFloat16, kFloat16, kFloat64 };
enum class Reduction { kMean, kSum, kNone };
enum LabelKind { kIgnored, kClass, kAncestor };  // on a shard

constexpr double kTinyNorm = 1e-8;  // a shorter row has cosine 0

// Pointers marked "real" are double where the features are, and float otherwise.
struct Objective {
  const int64_t* labels;      // [rows], on a shard [rows, 3]; or null
  const void* probabilities;  // real [rows, K] where there are no labels
  const void* weight;         // real, for each label; or null
  double alpha, beta, smoothing;
  int64_t ignore_index;
  bool partial_labels;

  void check_labels(int64_t rows, int64_t count) const {
    for (int64_t row = 0; labels && row < rows; ++row) {
      if (labels[row] != ignore_index && (labels[row] < 0 || labels[row] >= count)) {
        throw std::out_of_range("label " + std::to_string(labels[row]) + " is out of range: expected 0 to " +
                                std::to_string(count - 1));
      }
    }
  }
};

// `Summary`, `Coefficients` and `RowFacts` of haframe_fast/interface/backend.py.
struct PartSummary {
  double upward, norm_squared, log_others, log_named, z, zz, s, ss, zs, mass, tau, tau_z;
};

struct PartCoefficients {
  double others, others_shift, named, named_shift, of_z, of_s, of_tau, constant, downward, of_x;
};

struct RowFacts {
  double counted, own, target_norms;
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
  // On a shard one of these stands in place of the loss: [rows, parts], to write or to read.
  PartSummary* summaries;
  const PartCoefficients* coefficients;
  int threads;
};

struct ShardTopCall {
  const PartSummary* summaries;  // the first six are `TopInput`
  const double *offsets, *similarities, *sizes;
  const RowFacts* facts;
  const double* term_weights;
  bool soft;
  int64_t parts, rows;
  double* losses;
  PartCoefficients* coefficients;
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

// The drawn gradient: haframe_fast/interface/drawn.py says what each call computes.
struct Affine {
  DType dtype;
  int64_t rows, width;
  void* matrix;
  void* bias;  // real
};

struct Links {
  const int64_t* index;  // [rows, each], in range
  const void* factors;   // real [rows, each]
  int64_t each;
};

struct GatherCall {
  Affine out, table;
  Links links;
  Affine own;               // may be `out`
  const void* own_factors;  // real [rows], or null where there is no `own`
  int threads;
};

struct ScatterCall {
  Affine total, rows;  // the total's matrix is real
  Links links;
  int threads;
};

// total += values @ square, in float32.
struct AddProductCall {
  Affine total, values;
  const float* panels;       // all of the square's columns but the last: [panels, width + 1, panel width]
  const float* last_column;  // [width + 1]
  int threads;
};

// values.T @ values, in float32: all that lies on or below the diagonal, but for the last column.
struct GramCall {
  Affine values;
  float* sums;  // zeros [slices, width + strip_rows, width rounded up to whole panels], to be added up
  int64_t slices;
  int threads;
};

// Goes on with the draws of some packs of rows, over some classes. A class's place is its rank in its
// stratum. The state is [strata, rows], and `rows` is a whole number of packs.
struct DrawCall {
  Affine classes;
  int64_t first_place;  // that of the first classes: a multiple of `tile_rows`
  int64_t first_row, packs;
  const void* hidden;  // real [packs, width + 1, panel width]; or null, and in its place
  void* logits;        // [classes, packs * panel width] without the bias, of the classes' type
  int64_t strata, rows;
  const int32_t* keys;
  const int32_t *begins, *ends;  // the places of the row's span
  bool inside;                   // whether the classes that count lie inside the span, or outside
  void *shifts, *sums;           // real; so far, the stratum's exponentials add up to exp(shift) * sum
  int32_t* picks;                // the place of the candidate
  int threads;
};

struct Kernels {
  void (*tree_loss)(const TreeLossCall&);
  void (*shard_top)(const ShardTopCall&);
  void (*tree_product)(const TreeProductCall&);
  void (*dense_rows)(const DenseRowsCall&);
  void (*scale_rows)(const ScaleCall&);
  void (*gather)(const GatherCall&);
  void (*scatter)(const ScatterCall&);
  void (*add_product)(const AddProductCall&);
  void (*gram)(const GramCall&);
  void (*draw)(const DrawCall&);
  int panel_bytes, strip_rows, tile_rows;  // the shapes of panels.h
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
