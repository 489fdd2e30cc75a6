// The steps of z = W x and of its transpose, within a piece or the top.
//
// No loop here depends on the tree's shape: leaves go in the order of their positions, and nodes in
// that of their slots. So few branches are mispredicted, and the processor sees each stream coming.

template <class Real, int L>
struct Sweeps {
  using V = Vec<Real, L>;

  Sweeps(const Plan& plan, const Piece& piece)
      : leaves(plan.tables<Real>().leaves.data() + piece.begin),
        nodes(plan.tables<Real>().nodes.data() + piece.first_slot),
        begin(piece.begin),
        size(piece.end - piece.begin),
        uppers(piece.uppers),
        slots(piece.slots) {}

  // Given each leaf's value in order, it leaves the sum of each node's own leaves in `sums`.
  struct GroupSums {
    HAFRAME_INLINE GroupSums(const Sweeps& tree, V* out) : leaves(tree.leaves), sums(out) {
      for (int64_t slot = 0; slot < tree.uppers; ++slot) sums[slot] = V{};
    }
    HAFRAME_INLINE V add(int64_t j, V value) {
      sums[leaves[j].parent] = running = running * leaves[j].joins + value;
      return value;
    }

    const Leaf<Real>* leaves;
    V* sums;
    V running{};
  };

  // w = sign * theta * x of each leaf, and its group sums. Returns the sum of x^2.
  HAFRAME_WHOLE V read_features(const Pack<Real, L>& pack, DType dtype, const void* features, V* w,
                                V* sums) const {
    GroupSums groups(*this, sums);
    V squares{}, total{};
    pack.read_columns(
        dtype, features, begin, size,
        [&](int64_t j, V x) { squares += x * x, w[j] = groups.add(j, x * groups.leaves[j].scale); },
        [&]() {  // what the total cannot take stays behind, so small terms are not lost
          const V before = total;
          total += squares, squares -= total - before;
        });
    return total + squares;
  }

  // From the group sums `own` to t, or for the transpose u. The two arrays may be one.
  template <bool kTranspose>
  HAFRAME_INLINE void up(const V* own, V* sums) const {
    const auto lifted = [&](int64_t slot, V sum) { return kTranspose ? sum : sum * nodes[slot].rho; };
    for (int64_t slot = 0; own != sums && slot < uppers; ++slot) sums[slot] = own[slot];
    for (int64_t slot = slots - 1; slot >= uppers; --slot)
      sums[nodes[slot].parent] += lifted(slot, own[slot]);
    V sum = sums[uppers - 1];
    for (int64_t slot = uppers - 1; slot > 0; sums[--slot] = sum) {
      if (nodes[slot].parent == slot - 1) {  // along a chain, the sum stays in its register
        sum = lifted(slot, sum) + sums[slot - 1];
      } else {
        sums[nodes[slot].parent] += lifted(slot, sum);
        sum = sums[slot - 1];
      }
    }
  }

  // value = step(slot, the parent's value, whether it is an upper node) for all slots, starting from
  // `above`. The values of the upper nodes stay in `values`.
  template <class Step>
  HAFRAME_INLINE void descend(V above, V* values, const Step& step) const {
    V value = values[0] = step(0, above, true);
    for (int64_t slot = 1; slot < uppers; ++slot) {
      if (nodes[slot].parent != slot - 1) value = values[nodes[slot].parent];
      values[slot] = value = step(slot, value, true);
    }
    for (int64_t slot = uppers; slot < slots; ++slot) step(slot, values[nodes[slot].parent], false);
  }

  // After `up`: visit(slot, a), or for the transpose visit(slot, b). It uses up `sums`.
  template <bool kTranspose, class Visit>
  HAFRAME_INLINE void down(const V* own, V* sums, V above, const Visit& visit) const {
    descend(above, sums, [&](int64_t slot, V from, bool is_upper) {
      const V added = (is_upper ? sums : own)[slot] * nodes[slot].theta;
      const V value = kTranspose ? from * nodes[slot].rho + added : from + added;
      visit(slot, value);
      return value;
    });
  }

  const Leaf<Real>* leaves;
  const Node<Real>* nodes;
  int64_t begin, size, uppers, slots;
};
