// The small kernels around the loss. None reads the features.
#pragma once

#include "labels.cuh"

namespace haframe {

// Grid: one block. For batches too long for every block of the loss to count them itself.
__global__ void __launch_bounds__(1024) divisor_kernel(const __grid_constant__ Arguments args) {
  const double count = count_divisor(args);
  if (thread() == 0) *args.stored_divisor = count;
}

// Grid: one block.
__global__ void __launch_bounds__(1024) reduce_kernel(const __grid_constant__ Arguments args) {
  double cross_entropy = 0, cosine = 0;
#pragma unroll 4
  for (int64_t row = thread(); row < args.total_rows; row += threads()) {
    cross_entropy += args.row_terms[row];
    cosine += args.row_terms[args.total_rows + row];
  }
  const double by = divisor(args);
  cross_entropy = block_reduce(cross_entropy) / by;
  cosine = block_reduce(cosine) / by;
  if (thread() > 0) return;
  args.terms[0] = static_cast<float>(cross_entropy);
  args.terms[1] = static_cast<float>(cosine);
  *args.loss = static_cast<float>(args.term_weights[1] * cross_entropy + args.term_weights[0] * cosine);
}

// Grid: rows. Finds the Label of each row of probabilities.
__global__ void __launch_bounds__(256) likeliest_kernel(const __grid_constant__ Arguments args) {
  const int classes = args.tables.classes;
  const float* row = args.probabilities + int64_t{args.first_row + static_cast<int>(blockIdx.x)} * classes;
  const auto larger = [](unsigned long long a, unsigned long long b) { return a < b ? b : a; };
  double norms = 0;
  unsigned long long best = 0;  // the bits of |q|, and then the class
#pragma unroll 4
  for (int k = thread(); k < classes; k += threads()) {
    best = larger(best, static_cast<unsigned long long>(bit_cast<uint32_t>(fabsf(row[k]))) << 32 | k);
    if (row[k] != 0) norms += row[k] * weight_of(args, k) * args.tables.similarity_norms[k];
  }
  const auto label = static_cast<uint32_t>(block_reduce(best, larger));
  norms = block_reduce(norms);
  if (thread() > 0) return;
  const float own = (1.0f - args.smoothing) * (row[label] * weight_of(args, label));
  args.likeliest[blockIdx.x] = {args.tables.spans[label], 0.0f, own, 1, norms};
}

// output = input * grad_scale * upstream, by rows. In place, a factor of 1 moves no memory.
template <class T>
__global__ void __launch_bounds__(256, 4) scale_kernel(const __grid_constant__ ScaleArguments args) {
  constexpr int V = kPerVector<T>, kAhead = 3;  // vectors in flight
  const bool in_place = args.input == args.output, by_rows = args.grad_scale || args.upstream_stride;
  const auto factor_of = [&](int64_t row) {
    return __ldg(args.upstream + row * args.upstream_stride) *
           (args.grad_scale ? __ldg(args.grad_scale + row) : 1.0f);
  };
  if (in_place && !by_rows && factor_of(0) == 1.0f) return;

  const int64_t count = args.rows * args.columns;
  const int64_t start = int64_t{blockIdx.x} * threads() + thread(), stride = int64_t{gridDim.x} * threads();
  const bool aligned =
      (reinterpret_cast<uintptr_t>(args.input) | reinterpret_cast<uintptr_t>(args.output)) % 16 == 0;
  const int64_t vectors = aligned && args.columns >= V ? count / V : 0;
  // The row and column move on with the vector, which spares a 64-bit division for each.
  int64_t row = start * V / args.columns, column = start * V % args.columns;
  const int64_t row_step = stride * V / args.columns, column_step = stride * V % args.columns;
#pragma unroll 1
  for (int64_t first = start; first < vectors; first += kAhead * stride) {
    Packed<T, V> loaded[kAhead] = {};
    HF_EACH(k, kAhead) {
      if (first + k * stride < vectors)
        loaded[k] = static_cast<const Packed<T, V>*>(args.input)[first + k * stride];
    }
    HF_EACH(k, kAhead) {
      if (first + k * stride >= vectors) continue;
      Floats<V> values = loaded[k].get();
      const int in_row = args.columns - column < V ? static_cast<int>(args.columns - column) : V;
      const float factor = factor_of(row), next_factor = in_row < V ? factor_of(row + 1) : factor;
      HF_EACH(e, V) values[e] *= e < in_row ? factor : next_factor;
      static_cast<Packed<T, V>*>(args.output)[first + k * stride].set(values);
      row += row_step, column += column_step;
      if (column >= args.columns) ++row, column -= args.columns;
    }
  }
#pragma unroll 1
  for (int64_t i = vectors * V + start; i < count; i += stride) {
    Floats<1> value = static_cast<const Packed<T, 1>*>(args.input)[i].get();
    value[0] *= factor_of(i / args.columns);
    static_cast<Packed<T, 1>*>(args.output)[i].set(value);
  }
}

}  // namespace haframe
