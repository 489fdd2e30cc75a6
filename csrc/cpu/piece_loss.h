// The two passes of the loss within one piece of one tile. Here z is the logits that the piece's
// features would give with nothing above it, and s is S @ (w * q) over the piece's own nodes.

// What the rows of a tile are scored on. A row names the positions begin:end, which are none for an
// ignored row. A single one is its pivot: the label, or the likeliest class of a probability target.
template <class Real, int L>
struct Targets {
  using V = Vec<Real, L>;
  int32_t begin[L], end[L];
  Real pivot_mass[L];    // w * q, which is 0 for an ancestor label
  V* masses;             // w * q of the other positions, or null for labels
  const Real* smoothed;  // smoothing * w / K by position, or null where that and `masses` add no tau
  Real kept;             // 1 - smoothing
};

// What the pass that reads leaves for the pass that writes.
template <class V>
struct Kept {
  V *x, *others, *named;  // by leaf: the features, and exp(z - top) of either kind
  V *a, *similar;         // by slot: the share of its leaves' z and s that comes from above them

  Kept from(size_t leaf, size_t slot) const {
    return {x + leaf, others + leaf, named + leaf, a + slot, similar + slot};
  }
};

// Room that each piece uses afresh.
template <class V>
struct Spare {
  V *z, *s;                  // by leaf
  V *sums, *second, *third;  // by slot
};

// A summary as float32 can hold it. Near collapse z is a multiple of s plus a constant, and the loss is what
// little remains. So with c = s - s_mean, the sums are those of d = z - z_mean - slope * c.
template <class V>
struct PieceSums {
  V upward, norm_squared, others_top, named_top, others, named, mass, each, pairs;
  V z_mean, s_mean, slope, d, dd, dc, c, cc, tau, tau_deviation;

  // `wide` converts a field to float64.
  template <class D, class Wide>
  HAFRAME_INLINE void widen(double size, const Wide& wide, Summary<D>& out) const {
    const D times = wide(slope), s = wide(c), ss = wide(cc), ds = wide(dc), zs = ds + times * ss;
    out = Summary<D>{};
    out.z = wide(d) + times * s, out.zz = wide(dd) + times * (ds + zs), out.s = s, out.ss = ss, out.zs = zs;
    out.tau = wide(tau), out.tau_z = wide(tau_deviation);
    out.shift(size, 0, wide(z_mean), wide(s_mean));
    out.upward = wide(upward), out.norm_squared = wide(norm_squared), out.mass = wide(mass);
    out.others_top = wide(others_top), out.named_top = wide(named_top);
    out.others = wide(others), out.named = wide(named), out.each = wide(each), out.pairs = wide(pairs);
  }
};

template <class Real, int L>
class PieceLoss {
 public:
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;
  using Flat = Columns<Real, L>;
  using Full = typename Flat::Full;

  PieceLoss(const Plan& plan, const Piece& piece, const Targets<Real, L>& targets, Kept<V> kept,
            Spare<V> spare)
      : tree_(plan, piece),
        flat_{tree_.size},
        targets_(targets),
        kept_(kept),
        spare_(spare),
        span_begin_(tree_.size) {
    for (int l = 0; l < L; ++l) {
      const int32_t begin = std::max(targets.begin[l], piece.begin) - piece.begin;
      const int32_t end = std::min(targets.end[l], piece.end) - piece.begin;
      if (begin >= end) continue;
      if (targets.end[l] - targets.begin[l] == 1) {
        pivots_[pivot_count_++] = {l, begin};
      } else {
        span_begin_ = std::min<int64_t>(span_begin_, begin), span_end_ = std::max<int64_t>(span_end_, end);
      }
    }
  }

  // The pass that reads. Without `summarise` it only refills what is kept. It copies z to `logits`, if given.
  PieceSums<V> read(const Tile<Real, L>& tile, DType dtype, const void* features, bool summarise,
                    V* logits) const {
    PieceSums<V> sums{};
    tree_.read_features(tile, dtype, features, kept_.x, spare_.sums);
    sums.upward = spare_.sums[0];
    tree_.template down<false>(spare_.sums, V{}, kept_.a);
    sums.z_mean = fill(spare_.z, [tree = tree_, kept = kept_](int64_t j)
                                     HAFRAME_LAMBDA { return tree.logit(j, kept.x, kept.a); }) /
                  Real(tree_.size);
    if (logits) std::copy_n(spare_.z, tree_.size, logits);
    if (has_mass()) targets_.masses ? spread_masses(sums) : spread_label(sums);
    if (summarise) {
      sum_squares(sums);
      if (targets_.smoothed) sum_tau(sums);
    }
    sum_exponentials(sums);
    return sums;
  }

