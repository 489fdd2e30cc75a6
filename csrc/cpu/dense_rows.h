// The dense loss between its two matrix products. Vectors run along a row here, as there is no tree.

// A row of `size` values, read and written in whole vectors.
template <class Real>
struct Span {
  static constexpr int L = kLanes<Real>;
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;

  int64_t size;

  // Lanes past the end are 0.
  HAFRAME_INLINE V get(const Real* row, int64_t at) const {
    if (at + L <= size) return read<V>(row + at);
    V value{};
    for (int l = 0; at + l < size; ++l) value[l] = row[at + l];
    return value;
  }

  HAFRAME_INLINE void put(Real* row, int64_t at, V value) const {
    if (at + L <= size) return store<Real, L>(row + at, value);
    for (int l = 0; at + l < size; ++l) row[at + l] = value[l];
  }

  // The lanes that lie before the end and are not `skipped`.
  HAFRAME_INLINE Ints live(int64_t at, int64_t skipped) const {
    Ints lanes;
    for (int l = 0; l < L; ++l) lanes[l] = l;
    const auto offset = [&](int64_t index)
                            HAFRAME_LAMBDA { return IntLike<Real>(std::clamp<int64_t>(index - at, -1, L)); };
    return (lanes < offset(size)) & (lanes != offset(skipped));
  }

  // Calls add(at, partial) along the row, and moves the N partial sums to double while they are short.
  template <int N, class Add>
  HAFRAME_INLINE void sum(double (&totals)[N], const Add& add) const {
    for (int64_t block = 0; block < size; block += 128 * L) {
      V partial[N] = {};
      for (int64_t at = block, end = std::min(size, block + 128 * L); at < end; at += L) add(at, partial);
      for (int n = 0; n < N; ++n) {
        for (int l = 0; l < L; ++l) totals[n] += partial[n][l];
      }
    }
  }
};

template <class Real>
void dense_row(const DenseRowsCall& call, int64_t row) {
  constexpr int L = kLanes<Real>;
  using V = Vec<Real, L>;
  const Objective objective = call.objective;
  const Span<Real> classes{call.classes}, dim{call.dim};
  Real* z = static_cast<Real*>(call.logits) + row * classes.size;
  Real* terms = static_cast<Real*>(call.terms) + 2 * row;
  Real* grad = call.grad ? static_cast<Real*>(call.grad) + row * dim.size : nullptr;
  const Real* x = static_cast<const Real*>(call.features) + row * dim.size;
  const Real* q =
      objective.labels ? nullptr : static_cast<const Real*>(objective.probabilities) + row * classes.size;
  const Real* weight = static_cast<const Real*>(objective.weight);
  const Real* inv_norms = static_cast<const Real*>(call.inv_norms);

  if (!q && objective.labels[row] == objective.ignore_index) {
    terms[0] = terms[1] = 0;
    if (grad) std::fill_n(z, classes.size, Real(0)), std::fill_n(grad, dim.size, Real(0));
    return;
  }
  const int64_t pivot = q ? std::max_element(q, q + classes.size) - q : objective.labels[row];
  const Real* targets =
      static_cast<const Real*>(call.cosine_targets) + (call.by_label ? pivot : row) * classes.size;

  double squares[1] = {};
  dim.sum(squares, [&](int64_t at, V* sum) HAFRAME_LAMBDA { sum[0] += dim.get(x, at) * dim.get(x, at); });
  const Real inv_norm = inverse_norm<Real, 1>(Real(squares[0]));
  V tops = splat<V>(z[pivot]);
  for (int64_t at = 0; at < classes.size; at += L)
    tops = larger(tops, classes.live(at, -1) ? classes.get(z, at) : tops);
  Real top = tops[0];
  for (int l = 1; l < L; ++l) top = larger(top, tops[l]);

  // Off the pivot.
  const Real kept = Real(1 - objective.smoothing), share = Real(objective.smoothing / classes.size);
  const auto weights = [&](int64_t at)
                           HAFRAME_LAMBDA { return weight ? classes.get(weight, at) : splat<V>(Real(1)); };
  const auto tau = [&](int64_t at) HAFRAME_LAMBDA {
    return q ? weights(at) * (classes.get(q, at) * kept + share) : weights(at) * share;
  };

  enum { kOthers, kOtherMass, kShortfall, kResiduals, kAlignment, kMass, kSums };
  double sums[kSums] = {};
  classes.sum(sums, [&](int64_t at, V* sum) HAFRAME_LAMBDA {
    const auto live = classes.live(at, pivot);
    const V logit = classes.get(z, at), below = live ? top - logit : V{}, mass = live ? tau(at) : V{};
    const V cos = logit * inv_norm * classes.get(inv_norms, at), r = cos - classes.get(targets, at);
    sum[kOthers] += live ? exp_negative<Real, L>(-below) : V{};
    sum[kOtherMass] += mass;
    sum[kShortfall] += mass * below;
    sum[kResiduals] += r * r;
    sum[kAlignment] += r * cos;
    if (q) sum[kMass] += weights(at) * classes.get(q, at);
  });
  const Real pivot_weight = weight ? weight[pivot] : 1, mass = q ? Real(sums[kMass]) : pivot_weight;
  const RowSoftmax<Real, 1> softmax({Real(sums[kOthers]), Real(sums[kOtherMass]), Real(sums[kShortfall]),
                                     pivot_weight * ((q ? q[pivot] : 1) * kept + share), top - z[pivot]});
  terms[0] = softmax.cross_entropy;
  terms[1] = Real(mass * sums[kResiduals]);
  if (!grad) return;

  const Real beta = Real(call.factor * objective.beta), per_exp = Real(beta * softmax.per_exp);
  const Real pull = Real(call.factor * 2 * objective.alpha * mass * inv_norm);
  const V pivot_grad = splat<V>(Real(beta * softmax.pivot_grad));
  for (int64_t at = 0; at < classes.size; at += L) {
    const V logit = classes.get(z, at), scale = classes.get(inv_norms, at);
    const V r = logit * inv_norm * scale - classes.get(targets, at);
    const V softmax_grad = exp_negative<Real, L>(logit - top) * per_exp - tau(at) * beta;
    classes.put(z, at, (classes.live(at, pivot) ? softmax_grad : pivot_grad) + r * scale * pull);
  }
  const Real shrink = Real(pull * sums[kAlignment] * inv_norm);
  for (int64_t at = 0; at < dim.size; at += L) dim.put(grad, at, dim.get(x, at) * -shrink);
}

void dense_rows(const DenseRowsCall& call) {
  const int64_t width = call.classes + call.dim, step = 1 + 8192 / width;
  parallel_for((call.rows + step - 1) / step, useful_threads(call.threads, call.rows * width),
               [&](int64_t task, int) {
                 for (int64_t row = task * step; row < std::min(call.rows, (task + 1) * step); ++row) {
                   call.dtype == DType::kFloat64 ? dense_row<double>(call, row) : dense_row<float>(call, row);
                 }
               });
}
