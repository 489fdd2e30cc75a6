// The dense loss between its two matrix products. Vectors run along a row here, as there is no tree.

// One vector of a row, with nothing to mask.
template <class Real>
struct InnerLanes {
  using V = Vec<Real, kLanes<Real>>;

  int64_t at;

  HAFRAME_INLINE V get(const Real* row) const { return read<V>(row + at); }
  HAFRAME_INLINE void put(Real* row, V value) const { write(row + at, value); }
  HAFRAME_INLINE V live(V value, V) const { return value; }
};

// One vector of a row that may reach past its end, or hold the pivot.
template <class Real>
struct EdgeLanes {
  static constexpr int L = kLanes<Real>;
  using V = Vec<Real, L>;

  int64_t at;
  IntLike<Real> count, pivot;  // in lanes

  // Lanes past the end are 0.
  HAFRAME_INLINE V get(const Real* row) const {
    if (count == L) return read<V>(row + at);
    V value{};
    for (int l = 0; l < count; ++l) value[l] = row[at + l];
    return value;
  }

  HAFRAME_INLINE void put(Real* row, V value) const {
    if (count == L) return write(row + at, value);
    for (int l = 0; l < count; ++l) row[at + l] = value[l];
  }

  // `value`, with `other` at the pivot and past the end.
  HAFRAME_INLINE V live(V value, V other) const {
    Vec<IntLike<Real>, L> lanes;
#pragma GCC unroll 16
    for (int l = 0; l < L; ++l) lanes[l] = l;
    return lanes < count ? (lanes == pivot ? other : value) : other;
  }
};

// A row of `size` values, walked in whole vectors.
template <class Real>
struct Span {
  static constexpr int L = kLanes<Real>;
  using V = Vec<Real, L>;

  int64_t size, pivot = -1;

  // Calls step(lanes) from `begin` to `end`.
  template <class Step>
  HAFRAME_INLINE void each(int64_t begin, int64_t end, const Step& step) const {
    for (int64_t at = begin; at < end; at += L) {
      const int64_t edge = (pivot >= at && pivot < end ? pivot : end) / L * L;
      for (; at < edge; at += L) step(InnerLanes<Real>{at});
      if (at == end) break;
      step(EdgeLanes<Real>{at, IntLike<Real>(std::min<int64_t>(end - at, L)),
                           IntLike<Real>(std::clamp<int64_t>(pivot - at, -1, L))});
    }
  }

  // Calls add(lanes, partial) along the row, and moves the N partial sums to double while they are short.
  template <int N, class Add>
  HAFRAME_INLINE void sum(double* totals, const Add& add) const {
    for (int64_t block = 0; block < size; block += 128 * L) {
      V partial[N] = {};
      each(block, std::min(size, block + 128 * L), [&](auto lanes) { add(lanes, partial); });
#pragma GCC unroll 8
      for (int n = 0; n < N; ++n) {
        const V lanes = partial[n];
        for (int l = 0; l < L; ++l) totals[n] += lanes[l];
      }
    }
  }
};

template <class Real>
constexpr int64_t padded(int64_t size) {
  return (size + 4 * kLanes<Real> - 1) & -(4 * kLanes<Real>);
}

