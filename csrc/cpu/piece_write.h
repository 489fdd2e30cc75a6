// The pass that writes, within one piece of one tile. It uses up `kept`; `spare` is as in `PieceRead`.

template <class Real, int L, class V = Vec<Real, L>>
HAFRAME_INLINE void write_piece(const Sweeps<Real, L> tree, const PieceTargets<Real, L>& targets,
                                const Kept<V> kept, V* spare, const Coefficients<V>& c,
                                const Tile<Real, L>& tile, DType dtype, void* grad) {
  // What else differs from leaf to leaf joins the exponentials.
  const auto absorb = [&](const auto& term) {
    typename Sweeps<Real, L>::GroupSums groups(tree, kept.exp_sums);
    for (int64_t j = 0; j < tree.size; ++j) kept.exps[j] = groups.add(j, term(j, kept.exps[j]));
  };
  const V others = c.others, of_z = c.of_z, of_s = c.of_s, of_tau = c.of_tau, of_x = c.of_x;
  const V constant = c.constant - of_z * kept.a[0];  // slot 0 adds nothing to z, so its a is -z_mean
  const Real* smoothed = targets.smoothed;
  const auto smoothing = [&](int64_t j, V sum) { return smoothed ? of_tau * smoothed[j] + sum : sum; };
  if (const V* masses = targets.masses) {
    absorb([&, of_mass = of_tau * targets.kept](int64_t j, V exp) {
      return smoothing(j, exp * others + masses[j] * (of_s * tree.leaves[j].weight() + of_mass));
    });
  } else if (targets.has_spans) {
    absorb([&](int64_t j, V exp) { return smoothing(j, exp * (targets.in_span(j) ? c.named : others)); });
  } else if (smoothed) {
    absorb([&](int64_t j, V exp) { return smoothing(j, exp * others); });
  }
  const V of_exp = targets.masses || targets.has_spans || smoothed ? splat<V>(Real(1)) : others;

  // A leaf's gradient is its scale times a linear function of its exp and w, which its siblings share.
  struct Line {
    V constant, of_w;
  };
  V* sums = spare;
  Line* lines = reinterpret_cast<Line*>(spare + tree.slots);
  const bool has_mass = targets.has_mass();
  for (int64_t slot = 0; slot < tree.slots; ++slot) {
    V shared = kept.a[slot] * of_z + constant;
    if (has_mass) shared += kept.similar[slot] * of_s;
    sums[slot] = kept.exp_sums[slot] * of_exp + kept.w_sums[slot] * of_z + shared * tree.nodes[slot].leaves;
    lines[slot].constant = shared, lines[slot].of_w = of_x * tree.nodes[slot].leaf_inverse + of_z;
  }
  const V of_pivot = targets.pivot < 0 ? V{} : c.named + of_s * targets.pivot_weight * targets.pivot_mass;
  if (has_mass) targets.scatter(sums, targets.parent, targets.gather(sums, targets.parent) + of_pivot);
  tree.template up<true>(sums, sums);
  tree.template down<true>(sums, sums, c.downward, [&](int64_t slot, V b) { lines[slot].constant += b; });

  const auto unscaled = [&](int64_t j) {
    const Line& line = lines[tree.leaves[j].parent];
    return kept.exps[j] * of_exp + (kept.w[j] * line.of_w + line.constant);
  };
  tile.write_columns(dtype, grad, tree.begin, tree.size,
                     [&](int64_t j) { return unscaled(j) * tree.leaves[j].scale; });
  if (!has_mass) return;
  tile.write_one_each(dtype, grad, tree.begin, targets.leaf, [&](int l) {
    return lane(unscaled(targets.leaf[l]) + of_pivot, l) * tree.leaves[targets.leaf[l]].scale;
  });
}
