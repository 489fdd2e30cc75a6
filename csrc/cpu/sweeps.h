// Ways to walk a plan, shared by the loss and the two linear maps.

template <class T>
T* take(Arena& arena, size_t count) {
  return static_cast<T*>(arena.take(count * sizeof(T)));
}

template <int N>
using Exactly = std::integral_constant<int, N>;

// visit(j) for j below `count`.
template <class Count, class Visit>
HAFRAME_INLINE void repeat(Count count, const Visit& visit) {
  if constexpr (std::is_same_v<Count, int>) {
    for (int64_t j = 0; j < count; ++j) visit(j);
  } else {
#pragma GCC unroll 4
    for (int64_t j = 0; j < Count::value; ++j) visit(j);
  }
}

// -0, not 0: the compiler may drop the first addition to it.
template <class V>
HAFRAME_INLINE V empty_sum() {
  return -V{};
}

template <class V, class Count>
HAFRAME_INLINE V sum_of(const V* values, Count count) {
  V sum = empty_sum<V>();
  repeat(count, [&](int64_t j) HAFRAME_LAMBDA { sum += values[j]; });
  return sum;
}

template <class Real>
struct Walker {
  explicit Walker(const Plan& tree) : plan(tree), coefficients(tree.coefficients<Real>()) {}

  // visit(slot, node, leaves, is_upper) for each node, parents before children. `leaves` is a
  // constant where it is small, and `is_upper` always is: whether other nodes lie below this one.
  template <class Visit>
  HAFRAME_INLINE void down(const Piece& piece, const Visit& visit) const {
    const Node<Real>* nodes = coefficients.nodes.data() + piece.first_slot;
    int64_t slot = piece.ports;
    for (const int64_t end = piece.uppers; slot < end; ++slot)
      visit(slot, nodes[slot], int{nodes[slot].leaves}, std::true_type());
    for (const int64_t end = piece.wide; slot < end; ++slot)
      visit(slot, nodes[slot], int{nodes[slot].leaves}, std::false_type());
    for (const int64_t end = piece.fours; slot < end; ++slot)
      visit(slot, nodes[slot], Exactly<4>(), std::false_type());
    for (const int64_t end = piece.threes; slot < end; ++slot)
      visit(slot, nodes[slot], Exactly<3>(), std::false_type());
    for (const int64_t end = piece.slots; slot < end; ++slot)
      visit(slot, nodes[slot], Exactly<2>(), std::false_type());
  }

  template <class Visit>
  HAFRAME_INLINE void up(const Piece& piece, const Visit& visit) const {
    const Node<Real>* nodes = coefficients.nodes.data() + piece.first_slot;
    int64_t slot = piece.slots - 1;
    for (const int64_t end = piece.threes; slot >= end; --slot)
      visit(slot, nodes[slot], Exactly<2>(), std::false_type());
    for (const int64_t end = piece.fours; slot >= end; --slot)
      visit(slot, nodes[slot], Exactly<3>(), std::false_type());
    for (const int64_t end = piece.wide; slot >= end; --slot)
      visit(slot, nodes[slot], Exactly<4>(), std::false_type());
    for (const int64_t end = piece.uppers; slot >= end; --slot)
      visit(slot, nodes[slot], int{nodes[slot].leaves}, std::false_type());
    for (const int64_t end = piece.ports; slot >= end; --slot)
      visit(slot, nodes[slot], int{nodes[slot].leaves}, std::true_type());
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
      parallel_for(plan.pieces.size(), threads,
                   [&](int64_t index, int thread) { visit(plan.pieces[index], index, thread); });
    }
  }

  const Plan& plan;
  const Coefficients<Real>& coefficients;
};
