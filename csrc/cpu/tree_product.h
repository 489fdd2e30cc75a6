// z = W x and its transpose. Both are one sweep up and one down, with rho on opposite sides.

template <class Real, int L, bool kTranspose>
class TreeProduct {
 public:
  using V = Vec<Real, L>;

  TreeProduct(const TreeProductCall& call, Arena& arena, int helpers)
      : call_(call),
        plan_(*call.plan),
        helpers_(helpers),
        leaves_(arena.take<V>(plan_.classes)),
        sums_(arena.take<V>(plan_.tables<Real>().nodes.size())) {}

  HAFRAME_WHOLE void run(int64_t index) {
    const Pack<Real, L> pack(index * L, call_.rows, plan_.classes);
    if constexpr (kTranspose) {
      for_each_piece(plan_, helpers_, [&](const Piece& span, int64_t, int) {
        pack.read_columns(call_.dtype, call_.input, span.begin, span.end - span.begin,
                          [leaves = leaves_, positions = &plan_.positions[span.begin]](int64_t j, V value) {
                            leaves[positions[j]] = value;
                          });
      });
    }

    std::fill_n(sums_, plan_.top_slot(0), V{});
    for_each_piece(plan_, helpers_, [&](const Piece& piece, int64_t at, int) {
      const Sweeps<Real, L> sweeps(plan_, piece);
      V *leaves = leaves_ + piece.begin, *sums = sums_ + piece.first_slot;
      if constexpr (kTranspose) {
        typename Sweeps<Real, L>::GroupSums groups(sweeps, sums);
        for (int64_t j = 0; j < sweeps.size; ++j) groups.add(j, leaves[j]);
      } else {
        sweeps.read_features(pack, call_.dtype, call_.input, leaves, sums);
      }
      sweeps.template up<kTranspose>(sums, sums);
      sums_[plan_.top_slot(at)] = sums[0];
    });

    const Sweeps<Real, L> top(plan_, plan_.top);
    top.template up<kTranspose>(sums_, sums_);
    sweep_down(top, sums_, V{});

    for_each_piece(plan_, helpers_, [&](const Piece& piece, int64_t at, int) {
      const Sweeps<Real, L> sweeps(plan_, piece);
      V *leaves = leaves_ + piece.begin, *sums = sums_ + piece.first_slot;
      sweep_down(sweeps, sums, sums_[plan_.top_slot(at)]);
      const auto whole = [=](int64_t j) { return leaves[j] + sums[sweeps.leaves[j].parent]; };
      if constexpr (kTranspose) {
        pack.write_columns(call_.dtype, call_.output, piece.begin, sweeps.size,
                           [=](int64_t j) { return whole(j) * sweeps.leaves[j].scale; });
      } else {
        for (int64_t j = 0; j < sweeps.size; ++j) leaves[j] = whole(j);
      }
    });
    if constexpr (!kTranspose) {
      for_each_piece(plan_, helpers_, [&](const Piece& span, int64_t, int) {
        pack.write_classes(call_.dtype, call_.output, span, plan_.positions.data(), leaves_);
      });
    }
  }

 private:
  static HAFRAME_INLINE void sweep_down(const Sweeps<Real, L>& sweeps, V* sums, V above) {
    sweeps.template down<kTranspose>(sums, sums, above, [=](int64_t slot, V value) { sums[slot] = value; });
  }

  const TreeProductCall& call_;
  const Plan& plan_;
  int helpers_;
  V* leaves_;  // by position
  V* sums_;    // by slot
};

void tree_product(const TreeProductCall& call) {
  const int64_t classes = call.plan->classes;
  expect_writes(call.output, call.rows * classes * size_of(call.dtype));
  with_pack_shape(call.plan->depth, call.dtype, call.rows, [&](auto real, auto lanes) {
    using Real = decltype(real);
    if (call.transpose) {
      for_each_pack<TreeProduct<Real, lanes, true>, lanes>(call, call.rows, classes, call.threads);
    } else {
      for_each_pack<TreeProduct<Real, lanes, false>, lanes>(call, call.rows, classes, call.threads);
    }
  });
}
