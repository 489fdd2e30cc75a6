// One row's summary and coefficients of a shard's part, as haframe_fast/interface/backend.py lays them out.
//
// Probabilities name no leaf there. Here their likeliest class counts as named, with `pivot_tau` as
// its tau, and it rejoins the others in float64 so that a confident row keeps its digits.

constexpr int kSummarySize = 12, kCoefficientsSize = 10;

template <class D>
void write_summary(const Summary<D>& sum, int l, bool probabilities, double pivot_tau, double* out) {
  double log_others = lane(sum.others_shift, l) + std::log(lane(sum.others, l));
  double log_named = lane(sum.named_shift, l) + std::log(lane(sum.named, l));
  double tau = lane(sum.tau, l), tau_z = lane(sum.tau_z, l);
  if (probabilities && lane(sum.named, l) != 0) {
    tau += pivot_tau, tau_z += pivot_tau * log_named;
    log_others = std::max(log_others, log_named) + std::log1p(std::exp(-std::abs(log_others - log_named)));
    log_named = -kInfinity<double>;
  }
  const double values[kSummarySize] = {lane(sum.upward, l),
                                       lane(sum.norm_squared, l),
                                       log_others,
                                       log_named,
                                       lane(sum.z, l),
                                       lane(sum.zz, l),
                                       lane(sum.s, l),
                                       lane(sum.ss, l),
                                       lane(sum.zs, l),
                                       lane(sum.mass, l),
                                       tau,
                                       tau_z};
  std::copy_n(values, kSummarySize, out);
}

template <class D>
void read_coefficients(const double* in, const Summary<D>& sum, int l, bool probabilities, double pivot_tau,
                       Coefficients<D>& c) {
  const double* of_named = probabilities ? in : in + 2;
  const double others = in[0] * std::exp(lane(sum.others_shift, l) - in[1]);
  const double named = of_named[0] * std::exp(lane(sum.named_shift, l) - of_named[1]) +
                       (probabilities ? in[6] * pivot_tau : 0);
  set_lane(c.others, l, lane(sum.others, l) == 0 ? 0 : others);
  set_lane(c.named, l, lane(sum.named, l) == 0 ? 0 : named);
  in += 4;
  for (D* field : {&c.of_z, &c.of_s, &c.of_tau, &c.constant, &c.downward, &c.of_x})
    set_lane(*field, l, *in++);
  c.above = D{};
}
