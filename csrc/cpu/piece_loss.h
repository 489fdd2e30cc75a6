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
  V inv_mass;                     // 1 / sum(w * q), for probabilities
  V pull;                         // 2 * alpha * mass / |x|: the gradient in z per unit of r
  V gain;                         // the mean's factor, over the row's storage scale
  V per_exp, pivot_grad, shrink;  // these three include the gain; dx has a term -shrink * x
};

// Values on the slots of a piece or of the top.
template <class V>
struct Slots {
  V* logit;    // t on the way up, a on the way down
  V* similar;  // the target's mass on the way up, S[y] on the way down
  V* exps;     // the sum of exp(z - top) below
  V* rest;     // the sum below of the gradient in z without the exps, and later b

  static Slots from(Arena& arena, size_t count) {
    return {take<V>(arena, count), take<V>(arena, count), take<V>(arena, count), take<V>(arena, count)};
  }
  Slots operator+(size_t offset) const {
    return {logit + offset, similar + offset, exps + offset, rest + offset};
  }
};

// What a piece adds to its rows' sums, pivot aside. Its exps are relative to its own greatest logit.
template <class Real, int L>
struct PieceSums {
  using V = Vec<Real, L>;
  V squares, mass, heaviest;
  Vec<IntLike<Real>, L> heaviest_at;
  V top, exps, residuals, alignment;   // sums of r^2 and of r * z
  V other_mass, other_logits, spread;  // sums of tau and of tau * z
  V rescale;                           // exp(top - the row's top)
};

// The top is a piece too, with no leaves. Its sums start from what the ports sent, not from 0.
template <class Real, int L, Target kTarget>
struct PieceLoss {
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;
  using Sums = PieceSums<Real, L>;
  static constexpr bool kSoft = kTarget == Target::kProbabilities;
  static constexpr bool kSpread = kTarget != Target::kLabel;  // tau is not 0 off the pivot

  const Walker<Real>& walk;
  const Piece& piece;
  Slots<V> at;
  // Indexed from the piece's begin.
  V* features;           // s
  V* values;             // z, and then exp(z - top)
  const V* masses;       // w * q, for probabilities
  const Real* smoothed;  // smoothing * w / K
  Real kept;             // 1 - smoothing
  Real beta;

  // Each sweep copies this struct first. A store through a vector pointer could alias its fields,
  // which would then be read again for every node.

  // t of each slot, the sum of squares, and for probabilities the mass below each slot.
  void features_up(Sums& sums) const {
    const PieceLoss self = *this;
    V squares{}, mass{}, heaviest = splat<V>(-kInfinity<Real>);
    Ints heaviest_at{};
    walk.up(piece, [&](int64_t slot, const Node<Real> node, auto leaves, auto is_upper) HAFRAME_LAMBDA {
      const V* leaf = self.features + node.first;
      V sum = empty_sum<V>(), square = empty_sum<V>();
      repeat(leaves, [&](int64_t j) HAFRAME_LAMBDA { sum += leaf[j], square += leaf[j] * leaf[j]; });
      squares += square;
      const V t = is_upper ? sum * node.leaf_rho + self.at.logit[slot] : sum * node.leaf_rho;
      self.at.logit[slot] = t;
      self.at.logit[node.parent] += t * node.rho;
      if constexpr (kSoft) {
        V below = empty_sum<V>();
        repeat(leaves, [&](int64_t j) HAFRAME_LAMBDA {
          const V value = self.masses[node.first + j];
          below += value;
          heaviest_at = value > heaviest ? splat<Ints>(IntLike<Real>(node.first + j)) : heaviest_at;
          heaviest = larger(value, heaviest);
        });
        mass += below;
        if constexpr (is_upper) below += self.at.similar[slot];
        self.at.similar[slot] = below;
        self.at.similar[node.parent] += below;
      }
    });
    sums.squares = squares;
    if constexpr (kSoft)
      sums.mass = mass, sums.heaviest = heaviest, sums.heaviest_at = heaviest_at + piece.begin;
  }

  // From a and S[y] at the ports: z of each leaf, and all sums that need no exp.
  void logits_down(const RowState<Real, L>& rows, Sums& sums) const {
    const PieceLoss self = *this;
    const V inv_norm = rows.inv_norm, inv_mass = rows.inv_mass, pull = rows.pull;
    const Ints pivot = rows.pivot - piece.begin;
    V top = splat<V>(-kInfinity<Real>), residuals{}, alignment{}, other_mass{}, other_logits{}, spread{};
    walk.down(piece, [&](int64_t slot, const Node<Real> node, auto leaves, auto) HAFRAME_LAMBDA {
      const V above = self.at.logit[slot] * node.theta + self.at.logit[node.parent];
      Ints to_pivot = pivot - node.first;
      V similar = self.at.similar[node.parent], variance{};
      if constexpr (kSoft) {
        // The variance of S[k] over the target, node by node: as E|S|^2 - |E S|^2 it would cancel.
        const V rise = self.at.similar[slot] * inv_mass * node.weight;
        variance = Real(node.size) * rise * (2 * (node.level - similar) - node.weight - rise);
        similar += rise;
      } else {
        similar = within(to_pivot, node.size) ? splat<V>(node.level) : similar;
      }
      self.at.logit[slot] = above;
      self.at.similar[slot] = similar;

      V r_sum = empty_sum<V>(), r_squares = r_sum, r_times_z = r_sum, tau_sum = r_sum, tau_times_z = r_sum;
      repeat(leaves, [&](int64_t j) HAFRAME_LAMBDA {
        const int64_t leaf = node.first + j;
        const auto is_pivot = to_pivot == 0;
        to_pivot -= 1;
        const V z = self.features[leaf] * node.leaf_theta + above;
        self.values[leaf] = z;
        top = larger(top, z);
        V r = z * inv_norm - similar;
        if constexpr (kSoft) {
          const Real weight = node.leaf_theta * node.leaf_theta;
          const V rise = self.masses[leaf] * (inv_mass * weight);
          variance += rise * (2 * (node.level - similar) + weight - rise);
          r -= rise;
        }
        r = is_pivot ? V{} : r;
        r_sum += r;
        r_squares += r * r;
        r_times_z += r * z;
        if constexpr (kSpread) {
          const V tau = is_pivot ? V{} : self.tau(leaf);
          tau_sum += tau;
          tau_times_z += tau * z;
        }
      });
      self.at.rest[slot] = kSpread ? r_sum * pull - tau_sum * self.beta : r_sum * pull;
      residuals += r_squares;
      alignment += r_times_z;
      if constexpr (kSpread) other_mass += tau_sum, other_logits += tau_times_z;
      if constexpr (kSoft) spread += variance;
    });
    sums.top = top, sums.residuals = residuals, sums.alignment = alignment;
    sums.other_mass = other_mass, sums.other_logits = other_logits, sums.spread = spread;
  }

