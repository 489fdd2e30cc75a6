// The fused loss on a tree frame: three passes over a tile's pieces, with a sweep of the top between.
//
//   1. features: |x| and t     2. loss: exp(z), r and their sums     3. gradient
//
// A tile that fits the cache keeps its values from pass to pass. A longer one holds one piece at a
// time and repeats the earlier passes on it, which is cheaper than a round trip to memory.

constexpr size_t kKeptTileBytes = 4 << 20;  // of the features alone, for each thread on the tile

// What all tiles of one call share.
template <class Real>
struct TreeLossJob {
  const TreeLossCall& call;
  std::vector<Real> weights;   // by position, for probabilities
  std::vector<Real> smoothed;  // smoothing * w / K, by position
  double factor;               // of the gradient: 1, or the mean's
  double* tile_terms;          // [tiles, 2], unless each row's terms are written
};

template <class Real, int L, Target kTarget>
class TreeLoss {
 public:
  using V = Vec<Real, L>;
  using Step = PieceLoss<Real, L, kTarget>;
  using Sums = PieceSums<Real, L>;
  static constexpr bool kSoft = Step::kSoft;

  TreeLoss(const TreeLossJob<Real>& job, Arena& arena, int helpers)
      : job_(job),
        call_(job.call),
        plan_(*job.call.plan),
        walk_(plan_),
        helpers_(helpers),
        keeps_(L == 1 || plan_.classes * sizeof(V) <= kKeptTileBytes * helpers) {
    const size_t leaves = keeps_ ? plan_.classes : size_t(plan_.most_leaves) * helpers;
    features_ = take<V>(arena, leaves);
    values_ = take<V>(arena, leaves);
    grads_ = take<V>(arena, size_t(plan_.most_leaves) * helpers);
    slots_ = Slots<V>::from(
        arena, keeps_ ? plan_.total_slots : plan_.top.slots + size_t(plan_.most_slots) * helpers);
    ports_ = Slots<V>::from(arena, plan_.port_targets.size());
    sums_ = take<Sums>(arena, plan_.pieces.size());
    masses_ = take<V>(arena, kSoft ? plan_.classes : 0);
    logits_ = take<V>(arena, call_.logits ? plan_.classes : 0);
  }

  void run(int64_t index) {
    const Tile<Real, L> tile(index * L, call_.rows, plan_.classes);
    if constexpr (kSoft) {
      walk_.pieces(helpers_, [&](const Piece& span, size_t, int) {
        tile.load_classes(real_type(call_.dtype), call_.objective.probabilities, span.begin, span.end,
                          plan_.positions.data(), masses_);
      });
    }

    walk_.pieces(helpers_, [&](const Piece& piece, size_t at, int thread) {
      if (kSoft && call_.objective.weight) {
        for (int32_t position = piece.begin; position < piece.end; ++position)
          masses_[position] *= job_.weights[position];
      }
      const Step step = step_of(piece, thread);
      pass_features(tile, step, sums_[at]);
      walk_.ports(piece, [&](int32_t port, int32_t global, int32_t) {
        ports_.logit[global] = step.at.logit[port];
        if constexpr (kSoft) ports_.similar[global] = step.at.similar[port];
      });
    });
    join_features(tile);

    walk_.pieces(helpers_, [&](const Piece& piece, size_t at, int thread) {
      const Step step = step_of(piece, thread);
      pass_logits(tile, step, sums_[at]);
      step.pivots(rows_, [&](int l, int64_t leaf, int32_t slot) {
        pivot_logit_[l] = lane(step.values[leaf], l);
        if constexpr (kSoft) {
          const Real theta = step.node_at(slot).leaf_theta;
          pivot_similar_[l] = lane(step.at.similar[slot], l) +
                              lane(step.masses[leaf], l) * lane(rows_.inv_mass, l) * theta * theta;
        }
      });
      if (call_.logits) std::copy_n(step.values, piece.end - piece.begin, logits_ + piece.begin);
      pass_exps(step, sums_[at]);
      sums_[at].exps = V{};
      walk_.ports(piece, [&](int32_t port, int32_t global, int32_t) {
        sums_[at].exps += ports_.exps[global] = step.at.exps[port];
        ports_.rest[global] = step.at.rest[port];
      });
    });
    if (call_.logits) {
      walk_.pieces(helpers_, [&](const Piece& span, size_t, int) {
        tile.store_classes(call_.dtype, call_.logits, span.begin, span.end, plan_.positions.data(), logits_);
      });
    }
    join_loss(tile, index);
    if (!call_.grad) return;

    join_gradient();
    walk_.pieces(helpers_, [&](const Piece& piece, size_t at, int thread) {
      const Step step = step_of(piece, thread);
      if (!keeps_) pass_logits(tile, step, sums_[at]), pass_exps(step, sums_[at]);
      walk_.ports(piece,
                  [&](int32_t port, int32_t, int32_t target) { step.at.rest[port] = slots_.rest[target]; });
      V* grad = grads_ + size_t(plan_.most_leaves) * thread;
      step.gradient_down(rows_, sums_[at].rescale, grad);
      tile.store_signed(call_.dtype, call_.grad, piece.begin, piece.end, walk_.coefficients.signs.data(),
                        grad);
    });
    const size_t row_bytes = plan_.classes * size_of(call_.dtype);
    for (int l = 0; l < L; ++l) {  // 0 times a NaN feature would not be 0
      if (ignored_[l]) std::memset(static_cast<char*>(call_.grad) + tile.row(l) * row_bytes, 0, row_bytes);
    }
  }

