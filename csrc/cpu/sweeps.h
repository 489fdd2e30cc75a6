// Ways to walk a plan, shared by the loss and the two linear maps.

template <class T>
T* take(Arena& arena, size_t count) {
  return static_cast<T*>(arena.take(count * sizeof(T)));
}

template <class Real>
struct Walker {
  explicit Walker(const Plan& tree) : plan(tree), coefficients(tree.coefficients<Real>()) {}

  // visit(slot, node) for each node, children before parents.
  template <class Visit>
  HAFRAME_INLINE void up(const Part& part, const Visit& visit) const {
    const Node<Real>* nodes = coefficients.nodes.data() + part.first_slot;
    for (int64_t slot = part.slots - 1, ports = part.ports; slot >= ports; --slot) visit(slot, nodes[slot]);
  }

  template <class Visit>
  HAFRAME_INLINE void down(const Part& part, const Visit& visit) const {
    const Node<Real>* nodes = coefficients.nodes.data() + part.first_slot;
    for (int64_t slot = part.ports, slots = part.slots; slot < slots; ++slot) visit(slot, nodes[slot]);
  }

  // visit(group, size) for each node's leaves. Small sizes are constants, so that their loops vanish.
  template <class Visit>
  HAFRAME_INLINE void groups(const Piece& piece, const Visit& visit) const {
    const Group<Real>* group = coefficients.groups.data() + piece.first_group;
    const Run* run = plan.runs.data() + piece.first_run;
    for (const Run* last_run = run + piece.runs; run != last_run; ++run) {
      const auto each = [&](auto size) HAFRAME_LAMBDA {
        for (const Group<Real>* last = group + run->groups; group != last; ++group) visit(*group, size);
      };
      switch (run->size) {
        case 0: each(std::integral_constant<int, 0>()); break;
        case 1: each(std::integral_constant<int, 1>()); break;
        case 2: each(std::integral_constant<int, 2>()); break;
        case 3: each(std::integral_constant<int, 3>()); break;
        default: each(int{run->size});
      }
    }
  }

  // visit(port within the piece, port among all, slot in the top)
  template <class Visit>
  HAFRAME_INLINE void ports(const Piece& piece, const Visit& visit) const {
    for (int32_t port = 0; port < piece.ports; ++port) {
      visit(port, piece.first_port + port, plan.port_targets[piece.first_port + port]);
    }
  }

  // visit(piece, index, thread)
  template <class Visit>
  HAFRAME_INLINE void pieces(int threads, const Visit& visit) const {
    if (threads == 1) {
      for (size_t index = 0; index < plan.pieces.size(); ++index) visit(plan.pieces[index], index, 0);
    } else {
      parallel_for(plan.pieces.size(), threads, [&](int64_t index, int thread) { visit(plan.pieces[index], index, thread); });
    }
  }

  const Plan& plan;
  const Coefficients<Real>& coefficients;
};

// use(group, the sum of its leaves)
template <class Real, class V, class Use>
HAFRAME_INLINE void sum_leaves(const Walker<Real>& walk, const Piece& piece, const V* leaves, const Use& use) {
  walk.groups(piece, [&](Group<Real> group, auto size) HAFRAME_LAMBDA {
    const V* leaf = leaves + group.first;
    V even{}, odd{};
    int j = size % 2;
    if (j) even = leaf[0];
    for (; j < size; j += 2) even += leaf[j], odd += leaf[j + 1];
    use(group, size < 2 ? even : even + odd);
  });
}
