// The pass that writes, within one piece of one pack. It uses up `kept`; `spare` is as in `PieceRead`.
//
// It reads the features again, and takes their exponentials again unless they were kept. `grad` may be
// `features`.

template <class Real, int L, class V = Vec<Real, L>>
HAFRAME_INLINE void write_piece(const Sweeps<Real, L> tree, const PieceTargets<Real, L>& targets,
                                const Kept<V> kept, V* spare, const Coefficients<V>& c,
                                const Pack<Real, L>& pack, DType dtype, const void* features, void* grad) {
  const V others = c.others, of_z = c.of_z, of_s = c.of_s, of_tau = c.of_tau, of_x = c.of_x;
  // Slot 0 adds nothing to z, so its a is -z_mean.
  const V constant = (c.constant - of_z * kept.a[0]) + of_tau * targets.evenly;
  const Real* smoothed = targets.smoothed;
  const V *masses = targets.masses, of_mass = of_tau * targets.kept;
  const bool has_mass = targets.has_mass(), has_spans = targets.has_spans, is_soft = masses || smoothed;
  const auto of_exp = [&](int64_t j) { return has_spans ? (targets.in_span(j) ? c.named : others) : others; };
  const auto add_soft = [=, leaves = tree.leaves](int64_t j, V sum) {
    if (smoothed) sum += of_tau * smoothed[j];
    return masses ? masses[j] * (of_s * leaves[j].weight() + of_mass) + sum : sum;
  };
  if (is_soft) {
    typename Sweeps<Real, L>::GroupSums groups(tree, spare);
    for (int64_t j = 0; j < tree.size; ++j) groups.add(j, add_soft(j, V{}));
  }

  // The sum of each slot's logit gradients, and the part of them that its leaves share.
  V *sums = kept.exp_sums, *shared = kept.similar;
  for (int64_t slot = 0; slot < tree.slots; ++slot) {
    V own = kept.a[slot] * of_z + constant;
    if (has_mass) own += kept.similar[slot] * of_s;
    const V sum = sums[slot] * of_exp(tree.nodes[slot].first) + kept.w_sums[slot] * of_z +
                  own * tree.nodes[slot].leaves;
    sums[slot] = is_soft ? sum + spare[slot] : sum, shared[slot] = own;
  }
  const V of_pivot = targets.pivot < 0 ? V{} : c.named + of_s * targets.pivot_weight * targets.pivot_mass;
  if (has_mass) targets.scatter(sums, targets.parent, targets.gather(sums, targets.parent) + of_pivot);
  tree.template up<true>(sums, sums);
  tree.template down<true>(sums, sums, c.downward, [&](int64_t slot, V b) { shared[slot] += b; });

  V at_pivot{};
  if (has_mass) {
    const auto of_leaf = [&](const auto& value) {
      return from_runs<Real, L, 1>([&](int l) { return value(targets.leaf[l]); });
    };
    const V x = pack.read_one_each(dtype, features, tree.begin, targets.leaf);
    const V scale = of_leaf([&](int64_t j) { return tree.leaves[j].scale; });
    V g = (x * scale * of_z + targets.gather(shared, targets.parent)) + of_pivot;
    if (smoothed) g += of_tau * of_leaf([&](int64_t j) { return smoothed[j]; });
    at_pivot = x * of_x + g * scale;
  }

  const Shifts<V> shifts = *kept.shifts;
  const auto write_leaves = [&](auto is_plain, auto has_exps) HAFRAME_WHOLE {
    const auto change = [=, &targets, &of_exp, leaves = tree.leaves, a = kept.a, taken = kept.exps](
                            int64_t first, V* x, auto count) {
      V exps[count], g[count];
      unrolled<count>([&](int i) {
        const Leaf<Real> leaf = leaves[first + i];
        const V w = x[i] * leaf.scale;  // used twice, so it is rounded as in the pass that reads
        exps[i] = has_exps ? taken[first + i] : w + a[leaf.parent], g[i] = w * of_z + shared[leaf.parent];
        if (!is_plain && !has_exps && shifts.large)
          exps[i] = shifts.template from<Real>(exps[i], targets.in_span(first + i));
      });
      if (!has_exps) exp_in_range<Real, L>(exps);
      unrolled<count>([&](int i) {
        const int64_t j = first + i;
        const V all = is_plain ? exps[i] * others + g[i] : add_soft(j, exps[i] * of_exp(j) + g[i]);
        x[i] = x[i] * of_x + all * leaves[j].scale;
      });
    };
    pack.change_columns(dtype, features, grad, tree.begin, tree.size, change);
  };
  if (is_soft || has_spans || shifts.large) {
    write_leaves(std::false_type(), kept.exps != nullptr);
  } else {
    kept.exps ? write_leaves(std::true_type(), std::true_type())
              : write_leaves(std::true_type(), std::false_type());
  }
  if (has_mass) pack.write_one_each(dtype, grad, tree.begin, targets.pivot, at_pivot);
}
