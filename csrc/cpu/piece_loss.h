// The steps of the fused loss within one piece of one tile. tree_loss.h puts them in order.
//
// With s = sign * x, a leaf under node p has z = a[p] + theta * s. So all that a leaf needs from
// the tree is a few constants of its parent, and only exp(z) is work of its own.

enum class Target { kLabel, kSmoothed, kProbabilities };

// What is known of a tile's rows. It grows from pass to pass.
template <class Real, int L>
struct RowState {
  using V = Vec<Real, L>;
  Vec<IntLike<Real>, L> pivot;  // a position
  V inv_norm;
  V inv_mass;  // 1 / sum(w * q), for probabilities
  V pull;      // 2 * alpha * mass / |x|: the gradient in z per unit of r
  V gain;      // the mean's factor, over the row's storage scale
  V per_exp, pivot_grad, shrink;  // these three include the gain; dx has a term -shrink * x
};

// Values on the slots of a piece or of the top.
template <class V>
struct Slots {
  V* logit;    // t on the way up, a on the way down
  V* similar;  // the target's mass on the way up, S[y] on the way down
  V* exps;     // the greatest s of the node's leaves, and later the sum of exp(z - top) below
  V* rest;     // the sum below of the gradient in z without the exps, and later b

  static Slots from(Arena& arena, size_t count) {
    return {take<V>(arena, count), take<V>(arena, count), take<V>(arena, count), take<V>(arena, count)};
  }
  Slots operator+(size_t offset) const { return {logit + offset, similar + offset, exps + offset, rest + offset}; }
};

// What a piece adds to its rows' sums, pivot aside. Its exps are relative to its own greatest logit.
template <class Real, int L>
struct PieceSums {
  using V = Vec<Real, L>;
  V squares, mass, heaviest;
  Vec<IntLike<Real>, L> heaviest_at;
  V top, exps, residuals, alignment;  // sums of r^2 and of r * z
  V other_mass, shortfall, spread;
  V rescale;  // exp(top - the row's top)
};

// The sweeps over inner nodes, which are the same in a piece and in the top.
template <class Real, int L, Target kTarget>
struct NodeSweeps {
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;
  static constexpr bool kSoft = kTarget == Target::kProbabilities;

  // `value` where the pivot lies below `node`, and `otherwise` elsewhere.
  static HAFRAME_INLINE V above_pivot(Ints pivot, const Node<Real>& node, V value, V otherwise) {
    return (pivot < node.end) & (pivot >= node.begin) ? value : otherwise;
  }

  static HAFRAME_INLINE void features_up(const Walker<Real>& walk, const Part& part, Slots<V> at) {
    walk.up(part, [&](int64_t slot, const Node<Real>& node) HAFRAME_LAMBDA {
      const int64_t parent = node.parent;
      at.logit[parent] += at.logit[slot] * node.rho;
      if constexpr (kSoft) at.similar[parent] += at.similar[slot];
    });
  }

  // Returns the greatest logit. For probabilities it adds to `spread` the variance of S[k] over the
  // target, node by node: as E|S|^2 - |E S|^2 it would cancel.
  template <bool kHasLeaves>
  static HAFRAME_INLINE V logits_down(const Walker<Real>& walk, const Part& part, Slots<V> at, const RowState<Real, L>& rows, V& spread) {
    const Ints pivot = rows.pivot;
    const V inv_mass = rows.inv_mass;
    V top = splat<V>(-kInfinity<Real>), variance{};
    walk.down(part, [&](int64_t slot, const Node<Real> node) HAFRAME_LAMBDA {
      const V logit = at.logit[slot] * node.theta + at.logit[node.parent], above = at.similar[node.parent];
      at.logit[slot] = logit;
      if constexpr (kHasLeaves) top = larger(top, at.exps[slot] * node.leaf_theta + logit);
      if constexpr (kSoft) {
        const V rise = at.similar[slot] * inv_mass * node.weight;
        at.similar[slot] = above + rise;
        variance += Real(node.end - node.begin) * rise * ((node.weight - rise) + 2 * (node.level - node.weight - above));
      } else {
        at.similar[slot] = above_pivot(pivot, node, splat<V>(node.level), above);
      }
    });
    spread = variance;
    return top;
  }

  static HAFRAME_INLINE void gradient_up(const Walker<Real>& walk, const Part& part, Slots<V> at) {
    walk.up(part, [&](int64_t slot, const Node<Real>& node) HAFRAME_LAMBDA {
      const int64_t parent = node.parent;
      at.exps[parent] += at.exps[slot];
      at.rest[parent] += at.rest[slot];
    });
  }

