// The pass that reads, within one piece of one pack. docs/internals/passes.md derives it, and has the
// notation.
//
// Here z is the logits that the piece's features would give with nothing above it, and s is summed over the
// piece's own nodes. With w = sign * theta * x, a leaf under the node in slot v has
//
//     z = z_mean + a[v] + w        s = similar[v] + its own weight * its mass
//
// So most sums need only the nodes, and a leaf's own work is little more than exp(z). The steps are:
//
//     read_features       w of each leaf, and its sum over each group
//     sweep_logits        a of each slot
//     fit_to_target       similar of each slot, and the line z = slope * s + constant
//     take_exponentials   exp(z), and the squares of what the line leaves of z
//     add_masses          what the other leaves of a probability target add
//     sum_exponentials    apart for the named leaves and the others

// Where some row has large logits, the greatest of each kind is taken off before exp.
template <class V>
struct Shifts {
  bool large;
  V others, named;

  template <class Real, class Mask>
  HAFRAME_INLINE V from(V z, Mask is_named) const {
    return larger(splat<V>(kLeastExponent<Real>), z - (is_named ? named : others));
  }
};

// What the pass that reads leaves for the pass that writes.
template <class V>
struct Kept {
  V *w_sums, *exp_sums, *a, *similar;  // by slot; the sums are of its own leaves, but for the pivot's exp
  Shifts<V>* shifts;                   // by piece
  V* exps;                             // by leaf, or null

  Kept from(size_t slot, size_t piece, size_t leaf) const {
    return {w_sums + slot,  exp_sums + slot, a + slot,
            similar + slot, shifts + piece,  exps ? exps + leaf : exps};
  }
};

// A summary as float32 can hold it. Near collapse z is a multiple of s plus a constant, and the loss is what
// little remains. So the sums are those of two small quantities:
//
//     c = s - s_mean        d = z - z_mean - slope * c
template <class V>
struct PieceSums {
  V upward, norm_squared, mass, each, pairs, tau;  // as in `Summary`
  V z_mean, s_mean, slope;
  V d, dd, dc, c, cc;
  V others, named;              // the sums of exp(z - z_mean - shift)
  V others_shift, named_shift;  // from z_mean
  V tau_deviation;              // the sum of tau * (z - z_mean)

  // Expands z - z_mean = d + slope * c, and puts the means back. `wide` converts a field to float64.
  template <class D, class Wide>
  HAFRAME_INLINE void widen(double size, const Wide& wide, Summary<D>& out) const {
    const D times = wide(slope);
    out.s = wide(c);
    out.ss = wide(cc);
    out.z = wide(d) + times * out.s;
    out.zs = wide(dc) + times * out.ss;
    out.zz = wide(dd) + times * (wide(dc) + out.zs);
    out.tau = wide(tau), out.tau_z = wide(tau_deviation);
    out.others_shift = wide(others_shift), out.named_shift = wide(named_shift);
    out.raise(size, wide(z_mean), wide(s_mean));
    out.upward = wide(upward), out.norm_squared = wide(norm_squared), out.mass = wide(mass);
    out.others = wide(others), out.named = wide(named), out.each = wide(each), out.pairs = wide(pairs);
  }
};

// `w` is room for a value a leaf, and `spare` for three a slot.
template <class Real, int L>
class PieceRead {
 public:
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;
  using Tree = Sweeps<Real, L>;

  // So far from their mean, logits go into exp as they are, and no sum overflows.
  static constexpr Real kModestLogit = 50;

  HAFRAME_INLINE PieceRead(const Tree& tree, const PieceTargets<Real, L>& targets, const Kept<V>& kept, V* w,
                           V* spare)
      : tree_(tree), targets_(targets), kept_(kept), w_(w), spare_(spare) {}

  HAFRAME_WHOLE const PieceSums<V>& run(const Pack<Real, L>& pack, DType dtype, const void* features) {
    out_.norm_squared = tree_.read_features(pack, dtype, features, w_, kept_.w_sums);
    out_.mass = out_.each = out_.pairs = out_.s_mean = out_.slope = out_.dc = out_.c = out_.cc = V{};
    out_.others_shift = out_.named_shift = V{};
    sweep_logits();
    sum_smoothing();
    if (!targets_.has_mass()) {
      take_exponentials<false>();
      sum_exponentials();
      return out_;
    }

    // For the sum of d^2, the pivot's w stands for a while without its own share of s.
    const V w = targets_.gather(w_, targets_.leaf), a = targets_.gather(kept_.a, targets_.parent);
    targets_.scatter(w_, targets_.leaf, fit_to_target(w, a));
    take_exponentials<true>();
    if (targets_.masses) add_masses();
    targets_.scatter(w_, targets_.leaf, w);
    sum_exponentials();
    // The pivot is its own shift, so its term is 1.
    out_.named_shift = targets_.pivot < 0 ? out_.named_shift : w + a;
    out_.named = targets_.pivot < 0 ? out_.named : splat<V>(Real(1));
    return out_;
  }