 private:
  HAFRAME_INLINE Step step_of(const Piece& piece, int thread) const {
    const size_t leaf = keeps_ ? piece.begin : size_t(plan_.most_leaves) * thread;
    const size_t slot = keeps_ ? piece.first_slot : plan_.top.slots + size_t(plan_.most_slots) * thread;
    return {walk_,
            piece,
            slots_ + slot,
            features_ + leaf,
            values_ + leaf,
            kSoft ? masses_ + piece.begin : nullptr,
            Step::kSpread ? job_.smoothed.data() + piece.begin : nullptr,
            Real(1 - call_.objective.smoothing),
            Real(call_.objective.beta)};
  }

  void pass_features(const Tile<Real, L>& tile, const Step& step, Sums& sums) const {
    tile.load_signed(call_.dtype, call_.features, step.piece.begin, step.piece.end,
                     walk_.coefficients.signs.data(), step.features);
    std::fill_n(step.at.logit, step.piece.uppers, V{});
    if constexpr (kSoft) std::fill_n(step.at.similar, step.piece.uppers, V{});
    step.features_up(sums);
  }

  void pass_logits(const Tile<Real, L>& tile, const Step& step, Sums& sums) const {
    if (!keeps_) pass_features(tile, step, sums);
    walk_.ports(step.piece, [&](int32_t port, int32_t, int32_t target) {
      step.at.logit[port] = slots_.logit[target];
      step.at.similar[port] = slots_.similar[target];
    });
    step.logits_down(rows_, sums);
  }

  void pass_exps(const Step& step, const Sums& sums) const {
    step.take_exps(rows_, sums.top);
    std::fill_n(step.at.exps, step.piece.uppers, V{});
    std::fill_n(step.at.rest, step.piece.ports, V{});
    step.gradient_up();
  }

  // The top has no leaves, so it never touches the arrays of leaves.
  HAFRAME_INLINE Step top_step() const {
    return {walk_, plan_.top, slots_, features_, values_, masses_, job_.smoothed.data(), 0, 0};
  }

  // The sum over the pieces, compensated: there may be thousands.
  template <class Term>
  HAFRAME_INLINE V total(const Term& term) const {
    V sum = term(sums_[0]), lost{};
    for (size_t at = 1; at < plan_.pieces.size(); ++at) {
      const V next = term(sums_[at]) + lost, before = sum;
      sum += next;
      lost = next - (sum - before);
    }
    return sum;
  }

  HAFRAME_INLINE V total(V Sums::*field) const {
    return total([field](const Sums& sums) { return sums.*field; });
  }