  static HAFRAME_INLINE void gradient_down(const Walker<Real>& walk, const Part& part, Slots<V> at, const RowState<Real, L>& rows, V per_exp) {
    const Ints pivot = rows.pivot;
    const V gain = rows.gain, pivot_grad = rows.pivot_grad;
    walk.down(part, [&](int64_t slot, const Node<Real>& node) HAFRAME_LAMBDA {
      const V sum = at.exps[slot] * per_exp + (at.rest[slot] * gain + above_pivot(pivot, node, pivot_grad, V{}));
      at.rest[slot] = at.rest[node.parent] * node.rho + sum * node.theta;
    });
  }
};

template <class Real, int L, Target kTarget>
struct PieceLoss {
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;
  using Sweeps = NodeSweeps<Real, L, kTarget>;
  static constexpr bool kSoft = kTarget == Target::kProbabilities;
  static constexpr bool kSpread = kTarget != Target::kLabel;  // tau is not 0 off the pivot

  const Walker<Real>& walk;
  const Piece& piece;
  Slots<V> at;
  // Indexed from the piece's begin.
  V* features;  // s
  V* exps;      // and in the end the gradient
  const V* masses;       // w * q, for probabilities
  const Real* smoothed;  // smoothing * w / K
  Real kept;             // 1 - smoothing
  Real beta;

  // The steps copy this struct first. A store through a vector pointer could alias its fields,
  // which would then be read again in every loop.

  HAFRAME_INLINE V tau(int64_t leaf) const {
    if constexpr (kSoft) return masses[leaf] * kept + smoothed[leaf];
    return splat<V>(smoothed[leaf]);
  }

  // t of each slot, and the sum of squares.
  void sum_features(PieceSums<Real, L>& sums) const {
    const PieceLoss self = *this;
    std::fill_n(at.logit, piece.ports, V{});
    V squares{};
    walk.groups(piece, [&](Group<Real> group, auto size) HAFRAME_LAMBDA {
      const V* leaf = self.features + group.first;
      V sum{}, square{}, most = splat<V>(-kInfinity<Real>);
      if (size > 0) sum = most = leaf[0], square = sum * sum;
      for (int j = 1; j < size; ++j) {
        const V s = leaf[j];
        sum += s;
        square += s * s;
        most = larger(most, s);
      }
      self.at.logit[group.slot] = sum * group.rho;
      self.at.exps[group.slot] = most;
      squares += square;
    });
    sums.squares = squares;
    if constexpr (kSoft) sum_masses(sums);
    Sweeps::features_up(walk, piece, self.at);
  }

  // The target's mass below each slot, and its heaviest class.
  void sum_masses(PieceSums<Real, L>& sums) const {
    const PieceLoss self = *this;
    const IntLike<Real> begin = piece.begin;
    std::fill_n(at.similar, piece.ports, V{});
    V mass{}, heaviest = splat<V>(-kInfinity<Real>);
    Ints heaviest_at = splat<Ints>(begin);
    walk.groups(piece, [&](Group<Real> group, auto size) HAFRAME_LAMBDA {
      V sum{};
      for (int j = 0; j < size; ++j) {
        const V value = self.masses[group.first + j];
        sum += value;
        heaviest_at = value > heaviest ? splat<Ints>(begin + group.first + j) : heaviest_at;
        heaviest = larger(value, heaviest);
      }
      self.at.similar[group.slot] = sum;
      mass += sum;
    });
    sums.mass = mass;
    sums.heaviest = heaviest;
    sums.heaviest_at = heaviest_at;
  }

  // With a and S[y] at the ports: exp(z - top) of each leaf, the loss's sums, and the gradient's
  // sums below each slot. Exps and the rest stay apart, since the softmax's total is not known yet.
  void sum_loss(const RowState<Real, L>& rows, PieceSums<Real, L>& sums) const {
    const PieceLoss self = *this;
    const V top = Sweeps::template logits_down<true>(walk, piece, self.at, rows, sums.spread);
    const V inv_norm = rows.inv_norm, inv_mass = rows.inv_mass, pull = rows.pull;
    const Ints pivot = rows.pivot - piece.begin;
    V residuals{}, alignment{}, other_mass{}, shortfall{};
    std::fill_n(at.exps, piece.ports, V{});
    std::fill_n(at.rest, piece.ports, V{});
    walk.groups(piece, [&](Group<Real> group, auto size) HAFRAME_LAMBDA {
      const V above = self.at.logit[group.slot], similar = self.at.similar[group.slot];
      Ints to_pivot = pivot - group.first;
      V r_sum{}, r_squares{}, r_times_z{}, tau_sum{}, tau_below{};
      for (int j = 0; j < size; ++j, to_pivot -= 1) {
        const int64_t leaf = int64_t{group.first} + j;
        const auto is_pivot = to_pivot == 0;
        const V z = self.features[leaf] * group.theta + above;
        V r = z * inv_norm - similar;
        if constexpr (kSoft) r -= self.masses[leaf] * inv_mass * (group.theta * group.theta);
        r = is_pivot ? V{} : r;
        self.exps[leaf] = z - top;
        r_sum += r;
        r_squares += r * r;
        r_times_z += r * z;
        if constexpr (kSpread) {
          const V tau = is_pivot ? V{} : self.tau(leaf);
          tau_sum += tau;
          tau_below += tau * (top - z);
        }
      }
      self.at.rest[group.slot] = kSpread ? r_sum * pull - tau_sum * self.beta : r_sum * pull;
      residuals += r_squares;
      alignment += r_times_z;
      if constexpr (kSpread) other_mass += tau_sum, shortfall += tau_below;
    });
    pivots(rows, [&](int l, int64_t leaf, int32_t, Real) HAFRAME_LAMBDA { set_lane(exps[leaf], l, -kInfinity<Real>); });
    exp_negative(reinterpret_cast<Real*>(exps), int64_t{piece.end - piece.begin} * L);
    sum_leaves(walk, piece, self.exps, [&](Group<Real> group, V sum) HAFRAME_LAMBDA { self.at.exps[group.slot] = sum; });
    if constexpr (kSoft) sums.spread += leaf_spread(inv_mass);
    Sweeps::gradient_up(walk, piece, self.at);
    sums.top = top;
    sums.exps = V{};
    for (int32_t port = 0; port < piece.ports; ++port) sums.exps += at.exps[port];
    sums.residuals = residuals;
    sums.alignment = alignment;
    sums.other_mass = other_mass;
    sums.shortfall = shortfall;
  }