  // z - z_mean
  HAFRAME_INLINE V deviation(int64_t j) const { return w_[j] + kept_.a[tree_.leaves[j].parent]; }

 private:
  // The N sums of terms(i) for i below `count`. They go by blocks, to keep their errors small.
  template <int N, class Terms>
  static HAFRAME_INLINE std::array<V, N> sum_over(int64_t count, const Terms& terms) {
    std::array<V, N> sums;
    unrolled<N>([&](int n) { sums[n] = V{}; });
    for (int64_t i = 0; i < count;) {
      V partial[N] = {};
      for (const int64_t end = std::min(count, i + 32); i < end; ++i) {
        const std::array<V, N> added = terms(i);
        unrolled<N>([&](int n) { partial[n] += added[n]; });
      }
      unrolled<N>([&](int n) { sums[n] += partial[n]; });
    }
    return sums;
  }

  // The product W x over the piece's nodes. It leaves a, counted from the mean of z, in each slot.
  HAFRAME_INLINE void sweep_logits() {
    const Tree tree = tree_;
    V *w_sums = kept_.w_sums, *a = kept_.a;
    tree.template up<false>(w_sums, a);
    out_.upward = a[0];

    V z{};
    tree.template down<false>(w_sums, a, V{}, [&](int64_t slot, V value) {
      z += value * tree.nodes[slot].leaves + w_sums[slot];
      a[slot] = value;
    });
    const V mean = z / Real(tree.size);

    V d{};  // 0 but for rounding, which the top must know of
    for (int64_t slot = 0; slot < tree.slots; ++slot) {
      a[slot] -= mean;
      d += a[slot] * tree.nodes[slot].leaves + w_sums[slot];
    }
    out_.z_mean = mean, out_.d = d;
  }

  // The smoothing's share of tau and of tau_deviation. Only class weights make it differ between leaves.
  HAFRAME_INLINE void sum_smoothing() {
    if (!targets_.smoothed) {
      out_.tau = splat<V>(targets_.evenly * Real(tree_.size));
      out_.tau_deviation = out_.d * targets_.evenly;
      return;
    }
    const auto sums = sum_over<2>(tree_.size, [&](int64_t j) {
      return std::array{splat<V>(targets_.smoothed[j]), deviation(j) * targets_.smoothed[j]};
    });
    out_.tau = sums[0], out_.tau_deviation = sums[1];
  }

  // Fits z to s, with the pivot as the only leaf that adds a share of its own. It leaves d - w of each
  // slot's leaves in `spare_`, and returns the w that gives the pivot's d.
  HAFRAME_INLINE V fit_to_target(V pivot_w, V pivot_a) {
    const Node<Real>* nodes = tree_.nodes;
    V *w_sums = kept_.w_sums, *a = kept_.a, *similar = kept_.similar, *shared = spare_;

    // Going down, a node adds its weight times the mass below it to s. Here zs is taken with z - z_mean.
    V s{}, ss{}, zs{};
    const auto sweep_similar = [&](const auto& mass_below) {
      tree_.descend(V{}, similar, [&](int64_t slot, V above, bool) {
        const V value = mass_below(slot) * nodes[slot].weight + above;
        const V of_leaves = value * nodes[slot].leaves;
        s += of_leaves;
        ss += of_leaves * value;
        zs += value * w_sums[slot] + of_leaves * a[slot];
        return similar[slot] = value;
      });
    };
    if (targets_.masses) {
      ss = sweep_masses();  // keeps the slope from being steep where the nodes add little to s
      sweep_similar([&](int64_t slot) { return shared[slot]; });
    } else {
      out_.mass = targets_.pivot_mass;
      sweep_similar([&, pivot = targets_.pivot, mass = targets_.pivot_mass](int64_t slot) {
        // Without its sign bit, the offset of a pivot before the node is large too.
        const Ints offset = (pivot - nodes[slot].first) & std::numeric_limits<int32_t>::max();
        return offset < nodes[slot].size ? mass : V{};
      });
    }
    const V own = targets_.pivot_mass * targets_.pivot_weight;  // what the pivot adds to its own s
    const V pivot_similar = targets_.gather(similar, targets_.parent);
    s += own;
    ss += own * (2 * pivot_similar + own);
    zs += own * (pivot_w + pivot_a);

    // The least-squares line. Its slope need not be exact, so the variance may cancel.
    const V mean = s * (1 / Real(tree_.size));
    const V variance = ss * Real(1.00001) - s * mean;
    const V slope = variance > Real(1e-30) ? (zs - mean * out_.d) / variance : V{};

    V c_sum{}, cc{}, d_sum{}, dc{};
    for (int64_t slot = 0; slot < tree_.slots; ++slot) {
      const V c = similar[slot] - mean;
      shared[slot] = a[slot] - slope * c;
      const V c_of_leaves = c * nodes[slot].leaves;
      const V d_of_leaves = shared[slot] * nodes[slot].leaves + w_sums[slot];
      c_sum += c_of_leaves, cc += c_of_leaves * c;
      d_sum += d_of_leaves, dc += d_of_leaves * c;
    }

    // The loop took the pivot for one of its siblings. Its c is greater by `own`, and its d less by `fitted`.
    const V sibling_c = pivot_similar - mean, fitted = slope * own;
    const V pivot_d = (pivot_w - fitted) + (pivot_a - slope * sibling_c);
    out_.s_mean = mean, out_.slope = slope;
    out_.c = c_sum + own;
    out_.cc = cc + own * (2 * sibling_c + own);
    out_.d = d_sum - fitted;
    out_.dc = (dc - fitted * sibling_c) + own * pivot_d;
    return pivot_w - fitted;
  }

