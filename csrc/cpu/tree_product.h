// z = W x and its transpose. Both are one sweep up and one down, with rho on opposite sides.

template <class Real, int L, bool kTranspose>
class TreeProduct {
 public:
  using V = Vec<Real, L>;

  TreeProduct(const TreeProductCall& call, Arena& arena, int helpers)
      : call_(call),
        walk_(*call.plan),
        helpers_(helpers),
        leaves_(take<V>(arena, call.plan->classes)),
        sums_(take<V>(arena, call.plan->total_slots)) {}

  void run(int64_t index) {
    const Plan& plan = walk_.plan;
    const Tile<Real, L> tile(index * L, call_.rows, plan.classes);
    const Real* signs = walk_.coefficients.signs.data();

    if constexpr (kTranspose) {
      walk_.pieces(helpers_, [&](const Piece& span, size_t, int) {
        tile.load_classes(call_.dtype, call_.input, span.begin, span.end, plan.positions.data(), leaves_);
      });
    }
    walk_.pieces(helpers_, [&](const Piece& piece, size_t, int) {
      if constexpr (!kTranspose)
        tile.load_signed(call_.dtype, call_.input, piece.begin, piece.end, signs, leaves_ + piece.begin);
      std::fill_n(sums_ + piece.first_slot, piece.uppers, V{});
      sweep_up(piece);
    });

    std::fill_n(sums_, plan.top.slots, V{});
    for (const Piece& piece : plan.pieces) {
      walk_.ports(piece, [&](int32_t port, int32_t, int32_t target) {
        sums_[target] += sums_[piece.first_slot + port];
      });
    }
    sweep_up(plan.top);
    sums_[0] = V{};
    sweep_down(plan.top);

    walk_.pieces(helpers_, [&](const Piece& piece, size_t, int) {
      walk_.ports(piece, [&](int32_t port, int32_t, int32_t target) {
        sums_[piece.first_slot + port] = sums_[target];
      });
      sweep_down(piece);
      if constexpr (kTranspose)
        tile.store_signed(call_.dtype, call_.output, piece.begin, piece.end, signs, leaves_ + piece.begin);
    });
    if constexpr (!kTranspose) {
      walk_.pieces(helpers_, [&](const Piece& span, size_t, int) {
        tile.store_classes(call_.dtype, call_.output, span.begin, span.end, plan.positions.data(), leaves_);
      });
    }
  }

 private:
  void sweep_up(const Piece& piece) {
    V *sums = sums_ + piece.first_slot, *leaves = leaves_ + piece.begin;
    walk_.up(piece, [=](int64_t slot, const Node<Real> node, auto count, auto is_upper) HAFRAME_LAMBDA {
      V sum = sum_of(leaves + node.first, count);
      if constexpr (!kTranspose) sum *= node.leaf_rho;
      if constexpr (is_upper) sum += sums[slot];
      sums[slot] = sum;
      sums[node.parent] += kTranspose ? sum : sum * node.rho;
    });
  }

  void sweep_down(const Piece& piece) {
    V *sums = sums_ + piece.first_slot, *leaves = leaves_ + piece.begin;
    walk_.down(piece, [=](int64_t slot, const Node<Real> node, auto count, auto is_upper) HAFRAME_LAMBDA {
      const V sum = sums[slot] * node.theta + (kTranspose ? sums[node.parent] * node.rho : sums[node.parent]);
      if constexpr (is_upper) sums[slot] = sum;
      const V above = kTranspose ? sum * node.leaf_rho : sum;
      V* leaf = leaves + node.first;
      repeat(count, [&](int64_t j) HAFRAME_LAMBDA { leaf[j] = leaf[j] * node.leaf_theta + above; });
    });
  }

  const TreeProductCall& call_;
  Walker<Real> walk_;
  int helpers_;
  V* leaves_;  // by position
  V* sums_;    // by slot
};

void tree_product(const TreeProductCall& call) {
  const int64_t classes = call.plan->classes;
  expect_writes(call.output, call.rows * classes * size_of(call.dtype));
  with_tile_shape(*call.plan, call.dtype, call.rows, [&](auto real, auto lanes) {
    using Real = decltype(real);
    if (call.transpose) {
      for_each_tile<TreeProduct<Real, lanes, true>, lanes>(call, call.rows, classes, call.threads);
    } else {
      for_each_tile<TreeProduct<Real, lanes, false>, lanes>(call, call.rows, classes, call.threads);
    }
  });
}
