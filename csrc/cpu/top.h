// The step over the top of the tree, in float64: summaries go up, and coefficients come down.
// haframe_fast/interface/backend.py defines both. Each lane of D is a row.

template <class D>
struct Summary {
  D upward, norm_squared, z, zz, s, ss, zs, mass, tau, tau_z;
  // The sums of exp(z - top) over the leaves that the label names and over the others, each with its own top.
  D others_top, named_top, others, named;
  // For probabilities, with m = w * q and s[k] the s of class k alone: the sum of m[k] |s[k]|^2, and that
  // of m[k] m[l] |s[k] - s[l]|^2 over pairs. The last gives the spread of S[k] with nothing to cancel.
  D each, pairs;

  // What a node of `size` leaves does to the sum of its children: it adds p to z and k to s.
  HAFRAME_INLINE void shift(double size, double weight, D p, D k) {
    zz += p * (2 * z + size * p);
    zs += p * s + k * (z + size * p);
    ss += k * (2 * s + size * k);
    each += weight * (2 * s + size * k);
    z += size * p, s += size * k, tau_z += p * tau, others_top += p, named_top += p;
  }

  // All but the sums of exponentials, which wait for the final tops.
  HAFRAME_INLINE void add(const Summary& child) {
    pairs += child.pairs + mass * child.each + each * child.mass;
    upward += child.upward, norm_squared += child.norm_squared, mass += child.mass, each += child.each;
    z += child.z, zz += child.zz, s += child.s, ss += child.ss, zs += child.zs;
    tau += child.tau, tau_z += child.tau_z;
    others_top = larger(others_top, child.others_top), named_top = larger(named_top, child.named_top);
  }
};

// `others` and `named` multiply exp(z - top), with the tops of the same node's summary.
template <class D>
struct Coefficients {
  D others, named, of_z, of_s, of_tau, constant, downward, of_x;
  D above;  // what the nodes above add to z
};

template <int H>
class Top {
 public:
  using D = Vec<double, H>;
  struct Slot {
    Summary<D> summary;
    Coefficients<D> coefficients;
    D p, k;
    D ratios[2];  // exp(top - the parent's top), for others and named
  };

  Top() = default;
  Top(const Plan& plan, Arena& arena) : slots(arena.take<Slot>(plan.top.slots)), plan_(&plan) {}

  // From the summaries of the pieces to those of all slots.
  void up() const {
    const Node<double>* nodes = plan_->tables<double>().nodes.data();
    const int32_t count = plan_->top.slots, inner = plan_->top_slot(0);
    Summary<D> empty{};
    empty.others_top = empty.named_top = splat<D>(kNoLogit<double>);
    for (int32_t at = 0; at < inner; ++at) slots[at].summary = empty;
    for (int32_t at = count - 1; at >= 0; --at) {
      Slot& slot = slots[at];
      if (at < inner) {
        slot.p = nodes[at].theta * slot.summary.upward, slot.k = nodes[at].weight * slot.summary.mass;
        slot.summary.shift(nodes[at].size, nodes[at].weight, slot.p, slot.k);
        slot.summary.upward *= nodes[at].rho;
      }
      if (at > 0) slots[nodes[at].parent].summary.add(slot.summary);
    }
    for (int32_t at = count - 1; at > 0; --at) {
      Slot &slot = slots[at], &parent = slots[nodes[at].parent];
      slot.ratios[0] = slot.summary.others_top + parent.p - parent.summary.others_top;
      slot.ratios[1] = slot.summary.named_top + parent.p - parent.summary.named_top;
      exp_negative<double, H>(slot.ratios);
      parent.summary.others += slot.ratios[0] * slot.summary.others;
      parent.summary.named += slot.ratios[1] * slot.summary.named;
    }
  }

  // From the coefficients of the root, or of a shard's parts, to those of the pieces.
  void down() const {
    const Node<double>* nodes = plan_->tables<double>().nodes.data();
    const int32_t count = plan_->top.slots, inner = plan_->top_slot(0), parts = plan_->parts;
    for (int32_t at = parts ? 1 : 0; at < count; ++at) {
      Slot& slot = slots[at];
      Coefficients<D>& c = slot.coefficients;
      if (at > parts) {
        c = slots[nodes[at].parent].coefficients;
        c.others *= slot.ratios[0], c.named *= slot.ratios[1];
      }
      if (at >= inner) continue;
      const Summary<D>& sum = slot.summary;
      const D u = c.others * sum.others + c.named * sum.named + c.of_z * sum.z + c.of_s * sum.s +
                  c.of_tau * sum.tau + c.constant * double(nodes[at].size);
      c.downward = nodes[at].theta * u + nodes[at].rho * c.downward;
      c.constant += c.of_z * slot.p + c.of_s * slot.k;
      c.above += slot.p;
    }
  }

  Slot* slots;

 private:
  const Plan* plan_;
};

// The loss of H rows from the root's summary. `named_tau` is the label's share of the cross-entropy's target.
template <int H>
struct RootLoss {
  using D = Vec<double, H>;

  // With `scaled`, the gradient is divided by `scale`, so that it fits float16.
  HAFRAME_INLINE RootLoss(const Summary<D>& root, D named_tau, const Objective& objective, int32_t classes,
                          double factor, bool scaled) {
    const D log_named =
        objective.partial_labels ? root.named_top + log_one_plus<double, H>(root.named - 1) : root.named_top;
    const D top = larger(root.others_top, log_named), ratio = exp_negative<double, H>(root.others_top - top);
    const RowSoftmax<double, H> softmax({root.others * ratio, root.tau,
                                         larger(D{}, root.tau * top - root.tau_z), named_tau,
                                         top - log_named});
    cross_entropy = softmax.cross_entropy;

    // The sums of mass * r * z and of mass * r^2.
    const D inv_norm = inverse_norm<double, H>(root.norm_squared),
            inv_mass = root.mass == 0 ? D{} : 1 / root.mass;
    const D alignment = root.mass * inv_norm * root.zz - root.zs;
    const D residuals = larger(D{}, (inv_norm * (alignment - root.zs) + root.ss * inv_mass) * root.mass);
    cosine = (residuals + root.pairs) * inv_mass;

    const D of_r = 2 * objective.alpha * inv_norm, radial = of_r * inv_norm * alignment;
    D gain = splat<D>(factor);
    if (scaled) {  // No entry of W exceeds 1, so no entry of W' g exceeds the sum of |g|.
      const D bound = magnitude(objective.beta * softmax.grad_bound) + magnitude(radial) +
                      magnitude(of_r * square_root<double, H>(residuals * double(classes)));
      scale = float16_scale<H>(magnitude(gain) * bound);
      gain /= scale;
    }
    const D beta = gain * objective.beta;
    coefficients.others = beta * softmax.per_exp * ratio;
    coefficients.named = beta * softmax.pivot_grad / root.named;
    coefficients.of_z = gain * of_r * root.mass * inv_norm;
    coefficients.of_s = -gain * of_r;
    coefficients.of_tau = -beta;
    coefficients.of_x = -gain * radial * inv_norm;
  }

  D cross_entropy, cosine, scale{};
  Coefficients<D> coefficients{};
};