  // For probabilities: each slot gets the `mass`, `s` and `each` of a summary, the first in `spare_`.
  // Returns the sum of the squares of the shares that `add_masses` takes up.
  V sweep_masses() {
    const Tree tree = tree_;
    const V* masses = targets_.masses;
    V *mass = spare_, *s = mass + tree.slots, *each = s + tree.slots;

    // Two siblings' s differ only at those two leaves, each by its weight.
    V pairs{}, own_squared{};
    typename Tree::GroupSums groups(tree, mass);
    for (int64_t j = 0; j < tree.size; ++j) {
      const V weighted = masses[j] * (tree.leaves[j].weight() * tree.leaves[j].weight());
      pairs += groups.running * tree.leaves[j].joins * weighted;
      own_squared += masses[j] * weighted;
      groups.add(j, masses[j]);
    }
    const V siblings = targets_.gather(mass, targets_.parent);  // of the pivot, which `masses` leaves out
    targets_.scatter(mass, targets_.parent, siblings + targets_.pivot_mass);
    pairs = 2 * (pairs + siblings * targets_.pivot_mass * targets_.pivot_weight * targets_.pivot_weight);

    // Each slot starts from its own leaves, and then goes into its parent as in `Summary::add`.
    const auto start = [&](int64_t slot) {
      const Real weight = 1 / tree.nodes[slot].leaf_inverse;
      return std::array{mass[slot] * weight, mass[slot] * (weight * weight)};
    };
    for (int64_t slot = 0; slot < tree.uppers; ++slot) s[slot] = start(slot)[0], each[slot] = start(slot)[1];
    for (int64_t slot = tree.slots - 1; slot > 0; --slot) {
      const Node<Real> node = tree.nodes[slot];
      const auto [s_below, each_below] = slot < tree.uppers ? std::array{s[slot], each[slot]} : start(slot);
      const V below = mass[slot];
      const V own_s = s_below + below * (node.weight * Real(node.size));
      const V own_each = each_below + (s_below + own_s) * node.weight;
      pairs += mass[node.parent] * own_each + each[node.parent] * below;
      mass[node.parent] += below, s[node.parent] += own_s, each[node.parent] += own_each;
    }
    out_.mass = mass[0], out_.each = each[0], out_.pairs = pairs;
    return own_squared;
  }

