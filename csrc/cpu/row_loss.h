// From the sums over one row to its two loss terms and the factors of its gradient.
//
// One class of each row, the pivot, is left out of every sum: the label, or the likeliest class of
// a probability target. On a confident row its p - 1 would cancel to nothing; as minus the sum of
// the others it keeps every digit.

// With tau the cross-entropy's target masses, r = cos - S[y], and `top` the greatest logit.
struct RowSums {
  double others;       // exp(z - top), without the pivot
  double pivot_exp;    // exp(z - top) of the pivot
  double other_mass;   // tau, without the pivot
  double pivot_mass;   // tau of the pivot
  double shortfall;    // tau * (top - z), with the pivot
};

struct RowSoftmax {
  HAFRAME_INLINE explicit RowSoftmax(const RowSums& sums) {
    const double mass = sums.other_mass + sums.pivot_mass;
    cross_entropy = sums.shortfall + mass * std::log1p((sums.pivot_exp - 1) + sums.others);
    per_exp = mass / (sums.pivot_exp + sums.others);
    pivot_grad = sums.other_mass - per_exp * sums.others;
    grad_bound = 2 * (sums.other_mass + per_exp * sums.others);
  }

  double cross_entropy;
  double per_exp;     // off the pivot, the gradient in z is per_exp * exp(z - top) - tau
  double pivot_grad;
  double grad_bound;  // on the sum of the gradient's magnitudes
};

HAFRAME_INLINE double inverse_norm(double squares) {
  const double norm = std::sqrt(squares);
  return norm < kTinyNorm ? 0 : 1 / norm;
}