  // The leaves' share of the variance that `logits_down` sums over the nodes.
  V leaf_spread(V inv_mass) const {
    const Node<Real>* nodes = walk.coefficients.nodes.data() + piece.first_slot;
    V variance{};
    walk.groups(piece, [&](Group<Real> group, auto size) HAFRAME_LAMBDA {
      const Real weight = group.theta * group.theta;
      const V limit = weight + 2 * (nodes[group.slot].level - at.similar[group.slot]), per_mass = inv_mass * weight;
      V sum{};
      for (int j = 0; j < size; ++j) {
        const V rise = masses[group.first + j] * per_mass;
        sum += rise * (limit - rise);
      }
      variance += sum;
    });
    return variance;
  }

  void write_logits(V* logits) const {
    const PieceLoss self = *this;
    walk.groups(piece, [&](Group<Real> group, auto size) HAFRAME_LAMBDA {
      const V above = self.at.logit[group.slot];
      for (int j = 0; j < size; ++j) logits[group.first + j] = self.features[group.first + j] * group.theta + above;
    });
  }

  // visit(lane, leaf, slot, theta) for each row whose pivot is in this piece.
  template <class Visit>
  HAFRAME_INLINE void pivots(const RowState<Real, L>& rows, const Visit& visit) const {
    for (int l = 0; l < L; ++l) {
      const auto position = lane(rows.pivot, l);
      if (position < piece.begin || position >= piece.end) continue;
      const int32_t slot = walk.plan.leaf_slots[position];
      visit(l, position - piece.begin, slot, walk.coefficients.nodes[piece.first_slot + slot].leaf_theta);
    }
  }

  // With b at the ports: the gradient in s, over `exps`.
  void write_gradient(const RowState<Real, L>& rows, V rescale) const {
    const PieceLoss self = *this;
    const V per_exp = rows.per_exp * rescale, pull = rows.pull * rows.gain, per_tau = rows.gain * beta;
    const V inv_norm = rows.inv_norm, per_z = pull * inv_norm, per_mass = pull * rows.inv_mass, shrink = rows.shrink;
    Sweeps::gradient_down(walk, piece, self.at, rows, per_exp);
    walk.groups(piece, [&](Group<Real> group, auto size) HAFRAME_LAMBDA {
      const V r_above = self.at.logit[group.slot] * inv_norm - self.at.similar[group.slot];
      const V constant = self.at.rest[group.slot] * group.rho + r_above * (pull * group.theta);
      const V of_exp = per_exp * group.theta, of_s = per_z * (group.theta * group.theta) - shrink;
      for (int j = 0; j < size; ++j) {
        const int64_t leaf = int64_t{group.first} + j;
        V grad = self.exps[leaf] * of_exp + (self.features[leaf] * of_s + constant);
        if constexpr (kSpread) grad -= self.tau(leaf) * (per_tau * group.theta);
        if constexpr (kSoft) grad -= self.masses[leaf] * (per_mass * (group.theta * group.theta * group.theta));
        self.exps[leaf] = grad;
      }
    });
    pivots(rows, [&](int l, int64_t leaf, int32_t slot, Real theta) HAFRAME_LAMBDA {
      const Real from_tree = theta * lane(rows.pivot_grad, l) + lane(at.rest[slot], l) / theta;
      set_lane(exps[leaf], l, from_tree - lane(shrink, l) * lane(features[leaf], l));
    });
  }
};