  // The other leaves' masses: each raises its own c by `own`, and so lowers its d by slope * own. These sums
  // may cancel, but are small beside the spread that the masses bring.
  void add_masses() {
    const V *masses = targets_.masses, *w = w_, *a = kept_.a, *similar = kept_.similar, *shared = spare_;
    const V mean = out_.s_mean;
    const auto terms = [=, leaves = tree_.leaves](int64_t j) {
      const int64_t slot = leaves[j].parent;
      const V mass = masses[j], own = mass * leaves[j].weight();
      const V c = similar[slot] - mean, d = w[j] + shared[slot];
      return std::array{own, own * own, own * c, own * d, mass, mass * (w[j] + a[slot])};
    };
    const auto [own, own_squared, own_c, own_d, mass, mass_z] = sum_over<6>(tree_.size, terms);
    const V slope = out_.slope;
    out_.c += own;
    out_.cc += 2 * own_c + own_squared;
    out_.d -= slope * own;
    out_.dc += own_d - slope * (own_c + own_squared);
    out_.dd += slope * (slope * own_squared - 2 * own_d);
    out_.tau += mass * targets_.kept;
    out_.tau_deviation += mass_z * targets_.kept;
  }

  // The group sums of exp(argument(z - z_mean, leaf)) without the pivot, and the sum of d^2. Without kFitted
  // there is no pivot, and d is z - z_mean. Returns a bound on the square of that.
  template <bool kFitted, class Argument>
  HAFRAME_WHOLE V exponentiate(const Argument argument) {
    const V *w = w_, *a = kept_.a, *shared = spare_;
    V *exps = kept_.exps, dd{}, bound{};
    Ints to_pivot = targets_.pivot;
    typename Tree::GroupSums groups(tree_, kept_.exp_sums);
    const auto step = [&](int64_t j, auto count) {
      V x[count], squares = -V{}, fitted = -V{};  // adding to -0 costs nothing
      unrolled<count>([&](int i) {
        const int64_t slot = groups.leaves[j + i].parent;
        const V z = w[j + i] + a[slot], d = kFitted ? w[j + i] + shared[slot] : z;
        squares += z * z, fitted += d * d;
        x[i] = argument(z, j + i);
      });
      dd += fitted, bound = larger(bound, squares);
      exp_in_range<Real, L>(x);
      unrolled<count>([&](int i) { groups.add(j + i, kFitted ? (to_pivot != i ? x[i] : V{}) : x[i]); });
      if (exps) unrolled<count>([&](int i) { exps[j + i] = x[i]; });
      to_pivot -= int(count);
    };
    constexpr int kCount = kExpsAtOnce<Real, L>;
    int64_t j = 0;
    for (const int64_t last = tree_.size - kCount; j <= last; j += kCount)
      step(j, std::integral_constant<int, kCount>());
    for (; j < tree_.size; ++j) step(j, std::integral_constant<int, 1>());
    out_.dd = dd;
    return bound;
  }

  // Rows with large logits need a second try.
  template <bool kFitted>
  HAFRAME_INLINE void take_exponentials() {
    const auto large = exponentiate<kFitted>([](V z, int64_t) { return z; }) > kModestLogit * kModestLogit;
    kept_.shifts->large = any(large);
    if (!kept_.shifts->large) return;

    const V none = splat<V>(kNoLogit<Real>);
    V others_shift = none, named_shift = none;
    for (IntLike<Real> j = 0; j < tree_.size; ++j) {
      const V z = targets_.pivot == j ? none : deviation(j);
      others_shift = larger(others_shift, targets_.in_span(j) ? none : z);
      named_shift = larger(named_shift, targets_.in_span(j) ? z : none);
    }
    out_.others_shift = large ? others_shift : V{}, out_.named_shift = large ? named_shift : V{};
    const Shifts<V> shifts{true, out_.others_shift, out_.named_shift};
    *kept_.shifts = shifts;
    exponentiate<kFitted>(
        [&, shifts](V z, int64_t j) { return shifts.template from<Real>(z, targets_.in_span(j)); });
  }

  // An ancestor label names whole groups. An empty sum gets the lowest shift, so that it never sets its
  // parent's.
  HAFRAME_INLINE void sum_exponentials() {
    const V* sums = kept_.exp_sums;
    const auto [others, named] =
        !targets_.has_spans
            ? sum_over<2>(tree_.slots, [=](int64_t slot) { return std::array{sums[slot], -V{}}; })
            : sum_over<2>(tree_.slots, [&](int64_t slot) {
                const auto inside = targets_.in_span(tree_.nodes[slot].first);
                return std::array{inside ? V{} : sums[slot], inside ? sums[slot] : V{}};
              });
    out_.others = others, out_.others_shift = others == 0 ? splat<V>(kNoLogit<Real>) : out_.others_shift;
    out_.named = named, out_.named_shift = named == 0 ? splat<V>(kNoLogit<Real>) : out_.named_shift;
  }

  const Tree tree_;
  const PieceTargets<Real, L>& targets_;
  const Kept<V> kept_;
  V *const w_, *const spare_;
  PieceSums<V> out_;
};
