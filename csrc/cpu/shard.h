// A sharded tree: the records of a part, and the step between the two passes.
// haframe_fast/backends/reference/shard.py has the same formulas. A row has few parts, so this is scalar.

constexpr double kLogOfZero = -kInfinity<double>;

inline double log_add(double a, double b) {
  if (a == kLogOfZero || b == kLogOfZero) return a == kLogOfZero ? b : a;
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

// Lane l of a summary. Probabilities name no leaf in a PartSummary, so their pivot rejoins the others here,
// in float64, where a confident row keeps its digits.
template <class D>
PartSummary part_summary(const Summary<D>& sum, int l, bool probabilities, double pivot_tau) {
  const auto own = [l](const D& field) { return lane(field, l); };
  const double log_others = own(sum.others_shift) + std::log(own(sum.others));
  const double log_named = own(sum.named_shift) + std::log(own(sum.named));
  PartSummary part{own(sum.upward), own(sum.norm_squared), log_others,   log_named,
                   own(sum.z),      own(sum.zz),           own(sum.s),   own(sum.ss),
                   own(sum.zs),     own(sum.mass),         own(sum.tau), own(sum.tau_z)};
  if (probabilities && own(sum.named) != 0) {
    part.tau += pivot_tau, part.tau_z += pivot_tau * log_named;
    part.log_others = log_add(log_others, log_named), part.log_named = kLogOfZero;
  }
  return part;
}

// The way back, into lane l of `c`.
template <class D>
void read_coefficients(PartCoefficients part, const Summary<D>& sum, int l, bool probabilities,
                       double pivot_tau, Coefficients<D>& c) {
  const auto own = [l](D& field) -> double& { return at_lane<double>(field, l); };
  if (probabilities) part.named = part.others, part.named_shift = part.others_shift;
  const double others = part.others * std::exp(lane(sum.others_shift, l) - part.others_shift);
  const double named = part.named * std::exp(lane(sum.named_shift, l) - part.named_shift) +
                       (probabilities ? part.of_tau * pivot_tau : 0);
  own(c.others) = lane(sum.others, l) == 0 ? 0 : others;
  own(c.named) = lane(sum.named, l) == 0 ? 0 : named;
  own(c.of_z) = part.of_z, own(c.of_s) = part.of_s, own(c.of_tau) = part.of_tau, own(c.of_x) = part.of_x;
  own(c.constant) = part.constant, own(c.downward) = part.downward, own(c.above) = 0;
}

// a - b. Only negative weights take it truly below 0, so a rounding error counts as 0. A NaN stays.
inline double difference(double a, double b) { return a < b && b - a < 1e-5 * std::abs(b) ? 0 : a - b; }

// The summary of the whole row: each part's z rises by a, and its s by sigma.
inline PartSummary add_parts(const ShardTopCall& call, int64_t row) {
  PartSummary all{0, 0, kLogOfZero, kLogOfZero};
  for (int64_t index = 0; index < call.parts; ++index) {
    const int64_t at = index * call.rows + row;
    const PartSummary& part = call.summaries[at];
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

inline void shard_top_row(const ShardTopCall& call, int64_t row) {
  const PartSummary all = add_parts(call, row);
  const RowFacts& facts = call.facts[row];
  const double alpha = call.term_weights[0], beta = call.term_weights[1];

  // The named leaves stay apart from the others, so that a confident row keeps its digits.
  const double log_total = log_add(all.log_others, all.log_named);
  const double log_named = all.log_named == kLogOfZero ? log_total : all.log_named;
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
    const PartSummary& part = call.summaries[at];
    const double a = call.offsets[at];
    PartCoefficients& c = call.coefficients[at];
    c.others = of_others * std::exp(a + part.log_others - log_total);
    c.named = of_named * std::exp(a + part.log_named - log_named);
    c.others_shift = part.log_others == kLogOfZero ? part.log_named : part.log_others;
    c.named_shift = part.log_named == kLogOfZero ? part.log_others : part.log_named;
    c.of_z = 2 * alpha * all.mass * i * i;
    c.of_s = -2 * alpha * i;
    c.of_tau = -beta;
    c.constant = c.of_z * a + c.of_s * call.similarities[at];
    c.downward = c.others + c.named + c.of_z * part.z + c.of_s * part.s + c.of_tau * part.tau +
                 call.sizes[index] * c.constant;
    c.of_x = -2 * alpha * i * i * (zz - zs);
  }
}

void shard_top(const ShardTopCall& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    if (call.facts[row].counted != 0) {
      shard_top_row(call, row);
      continue;
    }
    call.losses[row] = 0;
    for (int64_t index = 0; index < call.parts; ++index) call.coefficients[index * call.rows + row] = {};
  }
}