  // The pass that writes.
  void write(const Tile<Real, L>& tile, DType dtype, void* grad, const Coefficients<V>& coefficients) const {
    const Sweeps<Real, L> tree = tree_;
    const Kept<V> kept = kept_;
    const V others = coefficients.others, of_z = coefficients.of_z, of_s = coefficients.of_s,
            of_tau = coefficients.of_tau, constant = coefficients.constant, of_x = coefficients.of_x;
    V *g = spare_.z, *sums = spare_.sums, *shared = spare_.second;

    for (int64_t slot = 0; slot < tree.slots; ++slot) shared[slot] = kept.a[slot] * of_z + constant;
    for (int64_t slot = 0; has_mass() && slot < tree.slots; ++slot) shared[slot] += kept.similar[slot] * of_s;
    const auto plain = [&](int64_t j) HAFRAME_LAMBDA {
      return kept.others[j] * others +
             (kept.x[j] * tree.leaves[j].scale * of_z + shared[tree.leaves[j].parent]);
    };
    if (targets_.masses) {
      const V *masses = targets_.masses + tree.begin, of_mass = of_tau * targets_.kept;
      const Real* smoothed = targets_.smoothed + tree.begin;
      tree.sum_leaves(sums, [&](int64_t j) HAFRAME_LAMBDA {
        return g[j] = plain(j) + of_tau * smoothed[j] + masses[j] * (of_s * leaf_weight(j) + of_mass);
      });
    } else if (targets_.smoothed) {
      const Real* smoothed = targets_.smoothed + tree.begin;
      tree.sum_leaves(sums, [&](int64_t j) HAFRAME_LAMBDA { return g[j] = plain(j) + of_tau * smoothed[j]; });
    } else {
      tree.sum_leaves(sums, [&](int64_t j) HAFRAME_LAMBDA { return g[j] = plain(j); });
    }
    if (span_begin_ < span_end_) {
      for (int64_t j = span_begin_; j < span_end_; ++j) g[j] += kept.named[j] * coefficients.named;
      tree.sum_leaves(sums, [&](int64_t j) HAFRAME_LAMBDA { return g[j]; });
    }
    for_each_pivot([&](int l, int64_t j) HAFRAME_LAMBDA {
      const Real own =
          lane(coefficients.named, l) + lane(coefficients.of_s, l) * leaf_weight(j) * targets_.pivot_mass[l];
      at_lane(g[j], l) += own;
      at_lane(sums[tree.leaves[j].parent], l) += own;
    });

    tree.template up<true>(sums);
    tree.template down<true>(sums, coefficients.downward, sums);
    tile.write_columns(dtype, grad, tree.begin, tree.size, [&](int64_t j) HAFRAME_LAMBDA {
      return kept.x[j] * of_x + tree.transposed(j, g, sums);
    });
  }

 private:
  bool has_mass() const { return targets_.masses || pivot_count_; }
  HAFRAME_INLINE Real leaf_weight(int64_t j) const { return tree_.leaves[j].scale * tree_.leaves[j].scale; }
  static HAFRAME_INLINE Real& at_lane(V& vector, int l) { return reinterpret_cast<Real*>(&vector)[l]; }

  // visit(lane, leaf)
  template <class Visit>
  HAFRAME_INLINE void for_each_pivot(const Visit& visit) const {
    for (int i = 0; i < pivot_count_; ++i) visit(pivots_[i].lane, pivots_[i].leaf);
  }