// `exps` is room for one padded row. Without kSpread, the whole target is on the pivot.
template <class Real, bool kSpread>
HAFRAME_WHOLE void dense_row(const DenseRowsCall& call, int64_t row, Real* exps) {
  constexpr int L = kLanes<Real>;
  using V = Vec<Real, L>;
  const Objective objective = call.objective;
  const int64_t size = call.classes;
  const Span<Real> dim{call.dim};
  Real* z = static_cast<Real*>(call.logits) + row * size;
  Real* terms = static_cast<Real*>(call.terms) + 2 * row;
  Real* grad = call.grad ? static_cast<Real*>(call.grad) + row * dim.size : nullptr;
  const Real* x = static_cast<const Real*>(call.features) + row * dim.size;
  const Real* q = objective.labels ? nullptr : static_cast<const Real*>(objective.probabilities) + row * size;
  const Real* weight = static_cast<const Real*>(objective.weight);
  const Real* inv_norms = static_cast<const Real*>(call.inv_norms);

  if (!q && objective.labels[row] == objective.ignore_index) {
    terms[0] = terms[1] = 0;
    if (grad) std::fill_n(z, size, Real(0)), std::fill_n(grad, dim.size, Real(0));
    return;
  }
  const int64_t pivot = q ? std::max_element(q, q + size) - q : objective.labels[row];
  const Real* targets = static_cast<const Real*>(call.cosine_targets) + (call.by_label ? pivot : row) * size;

  const Span<Real> classes{size, pivot};

  double squares[1] = {};
  dim.template sum<1>(squares, [&](auto lanes, V* sum) { sum[0] += lanes.get(x) * lanes.get(x); });
  const Real inv_norm = inverse_norm<Real, 1>(Real(squares[0]));
  V greatest = splat<V>(z[pivot]);
  classes.each(0, size, [&](auto lanes) { greatest = larger(greatest, lanes.live(lanes.get(z), greatest)); });
  Real shift = greatest[0];
  for (int l = 1; l < L; ++l) shift = larger(shift, greatest[l]);
  std::copy_n(z, size, exps);
  std::fill_n(exps + size, padded<Real>(size) - size, shift);
  for (Real* at = exps; at < exps + size; at += 4 * L) {
    V values[4];
    unrolled<4>([&](int i) { values[i] = read<V>(at + i * L) - shift; });
    exp_negative<Real, L>(values);
    unrolled<4>([&](int i) { write(at + i * L, values[i]); });
  }

  // Off the pivot.
  const Real kept = Real(1 - objective.smoothing), share = Real(objective.smoothing / size);
  const auto weights = [&](auto lanes) { return weight ? lanes.get(weight) : splat<V>(Real(1)); };
  const auto tau = [&](auto lanes) {
    return q ? weights(lanes) * (lanes.get(q) * kept + share) : weights(lanes) * share;
  };

  enum { kOthers, kResiduals, kAlignment, kOtherMass, kShortfall, kMass, kSums };
  double sums[kSums] = {};
  classes.template sum<kSpread ? kSums : kOtherMass>(sums, [&](auto lanes, V* sum) {
    const V logit = lanes.get(z), cos = logit * inv_norm * lanes.get(inv_norms), r = cos - lanes.get(targets);
    sum[kOthers] += lanes.live(lanes.get(exps), V{});
    sum[kResiduals] += r * r;
    sum[kAlignment] += r * cos;
    if constexpr (kSpread) {
      const V mass = lanes.live(tau(lanes), V{});
      sum[kOtherMass] += mass;
      sum[kShortfall] += mass * lanes.live(shift - logit, V{});
      if (q) sum[kMass] += weights(lanes) * lanes.get(q);
    }
  });
  const Real pivot_weight = weight ? weight[pivot] : 1, mass = q ? Real(sums[kMass]) : pivot_weight;
  const RowSoftmax<Real, 1> softmax({Real(sums[kOthers]), Real(sums[kOtherMass]), Real(sums[kShortfall]),
                                     pivot_weight * ((q ? q[pivot] : 1) * kept + share), shift - z[pivot]});
  terms[0] = softmax.cross_entropy;
  terms[1] = Real(mass * sums[kResiduals]);
  if (!grad) return;

  const Real beta = Real(call.factor * objective.beta), per_exp = Real(beta * softmax.per_exp);
  const Real of_r = Real(call.factor * 2 * objective.alpha * mass * inv_norm);
  const V pivot_grad = splat<V>(Real(beta * softmax.pivot_grad));
  classes.each(0, size, [&](auto lanes) {
    const V scale = lanes.get(inv_norms), r = lanes.get(z) * inv_norm * scale - lanes.get(targets);
    V softmax_grad = lanes.get(exps) * per_exp;
    if constexpr (kSpread) softmax_grad -= tau(lanes) * beta;
    lanes.put(z, lanes.live(softmax_grad, pivot_grad) + r * scale * of_r);
  });
  const Real shrink = Real(of_r * sums[kAlignment] * inv_norm);
  dim.each(0, dim.size, [&](auto lanes) { lanes.put(grad, lanes.get(x) * -shrink); });
}

template <class Real>
void dense_rows_as(const DenseRowsCall& call) {
  const int64_t width = call.classes + call.dim, step = 1 + 16384 / width;
  const int64_t room = padded<Real>(call.classes);
  const int64_t tasks = (call.rows + step - 1) / step;
  const int threads = useful_threads(call.threads, call.rows * width);
  const Scratch scratch(room * sizeof(Real) * std::min<int64_t>(threads, tasks), threads);
  const bool spread = !call.objective.labels || call.objective.smoothing != 0;
  parallel_for(tasks, threads, [&](int64_t task, int thread) {
    Real* exps = reinterpret_cast<Real*>(scratch.data()) + room * thread;
    for (int64_t row = task * step; row < std::min(call.rows, (task + 1) * step); ++row) {
      spread ? dense_row<Real, true>(call, row, exps) : dense_row<Real, false>(call, row, exps);
    }
  });
}

void dense_rows(const DenseRowsCall& call) {
  call.dtype == DType::kFloat64 ? dense_rows_as<double>(call) : dense_rows_as<float>(call);
}
