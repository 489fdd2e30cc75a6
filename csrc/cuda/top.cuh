// The top of the tree, in float64: summaries go up, the root gives the loss, coefficients come down.
// docs/internals/passes.md derives each step, and has the notation.
#pragma once

#include "labels.cuh"

namespace haframe {

constexpr float kTinyNormSquared = 1e-16f;
constexpr double kLogOfZero = -__builtin_huge_val();

HF_DEVICE Summary empty_summary() { return {0, 0, kLogOfZero, kLogOfZero}; }

// One Newton step is good to 1e-13, and far shorter than a division.
HF_DEVICE double reciprocal(double x) {
  const double first = fast_reciprocal(static_cast<float>(x));
  return fma(fma(-x, first, 1.0), first, first);
}

HF_DEVICE double log_add(double a, double b) {
  if (a == kLogOfZero || b == kLogOfZero) return a == kLogOfZero ? b : a;
  return (a < b ? b : a) + log1p(exp(-fabs(a - b)));
}

// The sum of factor * exp(z - shift) over leaves whose log-sum-exp is `log`.
HF_DEVICE double softmax_part(double factor, double log, double shift) {
  return log == kLogOfZero ? 0.0 : factor * expf(static_cast<float>(log - shift));
}

HF_DEVICE void add_sibling(Summary& sum, const Summary& other) {
  sum.upward += other.upward, sum.norm_squared += other.norm_squared;
  sum.log_others = log_add(sum.log_others, other.log_others);
  sum.log_named = log_add(sum.log_named, other.log_named);
  sum.z += other.z, sum.zz += other.zz, sum.s += other.s, sum.ss += other.ss, sum.zs += other.zs;
  sum.mass += other.mass, sum.tau += other.tau, sum.tau_z += other.tau_z;
}

// From the sum of a node's children to the node: it adds p to each z below it, and k to each s.
HF_DEVICE Summary rise(const TopNode& node, Summary sum) {
  const double p = node.theta * sum.upward, k = node.weight * sum.mass, n = node.count;
  sum.zz += p * (2 * sum.z + n * p), sum.ss += k * (2 * sum.s + n * k);
  sum.z += n * p;
  sum.zs += p * sum.s + k * sum.z;
  sum.s += n * k;
  sum.log_others += p, sum.log_named += p, sum.tau_z += p * sum.tau;
  sum.upward *= node.rho;
  return sum;
}

// From the coefficients that a node gets to those that its children get. `sum` is what `rise` gave.
HF_DEVICE Coefficients fall(const TopNode& node, const Summary& sum, Coefficients from) {
  const double p = node.theta * sum.upward * reciprocal(node.rho);
  const double u = softmax_part(from.others, sum.log_others, from.others_shift) +
                   softmax_part(from.named, sum.log_named, from.named_shift) + from.of_z * sum.z +
                   from.of_s * sum.s + from.of_tau * sum.tau + from.constant * node.count;
  from.downward = node.theta * u + node.rho * from.downward;
  from.constant += from.of_z * p + from.of_s * node.weight * sum.mass;
  from.others_shift -= p, from.named_shift -= p;
  return from;
}

// A product is the gradient's own sweep: the logits are g at of_z = 1, and W.T tau is dx at of_tau = 1.
HF_DEVICE Coefficients product_coefficients(const Arguments& args) {
  Coefficients root{};
  (args.job == kLogits ? root.of_z : root.of_tau) = 1;
  return root;
}

// Writes a row's loss, where `store` is set, and gives the coefficients that its root gets.
HF_DEVICE Coefficients finish_row(const Arguments& args, int row, bool store, const Summary& sum,
                                  const Label& label, float mean_factor) {
  const float alpha = static_cast<float>(args.term_weights[0]),
              beta = static_cast<float>(args.term_weights[1]);
  // Working from the odds against the named leaves, and not from a total that includes them, keeps
  // a confident row's loss and gradient exact.
  const float log_odds = static_cast<float>(sum.log_others - sum.log_named),
              tau = static_cast<float>(sum.tau);
  const float small = expf(-fabsf(log_odds)), large = fast_reciprocal(1.0f + small);
  const float p_others = log_odds < 0 ? small * large : large, p_named = log_odds < 0 ? large : small * large;
  const float named_loss = (log_odds < 0 ? 0.0f : log_odds) + log1pf(small);
  float cross_entropy =
      label.own * named_loss + static_cast<float>(sum.tau * (sum.log_named + named_loss) - sum.tau_z);

  // r = z / |x| - s / mass. Rounding may leave a square just below 0, and a NaN must stay one.
  const auto square = [](double value) { return value < 0 ? 0.0f : static_cast<float>(value); };
  const float norm_squared = static_cast<float>(sum.norm_squared), mass = static_cast<float>(sum.mass);
  const double rough = norm_squared < kTinyNormSquared ? 0.0f : rsqrtf(norm_squared);
  const double inv_norm = rough * (1.5 - 0.5 * sum.norm_squared * rough * rough);
  const double inv_mass = fabsf(mass) < 1e-37f ? 0.0 : reciprocal(sum.mass);
  const double cos_s = sum.zs * inv_norm * inv_mass, s_s = sum.ss * inv_mass * inv_mass;
  const double r_cos = sum.zz * inv_norm * inv_norm - cos_s;
  const float r_r = square(r_cos - cos_s + s_s);
  float cosine = mass * (r_r + (args.probabilities ? square(label.norms * inv_mass - s_s) : 0.0f));

  const float others = beta * (label.own + tau) * p_others;
  const float named = beta * (tau * p_named - label.own * p_others),
              of_r = 2.0f * alpha * static_cast<float>(inv_norm);
  float scale = mean_factor, grad_scale = 1.0f;
  if (args.grad_scale) {
    // No entry of W exceeds 1, which bounds every entry of the gradient. Store it below 2^15.
    const float squares = r_r * args.tables.classes + 1e-30f;
    const float bound = fabsf(others) + fabsf(named) + fabsf(beta * tau) +
                        fabsf(of_r * mass) * (squares * rsqrtf(squares) + fabsf(static_cast<float>(r_cos)));
    const int exponent = max(-80, min(static_cast<int>(bit_cast<uint32_t>(bound) >> 23 & 0xff) - 141, 80));
    scale = bit_cast<float>((127 - exponent) << 23);
    grad_scale = bit_cast<float>((127 + exponent) << 23) * mean_factor;
  }
  if (!label.counted) cross_entropy = cosine = 0.0f, grad_scale = 1.0f;

  if (store) {
    row += args.first_row;
    args.row_terms[row] = cross_entropy;
    args.row_terms[int64_t{args.total_rows} + row] = cosine;
    if (!args.terms) args.loss[row] = beta * cross_entropy + alpha * cosine;
    if (args.grad_scale) args.grad_scale[row] = grad_scale;
  }
  const double of_s = -scale * of_r, of_z = -of_s * sum.mass * inv_norm;
  return {scale * others, sum.log_others, scale * named, sum.log_named, of_z, of_s, -scale * beta, 0, 0,
          -of_z * r_cos};
}

HF_DEVICE TopSlot* top_slots_of(const Arguments& args, int row) {
  return args.top_slots + row * args.tables.top_slot_count;
}

// Grid: rows. Runs between the two steps of a streamed row.
__global__ void __launch_bounds__(256, 1) top_kernel(const __grid_constant__ Arguments args) {
  const Tables& tables = args.tables;
  const int row = blockIdx.x;
  const int64_t first_part = int64_t{args.first_row + row} * tables.parts;
  const float factor = args.output ? mean_factor(args) : 1.0f;
  TopSlot* slots = top_slots_of(args, row);
  const auto each_node = [&](int level, auto visit) {
#pragma unroll 1
    for (int v = tables.top_levels[level] + thread(); v < tables.top_levels[level + 1]; v += threads()) {
      visit(tables.top_nodes[v], slots[v]);
    }
    __syncthreads();  // the next level reads this one's slots
  };

  for (int level = 0; level < tables.top_level_count; ++level) {
    each_node(level, [&](const TopNode& node, TopSlot& slot) {
      Summary sum = empty_summary();
#pragma unroll 1
      for (int k = 0; k < node.children; ++k) {
        add_sibling(sum, slots[tables.top_children[node.first_child + k]].summary);
      }
      slot.summary = rise(node, sum);
      if (args.job == kShardSummaries && node.part >= 0) {
        static_cast<Summary*>(args.parts)[first_part + node.part] = sum;
      }
    });
  }
  if (args.job == kShardSummaries) return;

  for (int level = tables.top_level_count - 1; level >= 0; --level) {
    each_node(level, [&](const TopNode& node, TopSlot& slot) {
      const Summary sum = slot.summary;
      Coefficients from{};
      if (args.job == kShardGradient && node.part >= 0) {
        from = static_cast<const Coefficients*>(args.parts)[first_part + node.part];
      } else if (node.parent >= 0) {
        from = slots[node.parent].coefficients;
      } else if (args.job == kLoss) {
        from = finish_row(args, row, true, sum, read_label(args, row), factor);
      } else if (args.job != kShardGradient) {
        from = product_coefficients(args);
      }
      slot.coefficients = fall(node, sum, from);
    });
    if (!args.output) return;
  }
}

}  // namespace haframe
