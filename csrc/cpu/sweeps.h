// The steps of z = W x and of its transpose, within a piece or the top.
//
// No loop here depends on the tree's shape: leaves go in the order of their positions, and nodes in
// that of their slots. So no branch is mispredicted, and the processor sees each stream coming.

template <class Real, int L>
struct Sweeps {
  using V = Vec<Real, L>;

  Sweeps(const Plan& plan, const Piece& piece)
      : leaves(plan.tables<Real>().leaves.data() + piece.begin),
        nodes(plan.tables<Real>().nodes.data() + piece.first_slot),
        begin(piece.begin),
        size(piece.end - piece.begin),
        slots(piece.slots) {}

  // Called for each leaf in order, this leaves the sum of each node's own leaves in `sums`.
  HAFRAME_INLINE void add_to_parent(int64_t j, V value, V& running, V* sums) const {
    running = running * leaves[j].joins + value;
    sums[leaves[j].parent] = running;
  }

  // The same for value(j), and with 0 for a node without leaves.
  template <class Value>
  HAFRAME_INLINE void sum_leaves(V* sums, const Value& value) const {
    std::fill_n(sums, slots, V{});
    V running{};
#pragma GCC unroll 2
    for (int64_t j = 0; j < size; ++j) add_to_parent(j, value(j), running, sums);
  }

  // Copies the piece's features to `x`, and finds t of each slot.
  void read_features(const Tile<Real, L>& tile, DType dtype, const void* features, V* x, V* sums) const {
    const Sweeps self = *this;
    std::fill_n(sums, slots, V{});
    V running{};
    tile.read_columns(dtype, features, begin, size, [&](int64_t j, V value) HAFRAME_LAMBDA {
      x[j] = value;
      self.add_to_parent(j, value * self.leaves[j].scale, running, sums);
    });
    up<false>(sums);
  }

  // t, or for the transpose u, from the sums of the leaves.
  template <bool kTranspose>
  HAFRAME_INLINE void up(V* sums) const {
    for (int64_t slot = slots - 1; slot > 0; --slot)
      sums[nodes[slot].parent] += kTranspose ? sums[slot] : sums[slot] * nodes[slot].rho;
  }

  // a from t, or b from u. `above` is that of the parent of slot 0, and `out` may be `sums`.
  template <bool kTranspose>
  HAFRAME_INLINE void down(const V* sums, V above, V* out) const {
    const auto step = [&](int64_t slot, V from) HAFRAME_LAMBDA {
      const V own = sums[slot] * nodes[slot].theta;
      out[slot] = kTranspose ? from * nodes[slot].rho + own : from + own;
    };
    step(0, above);
    for (int64_t slot = 1; slot < slots; ++slot) step(slot, out[nodes[slot].parent]);
  }

  HAFRAME_INLINE V logit(int64_t j, const V* x, const V* a) const {
    return x[j] * leaves[j].scale + a[leaves[j].parent];
  }

  HAFRAME_INLINE V transposed(int64_t j, const V* g, const V* b) const {
    return (g[j] + b[leaves[j].parent]) * leaves[j].scale;
  }

  const Leaf<Real>* leaves;
  const Node<Real>* nodes;
  int64_t begin, size, slots;
};
