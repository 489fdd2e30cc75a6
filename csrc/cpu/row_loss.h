// From the sums over a row to its cross-entropy and the factors of its gradient, one row a lane.
//
// One class of each row, the pivot, is left out of every sum: the label, or the likeliest class of
// a probability target. On a confident row its p - 1 would cancel to nothing; as minus the sum of
// the others it keeps every digit.

// With tau the cross-entropy's target masses, and `shift` at or near the greatest logit.
template <class V>
struct RowSums {
  V others;      // exp(z - shift), without the pivot
  V other_mass;  // tau, without the pivot
  V shortfall;   // tau * (shift - z), without the pivot
  V pivot_mass;  // tau of the pivot
  V pivot_gap;   // shift - z of the pivot
};

template <class Real, int L>
struct RowSoftmax {
  using V = Vec<Real, L>;

  HAFRAME_INLINE explicit RowSoftmax(const RowSums<V>& sums) {
    const V mass = sums.other_mass + sums.pivot_mass, pivot_exp = exp_negative<Real, L>(-sums.pivot_gap);
    cross_entropy = sums.shortfall + sums.pivot_mass * sums.pivot_gap +
                    mass * log_one_plus<Real, L>((pivot_exp - 1) + sums.others);
    per_exp = mass / (pivot_exp + sums.others);
    pivot_grad = sums.other_mass - per_exp * sums.others;
    grad_bound = 2 * (sums.other_mass + per_exp * sums.others);
  }

  V cross_entropy;
  V per_exp;  // off the pivot, the gradient in z is per_exp * exp(z - shift) - tau
  V pivot_grad;
  V grad_bound;  // on the sum of the gradient's magnitudes
};

template <class Real, int L>
HAFRAME_INLINE Vec<Real, L> inverse_norm(Vec<Real, L> squares) {
  const auto norm = square_root<Real, L>(squares);
  return norm < Real(kTinyNorm) ? Vec<Real, L>{} : 1 / norm;
}

// The power of two that brings `bound` just under 2^15, the top of float16's range.
template <int L>
HAFRAME_INLINE Vec<float, L> float16_scale(Vec<float, L> bound) {
  using V = Vec<float, L>;
  const V safe = ((bound > 0x1p-80f) & (bound < 0x1p100f)) ? bound : splat<V>(1.0f);
  return bits<V>(bits<Vec<int32_t, L>>(safe) & 0x7f800000) * 0x1p-14f;
}