  // From z to exp(z - top), and to 0 at the pivot.
  void take_exps(const RowState<Real, L>& rows, V top) const {
    pivots(rows,
           [&](int l, int64_t leaf, int32_t) HAFRAME_LAMBDA { set_lane(values[leaf], l, -kInfinity<Real>); });
    exp_below(reinterpret_cast<Real*>(values), int64_t{piece.end - piece.begin} * L,
              splat<Vec<Real, kLanes<Real>>>(top));
  }

  // The gradient in z, summed below each slot. The exps stay apart, as the softmax's total is not known yet.
  void gradient_up() const {
    const PieceLoss self = *this;
    walk.up(piece, [&](int64_t slot, const Node<Real> node, auto leaves, auto is_upper) HAFRAME_LAMBDA {
      V sum = sum_of(self.values + node.first, leaves);
      if constexpr (is_upper) sum += self.at.exps[slot];
      self.at.exps[slot] = sum;
      self.at.exps[node.parent] += sum;
      self.at.rest[node.parent] += self.at.rest[slot];
    });
  }

  // From b at the ports: the gradient in s of each leaf.
  void gradient_down(const RowState<Real, L>& rows, V rescale, V* grad) const {
    const PieceLoss self = *this;
    const Ints pivot = rows.pivot - piece.begin;
    const V gain = rows.gain, per_exp = rows.per_exp * rescale, pivot_grad = rows.pivot_grad,
            shrink = rows.shrink;
    const V pull = rows.pull * gain, per_z = pull * rows.inv_norm, per_tau = gain * beta,
            per_mass = pull * rows.inv_mass;
    walk.down(piece, [&](int64_t slot, const Node<Real> node, auto leaves, auto) HAFRAME_LAMBDA {
      const V of_pivot = within(pivot - node.first, node.size) ? pivot_grad : V{};
      const V below = self.at.exps[slot] * per_exp + (self.at.rest[slot] * gain + of_pivot);
      const V b = below * node.theta + self.at.rest[node.parent] * node.rho;
      self.at.rest[slot] = b;

      const V theta = splat<V>(node.leaf_theta), weight = theta * theta;
      const V constant =
          b * node.leaf_rho + (self.at.logit[slot] * per_z - self.at.similar[slot] * pull) * theta;
      const V of_exp = per_exp * theta, of_s = per_z * weight - shrink;
      repeat(leaves, [&](int64_t j) HAFRAME_LAMBDA {
        const int64_t leaf = node.first + j;
        V value = self.values[leaf] * of_exp + (self.features[leaf] * of_s + constant);
        if constexpr (kSpread) value -= self.tau(leaf) * (per_tau * theta);
        if constexpr (kSoft) value -= self.masses[leaf] * (per_mass * theta * weight);
        grad[leaf] = value;
      });
    });
    pivots(rows, [&](int l, int64_t leaf, int32_t slot) HAFRAME_LAMBDA {
      const Real from_tree = node_at(slot).leaf_theta * lane(rows.pivot_grad, l) +
                             node_at(slot).leaf_rho * lane(at.rest[slot], l);
      set_lane(grad[leaf], l, from_tree - lane(rows.shrink, l) * lane(features[leaf], l));
    });
  }

  // visit(lane, leaf, its parent's slot) for each row whose pivot is in this piece.
  template <class Visit>
  HAFRAME_INLINE void pivots(const RowState<Real, L>& rows, const Visit& visit) const {
    for (int l = 0; l < L; ++l) {
      const auto position = lane(rows.pivot, l);
      if (within(position - piece.begin, piece.end - piece.begin))
        visit(l, position - piece.begin, walk.plan.leaf_slots[position]);
    }
  }

  HAFRAME_INLINE const Node<Real>& node_at(int32_t slot) const {
    return walk.coefficients.nodes[piece.first_slot + slot];
  }

  HAFRAME_INLINE V tau(int64_t leaf) const {
    if constexpr (kSoft) return masses[leaf] * kept + smoothed[leaf];
    return splat<V>(smoothed[leaf]);
  }

  // 0 <= offset < size, in one comparison.
  template <class Offset>
  static HAFRAME_INLINE auto within(Offset offset, int32_t size) {
    return (offset & std::numeric_limits<int32_t>::max()) < size;
  }
};
