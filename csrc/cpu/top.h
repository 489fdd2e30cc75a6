// The step over the top of the tree, in float64: summaries go up, and coefficients come down.
// docs/internals/passes.md derives both. Each lane of D is a row.

template <class D>
struct Summary {
  D upward, norm_squared, z, zz, s, ss, zs, mass, tau, tau_z;
  // The sums of exp(z - shift) over the leaves that the label names and over the others, each with its own
  // shift.
  D others_shift, named_shift, others, named;
  // For probabilities, with masses m and s[k] the s of class k alone: the sum of m[k] |s[k]|^2, and
  // that of m[k] m[l] |s[k] - s[l]|^2 over pairs. The last gives the spread of S[k] with nothing to cancel.
  D each, pairs;

  // Adds p to z and k to s, on all `size` leaves.
  HAFRAME_INLINE void raise(double size, D p, D k) {
    zz += p * (2 * z + size * p);
    zs += p * s + k * (z + size * p);
    ss += k * (2 * s + size * k);
    z += size * p, s += size * k, tau_z += p * tau, others_shift += p, named_shift += p;
  }

  // All but the sums of exponentials, which wait for the final shifts.
  HAFRAME_INLINE void add(const Summary& child) {
    pairs += child.pairs + mass * child.each + each * child.mass;
    upward += child.upward, norm_squared += child.norm_squared, mass += child.mass, each += child.each;
    z += child.z, zz += child.zz, s += child.s, ss += child.ss, zs += child.zs;
    tau += child.tau, tau_z += child.tau_z;
    others_shift = larger(others_shift, child.others_shift),
    named_shift = larger(named_shift, child.named_shift);
  }
};

// `others` and `named` multiply exp(z - shift), with the shifts of the same node's summary.
template <class D>
struct Coefficients {
  D others, named, of_z, of_s, of_tau, constant, downward, of_x;
  D above;  // what the nodes above add to z
};

template <class Real, int L>
class Top {
 public:
  using V = Vec<Real, L>;
  static constexpr int H = std::min(L, kLanes<double>), kRuns = L / H;  // a pack's rows go in runs of H
  using D = Vec<double, H>;
  struct Slot {
    Summary<D> summary;
    Coefficients<D> coefficients;
    D p, k;
    D ratios[2];  // exp(shift - the parent's shift), for others and named
  };

  Top(const Plan& plan, Arena& arena) : plan_(plan), slots_(arena.take<Slot>(plan.top.slots * kRuns)) {}

  HAFRAME_INLINE Slot& slot(int64_t at, int run) const { return slots_[at * kRuns + run]; }

  static HAFRAME_INLINE D wide(const V& rows, int run) { return convert<D>(run_of<Real, H>(rows, run * H)); }

  // The pack's vector of value(run).
  template <class Value>
  static HAFRAME_INLINE V narrow(const Value& value) {
    return from_runs<Real, L, H>([&](int first) { return convert<Vec<Real, H>>(value(first / H)); });
  }

  // From the summaries of the pieces to those of all slots.
  void up() const {
    const Node<double>* nodes = plan_.tables<double>().nodes.data();
    const int32_t count = plan_.top.slots, inner = plan_.top_slot(0);
    for (int32_t at = 0; at < inner * kRuns; ++at) {
      slots_[at].summary = Summary<D>{};
      slots_[at].summary.others_shift = slots_[at].summary.named_shift = splat<D>(kNoLogit<double>);
    }
    for (int32_t index = count * kRuns - 1; index >= 0; --index) {
      const Node<double>& node = nodes[index / kRuns];
      Slot& own = slots_[index];
      Summary<D>& sum = own.summary;
      if (index < inner * kRuns) {
        own.p = node.theta * sum.upward, own.k = node.weight * sum.mass;
        sum.each += node.weight * (2 * sum.s + double(node.size) * own.k);
        sum.raise(node.size, own.p, own.k);
        sum.upward *= node.rho;
      }
      if (index >= kRuns) slot(node.parent, index % kRuns).summary.add(sum);
    }
    for (int32_t index = count * kRuns - 1; index >= kRuns; --index) {
      Slot &own = slots_[index], &parent = slot(nodes[index / kRuns].parent, index % kRuns);
      own.ratios[0] = own.summary.others_shift + parent.p - parent.summary.others_shift;
      own.ratios[1] = own.summary.named_shift + parent.p - parent.summary.named_shift;
      exp_negative<double, H>(own.ratios);
      parent.summary.others += own.ratios[0] * own.summary.others;
      parent.summary.named += own.ratios[1] * own.summary.named;
    }
  }

