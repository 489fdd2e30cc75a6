// The dense loss between its two matrix products. Vectors run along a row here, as there is no tree.

// The N sums of terms(column, lanes) along a row. The partial sums move to double while they are short.
template <class Real, int N, class Terms>
HAFRAME_INLINE std::array<double, N> sum_along(int64_t size, const Terms& terms) {
  constexpr int L = kLanes<Real>;
  std::array<double, N> totals{};
  for (int64_t block = 0; block < size; block += 128 * L) {
    Vec<Real, L> partial[N] = {};
    for_each_vector<Real>(std::min<int64_t>(size - block, 128 * L), [&](int64_t at, auto lanes) {
      const auto added = terms(block + at, lanes);
      if constexpr (lanes == 1) {
        unrolled<N>([&](int n) { totals[n] += added[n]; });
      } else {
        unrolled<N>([&](int n) { partial[n] += added[n]; });
      }
    });
    unrolled<N>([&](int n) { unrolled<L>([&](int l) { totals[n] += partial[n][l]; }); });
  }
  return totals;
}

template <class Real>
constexpr int64_t padded(int64_t size) {
  return round_up(size, 4 * kLanes<Real>);
}

// Fills a padded row with exp(z - shift). Returns the shift, which is the greatest logit.
template <class Real>
HAFRAME_INLINE Real take_row_exponentials(const Real* z, int64_t size, Real* exps) {
  constexpr int L = kLanes<Real>;
  using V = Vec<Real, L>;
  std::copy_n(z, size, exps);
  std::fill(exps + size, exps + padded<Real>(size), z[0]);
  V greatest = read<V>(exps);
  for (int64_t at = L; at < size; at += L) greatest = larger(greatest, read<V>(exps + at));
  Real shift = greatest[0];
  for (int l = 1; l < L; ++l) shift = larger(shift, greatest[l]);
  for (Real* at = exps; at < exps + size; at += 4 * L) {
    V values[4];
    unrolled<4>([&](int i) { values[i] = read<V>(at + i * L) - shift; });
    exp_negative<Real, L>(values);
    unrolled<4>([&](int i) { write(at + i * L, values[i]); });
  }
  return shift;
}

// `exps` and `tau` are room for a padded row each. Both get 0 at the pivot, which keeps it out of the sums.
template <class Real>
void dense_row(const DenseRowsCall& call, int64_t row, Real* exps, Real* tau) {
  const Objective& objective = call.objective;
  const int64_t size = call.classes, dim = call.dim;
  Real* z = static_cast<Real*>(call.logits) + row * size;
  Real* terms = static_cast<Real*>(call.terms) + 2 * row;
  Real* grad = call.grad ? static_cast<Real*>(call.grad) + row * dim : nullptr;
  const Real* x = static_cast<const Real*>(call.features) + row * dim;
  const Real* q = objective.labels ? nullptr : static_cast<const Real*>(objective.probabilities) + row * size;
  const Real* weight = static_cast<const Real*>(objective.weight);
  const Real* inv_norms = static_cast<const Real*>(call.inv_norms);
  const auto get = [](const Real* values, auto lanes) { return load<Real, lanes>(values); };

  if (!q && objective.labels[row] == objective.ignore_index) {
    terms[0] = terms[1] = 0;
    if (grad) std::fill_n(z, size, Real(0)), std::fill_n(grad, dim, Real(0));
    return;
  }
  const int64_t pivot = q ? std::max_element(q, q + size) - q : objective.labels[row];
  const Real* targets = static_cast<const Real*>(call.cosine_targets) + (call.by_label ? pivot : row) * size;

  const auto [squares] = sum_along<Real, 1>(
      dim, [&](int64_t at, auto lanes) { return std::array{get(x + at, lanes) * get(x + at, lanes)}; });
  const Real inv_norm = inverse_norm<Real, 1>(Real(squares)), shift = take_row_exponentials(z, size, exps);
  exps[pivot] = 0;
  const auto [others, residuals, alignment] = sum_along<Real, 3>(size, [&](int64_t at, auto lanes) {
    const auto cos = get(z + at, lanes) * inv_norm * get(inv_norms + at, lanes);
    const auto r = cos - get(targets + at, lanes);
    return std::array{get(exps + at, lanes), r * r, r * cos};
  });

  const Real kept = Real(1 - objective.smoothing), share = Real(objective.smoothing / size);
  Real mass = weight ? weight[pivot] : 1;
  RowSums<Real> sums{Real(others), 0, 0, mass * ((q ? q[pivot] : 1) * kept + share), shift - z[pivot]};
  const bool spread = q || objective.smoothing != 0;  // whether any of tau lies off the pivot
  if (spread) {
    const auto [total_mass] = sum_along<Real, 1>(size, [&](int64_t at, auto lanes) {
      using V = Vec<Real, lanes>;
      const V w = weight ? get(weight + at, lanes) : splat<V>(Real(1)), given = q ? get(q + at, lanes) : V{};
      write(tau + at, w * (given * kept + share));
      return std::array{w * given};
    });
    tau[pivot] = 0;
    const auto [other_mass, shortfall] = sum_along<Real, 2>(size, [&](int64_t at, auto lanes) {
      return std::array{get(tau + at, lanes), get(tau + at, lanes) * (shift - get(z + at, lanes))};
    });
    sums.other_mass = Real(other_mass), sums.shortfall = Real(shortfall);
    if (q) mass = Real(total_mass);
  }
  const RowSoftmax<Real, 1> softmax(sums);
  terms[0] = softmax.cross_entropy;
  terms[1] = Real(mass * residuals);
  if (!grad) return;

  const Real beta = Real(call.factor * objective.beta), per_exp = beta * softmax.per_exp;
  const Real of_r = Real(call.factor * 2 * objective.alpha * mass * inv_norm);
  for_each_vector<Real>(size, [&](int64_t at, auto lanes) {
    const auto scale = get(inv_norms + at, lanes);
    const auto r = get(z + at, lanes) * inv_norm * scale - get(targets + at, lanes);
    auto softmax_grad = get(exps + at, lanes) * per_exp;
    if (spread) softmax_grad -= get(tau + at, lanes) * beta;
    write(z + at, softmax_grad + r * scale * of_r);
  });
  z[pivot] += beta * softmax.pivot_grad;
  const Real of_x = -Real(of_r * alignment * inv_norm);
  for_each_vector<Real>(dim, [&](int64_t at, auto lanes) { write(grad + at, get(x + at, lanes) * of_x); });
}

void dense_rows(const DenseRowsCall& call) {
  call.objective.check_labels(call.rows, call.classes);
  const int64_t width = call.classes + call.dim, step = 1 + 16384 / width;
  const int threads = useful_threads(call.threads, call.rows * width);
  with_real_type(call.dtype, [&](auto real) {
    using Real = decltype(real);
    const int64_t room = padded<Real>(call.classes);
    parallel_with_scratch<Real>(
        (call.rows + step - 1) / step, threads, 2 * room, [&](int64_t task, Real* exps) {
          for (int64_t row = task * step; row < std::min(call.rows, (task + 1) * step); ++row)
            dense_row(call, row, exps, exps + room);
        });
  });
}