  // out[j] = value(j) in order, and their sum.
  template <class Value>
  HAFRAME_INLINE V fill(V* out, const Value& value) const {
    V sums[4] = {};
    int64_t j = 0;
    for (const int64_t last = tree_.size - 4; j <= last; j += 4)
      unrolled<4>([&](int i) HAFRAME_LAMBDA { sums[i] += out[j + i] = value(j + i); });
    for (; j < tree_.size; ++j) sums[0] += out[j] = value(j);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // s on the nodes, where all mass is on the pivots.
  void spread_label(PieceSums<V>& sums) const {
    Ints pivot{};
    V mass{};
    for_each_pivot([&](int l, int64_t j)
                       HAFRAME_LAMBDA { set_lane(pivot, l, j), set_lane(mass, l, targets_.pivot_mass[l]); });
    const Node<Real>* nodes = tree_.nodes;
    V* similar = kept_.similar;
    similar[0] = V{};
    for (int64_t slot = 1; slot < tree_.slots; ++slot) {
      const auto on_path =
          ((pivot - nodes[slot].first) & std::numeric_limits<int32_t>::max()) < nodes[slot].size;
      similar[slot] = (on_path ? mass : V{}) * nodes[slot].weight + similar[nodes[slot].parent];
    }
    sums.mass = mass;
  }

  // The same for probabilities, with the `mass`, `s` and `each` of a summary for every slot.
  void spread_masses(PieceSums<V>& sums) const {
    const Sweeps<Real, L> tree = tree_;
    const V* masses = targets_.masses + tree.begin;
    V *mass = spare_.sums, *s = spare_.second, *each = spare_.third, *similar = kept_.similar, running{};
    std::fill_n(mass, tree.slots, V{});
    V pairs = fill(spare_.s, [&](int64_t j) HAFRAME_LAMBDA {
      const V before = running * tree.leaves[j].joins;
      mass[tree.leaves[j].parent] = running = before + masses[j];
      return before * masses[j] * (2 * leaf_weight(j) * leaf_weight(j));
    });
    for_each_pivot([&](int l, int64_t j) HAFRAME_LAMBDA {
      Real& siblings = at_lane(mass[tree.leaves[j].parent], l);
      set_lane(pairs, l,
               lane(pairs, l) + siblings * targets_.pivot_mass[l] * (2 * leaf_weight(j) * leaf_weight(j)));
      siblings += targets_.pivot_mass[l];
    });
    for (int64_t slot = 0; slot < tree.slots; ++slot) {
      s[slot] = mass[slot] * tree.nodes[slot].leaf_weight;
      each[slot] = s[slot] * tree.nodes[slot].leaf_weight;
    }
    for (int64_t slot = tree.slots - 1; slot > 0; --slot) {
      const Node<Real> node = tree.nodes[slot];
      const V below = mass[slot], own_s = s[slot] + below * (node.weight * Real(node.size));
      const V own_each = each[slot] + (s[slot] + own_s) * node.weight;
      pairs += mass[node.parent] * own_each + each[node.parent] * below;
      mass[node.parent] += below, s[node.parent] += own_s, each[node.parent] += own_each;
    }
    similar[0] = V{};
    for (int64_t slot = 1; slot < tree.slots; ++slot)
      similar[slot] = mass[slot] * tree.nodes[slot].weight + similar[tree.nodes[slot].parent];
    sums.mass = mass[0], sums.each = each[0], sums.pairs = pairs;
  }

  // s on the leaves, and its mean.
  HAFRAME_INLINE V fill_s() const {
    const auto inherited = [similar = kept_.similar, leaves = tree_.leaves](int64_t j)
                               HAFRAME_LAMBDA { return similar[leaves[j].parent]; };
    V total = targets_.masses
                  ? fill(spare_.s, [&, masses = targets_.masses + tree_.begin](int64_t j)
                                       HAFRAME_LAMBDA { return inherited(j) + masses[j] * leaf_weight(j); })
                  : fill(spare_.s, inherited);
    for_each_pivot([&](int l, int64_t j) HAFRAME_LAMBDA {
      at_lane(spare_.s[j], l) += leaf_weight(j) * targets_.pivot_mass[l];
      set_lane(total, l, lane(total, l) + leaf_weight(j) * targets_.pivot_mass[l]);
    });
    return total / Real(tree_.size);
  }

  // The sums of x^2, and of z and s and their products.
  void sum_squares(PieceSums<V>& out) const {
    V *x = kept_.x, *z = spare_.z, *s = spare_.s;
    flat_.pad(x, V{});
    out.norm_squared = flat_.template sums<1>(
        [=](int64_t j, Full* sum) HAFRAME_LAMBDA { sum[0] += Flat::get(x, j) * Flat::get(x, j); })[0];

    flat_.pad(z, out.z_mean);
    const Full z_mean = splat<Full>(out.z_mean);
    if (!has_mass()) {
      const auto sums = flat_.template sums<2>([=](int64_t j, Full* sum) HAFRAME_LAMBDA {
        const Full d = Flat::get(z, j) - z_mean;
        sum[0] += d, sum[1] += d * d;
      });
      out.d = sums[0], out.dd = sums[1];
      return;
    }
    flat_.pad(s, out.s_mean = fill_s());
    const Full s_mean = splat<Full>(out.s_mean);
    const auto fit = flat_.template sums<3>([=](int64_t j, Full* sum) HAFRAME_LAMBDA {
      const Full c = Flat::get(s, j) - s_mean;
      sum[0] += c, sum[1] += c * c, sum[2] += c * (Flat::get(z, j) - z_mean);
    });
    out.c = fit[0], out.cc = fit[1], out.slope = fit[1] > Real(1e-30) ? fit[2] / fit[1] : V{};
    const Full slope = splat<Full>(out.slope);
    const auto sums = flat_.template sums<3>([=](int64_t j, Full* sum) HAFRAME_LAMBDA {
      const Full c = Flat::get(s, j) - s_mean, d = (Flat::get(z, j) - z_mean) - slope * c;
      sum[0] += d, sum[1] += d * d, sum[2] += d * c;
    });
    out.d = sums[0], out.dd = sums[1], out.dc = sums[2];
  }

  void sum_tau(PieceSums<V>& out) const {
    V *z = spare_.z, *tau = spare_.s;
    const Real *smoothed = targets_.smoothed + tree_.begin, kept = targets_.kept;
    if (const V* masses = targets_.masses) {
      for (int64_t j = 0; j < tree_.size; ++j) tau[j] = masses[tree_.begin + j] * kept + smoothed[j];
    } else {
      for (int64_t j = 0; j < tree_.size; ++j) tau[j] = splat<V>(smoothed[j]);
    }
    flat_.pad(tau, V{});
    const auto sums =
        flat_.template sums<2>([=, mean = splat<Full>(out.z_mean)](int64_t j, Full* sum) HAFRAME_LAMBDA {
          sum[0] += Flat::get(tau, j), sum[1] += Flat::get(tau, j) * (Flat::get(z, j) - mean);
        });
    out.tau = sums[0], out.tau_deviation = sums[1];
  }

  // Takes the named leaves out of z, and then the exponentials of either kind.
  void sum_exponentials(PieceSums<V>& out) const {
    V *z = spare_.z, *named = kept_.named;
    out.named_top = splat<V>(kNoLogit<Real>);
    if (span_begin_ < span_end_) {
      Ints begin{}, end{};
      for (int l = 0; l < L; ++l) {
        if (targets_.end[l] - targets_.begin[l] < 2) continue;
        set_lane(begin, l, targets_.begin[l] - tree_.begin), set_lane(end, l, targets_.end[l] - tree_.begin);
      }
      const V none = splat<V>(-kInfinity<Real>);
      for (IntLike<Real> j = span_begin_; j < span_end_; ++j) {
        const auto inside = (begin <= j) & (end > j);
        named[j] = inside ? z[j] : none;
        z[j] = inside ? none : z[j];
      }
      const Flat span{span_end_ - span_begin_};
      out.named_top = span.greatest(named + span_begin_);
      out.named = span.exponentials(named + span_begin_, out.named_top, named + span_begin_);
    }
    for_each_pivot([&](int l, int64_t j) HAFRAME_LAMBDA {
      at_lane(out.named_top, l) = std::exchange(at_lane(z[j], l), -kInfinity<Real>);
      at_lane(out.named, l) = 1;
    });
    out.others_top = flat_.greatest(z);
    out.others = flat_.exponentials(z, out.others_top, kept_.others);
  }

  Sweeps<Real, L> tree_;
  Flat flat_;
  const Targets<Real, L>& targets_;
  Kept<V> kept_;
  Spare<V> spare_;
  int64_t span_begin_, span_end_ = 0;  // around all that ancestor labels name here
  struct {
    int32_t lane, leaf;
  } pivots_[L];
  int pivot_count_ = 0;
};