  // Each row's pivot, mass and norm, and then a and S[y] on the top.
  void join_features(const Tile<Real, L>& tile) {
    const Objective& objective = call_.objective;
    if constexpr (kSoft) {
      V heaviest = sums_[0].heaviest;
      rows_.pivot = sums_[0].heaviest_at;
      for (size_t at = 1; at < plan_.pieces.size(); ++at) {
        rows_.pivot = sums_[at].heaviest > heaviest ? sums_[at].heaviest_at : rows_.pivot;
        heaviest = larger(sums_[at].heaviest, heaviest);
      }
      mass_ = total(&Sums::mass);
      pivot_mass_ = heaviest;
      rows_.inv_mass = mass_ == 0 ? V{} : 1 / mass_;
    } else {
      for (int l = 0; l < L; ++l) {
        const int64_t label = objective.labels[tile.row(l)];
        ignored_[l] = label == objective.ignore_index;
        set_lane(rows_.pivot, l, ignored_[l] ? 0 : plan_.positions[label]);
        set_lane(mass_, l,
                 ignored_[l]        ? 0
                 : objective.weight ? Real(get_real(call_.dtype, objective.weight, label))
                                    : 1);
      }
      pivot_mass_ = mass_;
    }
    rows_.inv_norm = inverse_norm<Real, L>(total(&Sums::squares));
    rows_.pull = Real(2 * objective.alpha) * mass_ * rows_.inv_norm;

    std::fill_n(slots_.logit, plan_.top.slots, V{});
    std::fill_n(slots_.similar, plan_.top.slots, V{});
    for (size_t port = 0; port < plan_.port_targets.size(); ++port) {
      slots_.logit[plan_.port_targets[port]] += ports_.logit[port];
      if constexpr (kSoft) slots_.similar[plan_.port_targets[port]] += ports_.similar[port];
    }
    top_step().features_up(top_sums_);
    slots_.logit[0] = slots_.similar[0] = V{};
    top_step().logits_down(rows_, top_sums_);
  }

  // Each row's loss, and the factors of its gradient.
  void join_loss(const Tile<Real, L>& tile, int64_t index) {
    const Real beta = Real(call_.objective.beta);
    const V pivot_logit = read<V>(pivot_logit_);
    V top = pivot_logit;
    for (size_t at = 0; at < plan_.pieces.size(); ++at) top = larger(top, sums_[at].top);
    for (size_t at = 0; at < plan_.pieces.size(); ++at)
      sums_[at].rescale = exp_negative<Real, L>(sums_[at].top - top);

    RowSums<V> row_sums{total([](const Sums& sums) { return sums.exps * sums.rescale; }),
                        {},
                        {},
                        pivot_mass_,
                        top - pivot_logit};
    if constexpr (Step::kSpread) {
      V smoothed;
      for (int l = 0; l < L; ++l) set_lane(smoothed, l, job_.smoothed[lane(rows_.pivot, l)]);
      row_sums.pivot_mass = pivot_mass_ * Real(1 - call_.objective.smoothing) + smoothed;
      row_sums.other_mass = total(&Sums::other_mass);
      row_sums.shortfall = total([&](const Sums& sums) { return sums.other_mass * top - sums.other_logits; });
    }
    const RowSoftmax<Real, L> softmax(row_sums);
    const V pivot_r = pivot_logit * rows_.inv_norm - (kSoft ? read<V>(pivot_similar_) : splat<V>(Real(1)));
    const V residuals = total(&Sums::residuals) + pivot_r * pivot_r;
    write_terms(tile, index, softmax.cross_entropy,
                mass_ * (kSoft ? residuals + total(&Sums::spread) + top_sums_.spread : residuals));

    // The length of the gradient's term along x.
    const V radial = rows_.pull * rows_.inv_norm * (total(&Sums::alignment) + pivot_r * pivot_logit);
    V gain = splat<V>(Real(job_.factor));
    if (call_.grad_scale) {
      // No entry of W exceeds 1, so no entry of W' g exceeds the sum of |g|.
      const V of_cosine = rows_.pull * square_root<Real, L>(Real(plan_.classes) * residuals);
      const V bound =
          magnitude(gain) * (magnitude(beta * softmax.grad_bound) + magnitude(of_cosine) + magnitude(radial));
      const auto scale = float16_scale<L>(convert<Vec<float, L>>(bound));
      for (int l = 0; l < L; ++l) call_.grad_scale[tile.row(l)] = lane(scale, l);
      gain /= convert<V>(scale);
    }
    rows_.gain = gain;
    rows_.per_exp = gain * beta * softmax.per_exp;
    rows_.pivot_grad = gain * (beta * softmax.pivot_grad + rows_.pull * pivot_r);
    rows_.shrink = gain * radial * rows_.inv_norm;
  }

  HAFRAME_INLINE void write_terms(const Tile<Real, L>& tile, int64_t index, V cross_entropies,
                                  V cosines) const {
    double tile_terms[2] = {};
    for (int l = 0; l < L && tile.row(l) == index * L + l; ++l) {
      const Real cross_entropy = ignored_[l] ? 0 : lane(cross_entropies, l),
                 cosine = ignored_[l] ? 0 : lane(cosines, l);
      tile_terms[0] += cross_entropy;
      tile_terms[1] += cosine;
      if (job_.tile_terms) continue;
      set_real(call_.dtype, call_.loss, tile.row(l),
               call_.objective.beta * cross_entropy + call_.objective.alpha * cosine);
      set_real(call_.dtype, call_.terms, tile.row(l), cross_entropy);
      set_real(call_.dtype, call_.terms, call_.rows + tile.row(l), cosine);
    }
    if (job_.tile_terms) std::copy_n(tile_terms, 2, job_.tile_terms + 2 * index);
  }

