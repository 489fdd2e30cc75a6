// The scalar part of a row's loss. One thread runs each of these for a row.
#pragma once

#undef NDEBUG  // a label out of range must trip its assertion in every build
#include <cassert>

#include "arguments.cuh"
#include "reductions.cuh"

namespace haframe {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
constexpr float kTinyNorm = 1e-8f;
constexpr float kLowestShift = -1e30f;  // of a tile whose only class is y

HF_DEVICE bool counts(const Arguments& args, int64_t label) {
  return label != args.ignore_index && label >= 0 && label < args.tables.classes;
}

// Exact unless class weights and smoothing come together, where tau_rest needs the sum of the weights.
HF_DEVICE Row labelled_row(const Arguments& args, int row) {
  const int64_t label = args.labels[args.first_row + row];
  const bool label_is_in_range_or_ignored = label == args.ignore_index || counts(args, label);
  assert(label_is_in_range_or_ignored);
  Row state{};
  state.place = {-1, -1, -1};
  if (counts(args, label)) {
    state.place = args.tables.places[label];
    state.counted = 1;
    state.mass = args.weight ? args.weight[label] : 1.0f;
    state.tau_total = state.mass;
    state.tau_rest = args.smoothing - args.floor;
  }
  return state;
}

HF_DEVICE void set_norm(Row& state, float x_x, float alpha) {
  const float norm = sqrtf(x_x);
  state.inv_norm = norm < kTinyNorm ? 0.0f : 1.0f / norm;
  state.pull = 2.0f * alpha * state.mass * state.inv_norm;
}

// Writes the row's loss, and works out the coefficients of its gradient.
HF_DEVICE void finish_row(const Arguments& args, int row, bool store, Row& state, const Sums& sums,
                          float alpha, float beta, float mean_factor) {
  // The odds against y. Working from them, and not from a total that includes y, keeps a confident
  // row's loss and gradient exact.
  const float log_odds = fmaf(sums.shift, kLn2, -sums.label_logit) + logf(sums.rest);
  const float small = expf(-fabsf(log_odds));
  const float rest_share = (log_odds < 0 ? small : 1.0f) / (1.0f + small);
  const float label_loss = (log_odds < 0 ? 0.0f : log_odds) + log1pf(small);

  float cross_entropy = state.tau_total * label_loss + (state.tau_rest * sums.label_logit - sums.tau_z);
  float cosine = state.mass * (sums.r_r + (args.probabilities ? state.mean_energy - sums.s_s : 0.0f));
  if (!state.counted) cross_entropy = cosine = 0.0f;

  const float r_cos = sums.r_r + sums.r_s;
  const float rest_grad = beta * state.tau_total * rest_share;
  float scale = mean_factor, grad_scale = 1.0f;
  if (args.grad_scale) {
    // No entry of W exceeds 1, which bounds every entry of the gradient. Store it below 2^15.
    const float bound = 2.0f * (fabsf(rest_grad) + fabsf(beta * state.tau_rest)) +
                        fabsf(state.pull) * (sqrtf(sums.r_r * args.tables.classes) + fabsf(r_cos));
    const int exponent = max(-80, min(static_cast<int>(bit_cast<uint32_t>(bound) >> 23 & 0xff) - 141, 80));
    scale = bit_cast<float>((127 - exponent) << 23);
    grad_scale = bit_cast<float>((127 + exponent) << 23) * mean_factor;
  }
  state.shift = sums.shift;
  state.label_grad = beta * state.tau_rest - rest_grad;
  state.scale = scale;
  state.scaled_pull = scale * state.pull;
  state.scaled_pull_over_norm = state.scaled_pull * state.inv_norm;
  state.floor_grad = scale * beta * args.floor;
  state.softmax_grad = scale * rest_grad / sums.rest;
  state.radial_grad = scale * (state.pull * r_cos) * state.inv_norm;

  if (!store) return;
  row += args.first_row;
  args.row_terms[row] = cross_entropy;
  args.row_terms[int64_t{args.total_rows} + row] = cosine;
  if (!args.terms) args.loss[row] = beta * cross_entropy + alpha * cosine;
  if (args.grad_scale) args.grad_scale[row] = grad_scale;
}

// The whole block calls these three.
HF_DEVICE double count_divisor(const Arguments& args) {
  double sum = 0;
#pragma unroll 4
  for (int row = thread(); row < args.total_rows; row += threads()) {
    const int64_t label = args.labels[row];
    sum += !counts(args, label) ? 0.0f : args.weight ? args.weight[label] : 1.0f;
  }
  return block_reduce(sum, Add());
}

HF_DEVICE double divisor(const Arguments& args) {
  if (args.divisor == kCounted) return count_divisor(args);
  return args.divisor == kStored ? *args.stored_divisor : args.divisor == kRows ? args.total_rows : 1.0;
}

HF_DEVICE float mean_factor(const Arguments& args) {
  const float value = static_cast<float>(divisor(args));
  return value == 0 ? 0.0f : 1.0f / value;
}

}  // namespace haframe
