// exp, log and sqrt on vectors.

// Where `exp_in_range` gives exactly 0. Below it, and above its negative, the result is garbage.
template <class Real>
constexpr Real kLeastExponent = sizeof(Real) == 4 ? -88 : -709;

// One vector alone is a chain too long for the processor to overlap. Scalars fill a vector together.
template <class Real, int L>
constexpr int kExpsAtOnce = L == 1 ? kLanes<Real> : 4;

// exp(x), in place, and exactly 1 at 0. The steps of the N vectors are interleaved.
template <class Real, int L, int N>
HAFRAME_INLINE void exp_in_range(Vec<Real, L> (&x)[N]) {
  if constexpr (L == 1 && N == kLanes<Real>) {
    // Joined in registers, since a wide read would wait for the narrow writes before it.
    Vec<Real, N> all[] = {from_runs<Real, N, 1>([&](int i) { return x[i]; })};
    exp_in_range<Real, N, 1>(all);
    return write(x, all[0]);
  }
  using V = Vec<Real, L>;
  using Bits = Vec<std::make_unsigned_t<IntLike<Real>>, L>;
  constexpr bool single = sizeof(Real) == 4;
  // Adding `round` leaves the nearest integer, plus the exponent's bias, in the low bits.
  constexpr Real log2e = 1.4426950408889634, round = single ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  V power[N], p[N];
  const auto horner = [&](Real coefficient) {
    unrolled<N>([&](int i) { p[i] = p[i] * x[i] + coefficient; });
  };

  unrolled<N>([&](int i) { power[i] = x[i] * log2e + round; });
  if constexpr (single) {
    // 2^x on [-1/2, 1/2], to a relative error of 1e-7.
    unrolled<N>([&](int i) { x[i] = x[i] * log2e - (power[i] - round); });
    unrolled<N>([&](int i) { p[i] = x[i] * 1.3264727e-3f + 9.6715130e-3f; });
    horner(5.5507336e-2f), horner(0.24022242f), horner(0.69314698f), horner(1);
  } else {
    // ln 2 in two parts, then the Taylor series.
    unrolled<N>([&](int i) {
      x[i] = x[i] - (power[i] - round) * 6.93147180369123816490e-01 -
             (power[i] - round) * 1.90821492927058770002e-10;
      p[i] = x[i] * (1 / 479001600.0) + 1 / 39916800.0;
    });
#pragma GCC unroll 11
    for (double factorial : {3628800, 362880, 40320, 5040, 720, 120, 24, 6, 2, 1, 1}) horner(1 / factorial);
  }
  unrolled<N>([&](int i) { x[i] = p[i] * bits<V>(bits<Bits>(power[i]) << (single ? 23 : 52)); });
}

// The same for any x <= 0.
template <class Real, int L, int N>
HAFRAME_INLINE void exp_negative(Vec<Real, L> (&x)[N]) {
  unrolled<N>([&](int i) { x[i] = larger(splat<Vec<Real, L>>(kLeastExponent<Real>), x[i]); });
  exp_in_range<Real, L>(x);
}

template <class Real, int L>
HAFRAME_INLINE Vec<Real, L> exp_negative(Vec<Real, L> x) {
  Vec<Real, L> one[] = {x};
  exp_negative<Real, L, 1>(one);
  return one[0];
}

// m and log(2^n), where value = m * 2^n and m is from `least` to twice that. Both are finite at 0.
template <class Real, int L>
HAFRAME_INLINE std::array<Vec<Real, L>, 2> split_power(Vec<Real, L> value, Real least = 1) {
  using V = Vec<Real, L>;
  constexpr int fraction_bits = std::numeric_limits<Real>::digits - 1;
  const auto whole = bits<Vec<IntLike<Real>, L>>(value),
             n = (whole - bits<IntLike<Real>>(least)) >> fraction_bits;
  return {bits<V>(whole - n * (IntLike<Real>(1) << fraction_bits)), convert<V>(n) * Real(0.6931471805599453)};
}

// log(1 + x) for x > -1/4, with every digit also where x is tiny.
template <class Real, int L>
HAFRAME_INLINE Vec<Real, L> log_one_plus(Vec<Real, L> x) {
  using V = Vec<Real, L>;
  // With m within a factor sqrt(2) of 1, log(m) = 2 atanh((m - 1) / (m + 1)).
  const auto [m, log_power] = split_power<Real, L>(1 + x, Real(0.7071067811865476));
  const V excess = log_power == 0 ? x : m - 1, ratio = excess / (2 + excess);
  V series{};
  for (int term = sizeof(Real) == 4 ? 4 : 10; term >= 0; --term)
    series = series * (ratio * ratio) + Real(2) / (2 * term + 1);
  return ratio * series + log_power + (x - x);  // the last keeps a NaN
}

template <class Real, int L>
HAFRAME_INLINE Vec<Real, L> square_root(Vec<Real, L> x) {
  Real lanes[L];
  write(lanes, x);
  for (Real& value : lanes) value = std::sqrt(value);
  return read<Vec<Real, L>>(lanes);
}