  // b on the top.
  void join_gradient() {
    std::fill_n(slots_.exps, plan_.top.slots, V{});
    std::fill_n(slots_.rest, plan_.top.slots, V{});
    for (size_t at = 0; at < plan_.pieces.size(); ++at) {
      walk_.ports(plan_.pieces[at], [&](int32_t, int32_t global, int32_t target) {
        slots_.exps[target] += ports_.exps[global] * sums_[at].rescale;
        slots_.rest[target] += ports_.rest[global];
      });
    }
    top_step().gradient_up();
    slots_.rest[0] = V{};
    top_step().gradient_down(rows_, splat<V>(Real(1)), grads_);
  }

  const TreeLossJob<Real>& job_;
  const TreeLossCall& call_;
  const Plan& plan_;
  Walker<Real> walk_;
  int helpers_;
  bool keeps_;

  V *features_, *values_, *grads_, *masses_, *logits_;
  Slots<V> slots_;  // the top first
  Slots<V> ports_;  // what the pieces send up
  Sums* sums_;

  RowState<Real, L> rows_{};
  V mass_{}, pivot_mass_{};
  Sums top_sums_{};
  Real pivot_logit_[L] = {}, pivot_similar_[L] = {};  // not vectors: each thread writes its own lanes
  bool ignored_[L] = {};
};

double mean_divisor(const TreeLossCall& call) {
  const Objective& objective = call.objective;
  if (!objective.labels) return double(call.rows);
  if (!objective.weight)
    return double(call.rows -
                  std::count(objective.labels, objective.labels + call.rows, objective.ignore_index));
  double divisor = 0;
  for (int64_t row = 0; row < call.rows; ++row) {
    if (objective.labels[row] != objective.ignore_index)
      divisor += get_real(call.dtype, objective.weight, objective.labels[row]);
  }
  return divisor;
}

template <class Real, int L>
void tree_loss_as(const TreeLossCall& call) {
  const Objective& objective = call.objective;
  const Plan& plan = *call.plan;
  const double divisor = call.reduction == Reduction::kMean ? mean_divisor(call) : 1;
  std::vector<double> tile_terms(call.reduction == Reduction::kNone ? 0 : (call.rows + L - 1) / L * 2);
  TreeLossJob<Real> job{
      call, {}, {}, divisor == 0 ? 0 : 1 / divisor, tile_terms.empty() ? nullptr : tile_terms.data()};

  if (objective.labels && objective.smoothing == 0) {
    for_each_tile<TreeLoss<Real, L, Target::kLabel>, L>(job, call.rows, plan.classes, call.threads);
  } else {
    const Real share = Real(objective.smoothing / plan.classes);
    job.smoothed.assign(plan.classes, share);
    if (objective.weight) {
      job.weights.resize(plan.classes);
      for (int32_t label = 0; label < plan.classes; ++label)
        job.weights[plan.positions[label]] = Real(get_real(call.dtype, objective.weight, label));
      for (int32_t position = 0; position < plan.classes; ++position)
        job.smoothed[position] *= job.weights[position];
    }
    if (objective.labels) {
      for_each_tile<TreeLoss<Real, L, Target::kSmoothed>, L>(job, call.rows, plan.classes, call.threads);
    } else {
      for_each_tile<TreeLoss<Real, L, Target::kProbabilities>, L>(job, call.rows, plan.classes, call.threads);
    }
  }

  if (call.reduction == Reduction::kNone) return;
  double terms[2] = {};
  for (size_t at = 0; at < tile_terms.size(); ++at) terms[at % 2] += tile_terms[at];
  for (int term = 0; term < 2; ++term) set_real(call.dtype, call.terms, term, terms[term] /= divisor);
  set_real(call.dtype, call.loss, 0, objective.beta * terms[0] + objective.alpha * terms[1]);
}

void tree_loss(const TreeLossCall& call) {
  const size_t bytes = call.rows * call.plan->classes * size_of(call.dtype);
  expect_writes(call.grad, bytes);
  expect_writes(call.logits, bytes);
  with_tile_shape(*call.plan, call.dtype, call.rows,
                  [&](auto real, auto lanes) { tree_loss_as<decltype(real), lanes>(call); });
}
