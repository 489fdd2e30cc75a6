// The step between the two passes of a sharded tree: from the summaries of all parts of a row to its loss
// and their coefficients. haframe_fast/interface/backend.py defines the records, and
// haframe_fast/backends/reference/shard.py has the same formulas. A row has few parts, so this is scalar.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace haframe::sharded {

struct Summary {
  double upward, norm_squared, log_others, log_named, z, zz, s, ss, zs, mass, tau, tau_z;
};

struct Coefficients {
  double others, others_shift, named, named_shift, of_z, of_s, of_tau, constant, downward, of_x;
};

struct RowFacts {
  double counted, own, target_norms;
};

struct Call {
  const Summary* summaries;  // [parts, rows], as are the next two and the coefficients
  const double* offsets;
  const double* similarities;
  const double* sizes;
  const RowFacts* facts;
  double alpha, beta;
  bool soft;
  int64_t parts, rows;
  double* losses;
  Coefficients* coefficients;
};

constexpr double kNone = -std::numeric_limits<double>::infinity();  // the log of an empty sum
constexpr double kTinyNorm = 1e-8, kRounding = 1e-5;

inline double log_add(double a, double b) {
  if (a == kNone || b == kNone) return a == kNone ? b : a;
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

// a - b. Only negative weights take it truly below 0, so a rounding error counts as 0. A NaN stays.
inline double difference(double a, double b) { return a < b && b - a < kRounding * std::abs(b) ? 0 : a - b; }

// The summary of the whole row: each part's z rises by a, and its s by sigma.
inline Summary add_parts(const Call& call, int64_t row) {
  Summary all{0, 0, kNone, kNone};
  for (int64_t index = 0; index < call.parts; ++index) {
    const int64_t at = index * call.rows + row;
    const Summary& part = call.summaries[at];
    const double a = call.offsets[at], sigma = call.similarities[at], n = call.sizes[index];
    all.norm_squared += part.norm_squared;
    all.log_others = log_add(all.log_others, a + part.log_others);
    all.log_named = log_add(all.log_named, a + part.log_named);
    all.zz += part.zz + a * (2 * part.z + n * a);
    all.ss += part.ss + sigma * (2 * part.s + n * sigma);
    all.zs += part.zs + a * part.s + sigma * (part.z + n * a);
    all.mass += part.mass;
    all.tau += part.tau;
    all.tau_z += part.tau_z + part.tau * a;
  }
  return all;
}

inline void step_row(const Call& call, int64_t row) {
  const Summary all = add_parts(call, row);
  const RowFacts& facts = call.facts[row];
  const double alpha = call.alpha, beta = call.beta;

  // The named leaves stay apart from the others, so that a confident row keeps its digits.
  const double log_total = log_add(all.log_others, all.log_named);
  const double log_named = all.log_named == kNone ? log_total : all.log_named;
  const double own_loss = log_add(0, all.log_others - log_named);
  const double cross_entropy = facts.own * own_loss + difference(all.tau * log_total, all.tau_z);

  const double norm = std::sqrt(all.norm_squared), i = norm < kTinyNorm ? 0 : 1 / norm;
  const double zz = all.mass * i * i * all.zz, zs = i * all.zs;
  const double target_norms = call.soft ? facts.target_norms : all.ss / (all.mass == 0 ? 1 : all.mass);
  call.losses[row] = beta * cross_entropy + alpha * difference(zz + target_norms, 2 * zs);

  const double of_others = beta * (facts.own + all.tau);
  const double of_named = beta * (all.tau * std::exp(-own_loss) + facts.own * std::expm1(-own_loss));
  for (int64_t index = 0; index < call.parts; ++index) {
    const int64_t at = index * call.rows + row;
    const Summary& part = call.summaries[at];
    const double a = call.offsets[at];
    Coefficients& c = call.coefficients[at];
    c.others = of_others * std::exp(a + part.log_others - log_total);
    c.named = of_named * std::exp(a + part.log_named - log_named);
    c.others_shift = part.log_others == kNone ? part.log_named : part.log_others;
    c.named_shift = part.log_named == kNone ? part.log_others : part.log_named;
    c.of_z = 2 * alpha * all.mass * i * i;
    c.of_s = -2 * alpha * i;
    c.of_tau = -beta;
    c.constant = c.of_z * a + c.of_s * call.similarities[at];
    c.downward = c.others + c.named + c.of_z * part.z + c.of_s * part.s + c.of_tau * part.tau +
                 call.sizes[index] * c.constant;
    c.of_x = -2 * alpha * i * i * (zz - zs);
  }
}

inline void step(const Call& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    if (call.facts[row].counted != 0) {
      step_row(call, row);
      continue;
    }
    call.losses[row] = 0;
    for (int64_t index = 0; index < call.parts; ++index) call.coefficients[index * call.rows + row] = {};
  }
}

}  // namespace haframe::sharded