  // From the coefficients of the root, or of a shard's parts, to those of the pieces.
  void down() const {
    const Node<double>* nodes = plan_.tables<double>().nodes.data();
    for (int32_t index = plan_.parts ? kRuns : 0; index < plan_.top.slots * kRuns; ++index) {
      const Node<double>& node = nodes[index / kRuns];
      Slot& own = slots_[index];
      Coefficients<D>& c = own.coefficients;
      if (index / kRuns > plan_.parts) {
        c = slot(node.parent, index % kRuns).coefficients;
        c.others *= own.ratios[0], c.named *= own.ratios[1];
      }
      if (index / kRuns >= plan_.top_slot(0)) continue;
      const Summary<D>& sum = own.summary;
      const D u = c.others * sum.others + c.named * sum.named + c.of_z * sum.z + c.of_s * sum.s +
                  c.of_tau * sum.tau + c.constant * double(node.size);
      c.downward = node.theta * u + node.rho * c.downward;
      c.constant += c.of_z * own.p + c.of_s * own.k;
      c.above += own.p;
    }
  }

  HAFRAME_INLINE Coefficients<V> coefficients(int64_t piece) const {
    using Wide = Coefficients<D>;
    const auto of = [&, at = plan_.top_slot(piece)](D Wide::* field) {
      return narrow([&](int run) { return slot(at, run).coefficients.*field; });
    };
    return {of(&Wide::others),   of(&Wide::named),    of(&Wide::of_z), of(&Wide::of_s), of(&Wide::of_tau),
            of(&Wide::constant), of(&Wide::downward), of(&Wide::of_x), of(&Wide::above)};
  }

  struct Loss {
    V cross_entropy, cosine, scale;
  };

  // The rows' loss from the root's summary, and the root's coefficients for `factor` times it. With
  // `scaled` they are divided by `scale`, so that the gradient fits float16. Only what cancels needs float64.
  HAFRAME_INLINE Loss finish(V named_tau, const Objective& objective, Real factor, bool scaled) const {
    const auto of_root = [&](const auto& value) {
      return narrow([&](int run) { return value(slots_[run].summary, run); });
    };
    const auto field = [&](D Summary<D>::* name) {
      return of_root([=](const auto& sum, int) { return sum.*name; });
    };
    const V others = field(&Summary<D>::others), named = field(&Summary<D>::named),
            tau = field(&Summary<D>::tau);
    const auto [fraction, log_others] = split_power<Real, L>(others);
    V log_named{};
    if (objective.partial_labels) {
      const auto [m, log_power] = split_power<Real, L>(named);
      log_named = log_one_plus<Real, L>(m - 1) + log_power;
    }
    const V odds = of_root([](const auto& sum, int) { return sum.others_shift - sum.named_shift; }) +
                   (log_others - log_named);
    const auto shortfall = [&](D Summary<D>::* shift, V log) {
      return of_root([=](const auto& sum, int) { return sum.tau * sum.*shift - sum.tau_z; }) + tau * log;
    };
    // All that the label names counts as one class. The others' shift leaves out `fraction`, so a logit
    // may exceed it and `below_shift` may be negative.
    const V gap = larger(V{}, odds), share = fraction * exp_negative<Real, L>(odds - gap);
    const V below_shift = odds > 0 ? shortfall(&Summary<D>::others_shift, log_others)
                                   : shortfall(&Summary<D>::named_shift, log_named);
    const RowSoftmax<Real, L> softmax({share, tau, below_shift, named_tau, gap});

    // The sums of mass * r * z and of (mass * r)^2.
    const V mass = field(&Summary<D>::mass),
            inv_norm = inverse_norm<Real, L>(field(&Summary<D>::norm_squared));
    const auto of_logit = [&](int run) { return slots_[run].summary.mass * wide(inv_norm, run); };
    const V alignment = of_root([&](const auto& sum, int run) { return of_logit(run) * sum.zz - sum.zs; });
    const V residuals = larger(V{}, of_root([&](const auto& sum, int run) {
                                 return of_logit(run) * (of_logit(run) * sum.zz - 2 * sum.zs) + sum.ss;
                               }));
    Loss loss{softmax.cross_entropy, (residuals + field(&Summary<D>::pairs)) * (mass == 0 ? V{} : 1 / mass),
              V{}};

    const V of_r = Real(2 * objective.alpha) * inv_norm, radial = of_r * (inv_norm * alignment);
    V gain = splat<V>(factor);
    if (scaled) {  // No entry of W exceeds 1, so no entry of W' g exceeds the sum of |g|.
      const V bound = magnitude(Real(objective.beta) * softmax.grad_bound) + magnitude(radial) +
                      magnitude(of_r * square_root<Real, L>(residuals * Real(plan_.classes)));
      loss.scale = convert<V>(float16_scale<L>(convert<Vec<float, L>>(magnitude(gain) * bound)));
      gain /= loss.scale;
    }
    const V beta = gain * Real(objective.beta);
    const V of_others = others == 0 ? V{} : beta * softmax.per_exp * share / others,
            of_named = beta * softmax.pivot_grad / named;
    unrolled<kRuns>([&](int run) {
      Coefficients<D>& c = slots_[run].coefficients;
      c.others = wide(of_others, run), c.named = wide(of_named, run), c.of_tau = wide(-beta, run);
      c.of_s = wide(-gain * of_r, run), c.of_z = -c.of_s * of_logit(run);
      c.of_x = wide(-gain * radial * inv_norm, run);
      c.constant = c.downward = c.above = D{};
    });
    return loss;
  }

 private:
  const Plan& plan_;
  Slot* slots_;
};
