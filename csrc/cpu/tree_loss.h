// The fused loss on a tree frame: three passes over a tile's pieces, with a sweep of the top between.
//
//   1. features: |x| and t     2. loss: exp(z), r and their sums     3. gradient
//
// A tile that fits the cache keeps its values from pass to pass. A longer one holds one piece at a
// time and repeats the earlier passes on it, which is cheaper than a round trip to memory.

constexpr size_t kKeptTileBytes = 2 << 20;  // of the features alone

// What all tiles of one call share.
template <class Real>
struct TreeLossJob {
  const TreeLossCall& call;
  const Real* weight;          // by label, or null
  std::vector<Real> weights;   // by position, for probabilities
  std::vector<Real> smoothed;  // smoothing * w / K, by position
  double factor;               // of the gradient: 1, or the mean's
  double* tile_terms;          // [tiles, 2], unless each row's terms are written
};

template <class Real, int L, Target kTarget>
class TreeLoss {
 public:
  using V = Vec<Real, L>;
  using Wide = Vec<double, L>;
  using Step = PieceLoss<Real, L, kTarget>;
  using Sweeps = typename Step::Sweeps;
  using Sums = PieceSums<Real, L>;
  static constexpr bool kSoft = Step::kSoft;
  static constexpr DType kRealType = sizeof(Real) == 8 ? DType::kFloat64 : DType::kFloat32;

  TreeLoss(const TreeLossJob<Real>& job, Arena& arena, int helpers)
      : job_(job), call_(job.call), plan_(*job.call.plan), walk_(plan_), helpers_(helpers),
        keeps_(plan_.classes * sizeof(V) <= kKeptTileBytes * helpers) {
    const size_t leaves = keeps_ ? plan_.classes : size_t(plan_.most_leaves) * helpers;
    features_ = take<V>(arena, leaves);
    exps_ = take<V>(arena, leaves);
    slots_ = Slots<V>::from(arena, keeps_ ? plan_.total_slots : plan_.top.slots + size_t(plan_.most_slots) * helpers);
    ports_ = Slots<V>::from(arena, plan_.port_targets.size());
    sums_ = take<Sums>(arena, plan_.pieces.size());
    masses_ = take<V>(arena, kSoft ? plan_.classes : 0);
    logits_ = take<V>(arena, call_.logits ? plan_.classes : 0);
  }

  void run(int64_t index) {
    const Tile<Real, L> tile(index * L, call_.rows, plan_.classes);
    if constexpr (kSoft) {
      walk_.pieces(helpers_, [&](const Piece& span, size_t, int) {
        tile.load_classes(kRealType, call_.objective.probabilities, span.begin, span.end, plan_.positions.data(), masses_);
      });
    }

    walk_.pieces(helpers_, [&](const Piece& piece, size_t at, int thread) {
      if (kSoft && job_.weight) {
        for (int32_t position = piece.begin; position < piece.end; ++position) masses_[position] *= job_.weights[position];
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
      pass_loss(tile, step, sums_[at]);
      walk_.ports(piece, [&](int32_t port, int32_t global, int32_t) {
        ports_.exps[global] = step.at.exps[port];
        ports_.rest[global] = step.at.rest[port];
      });
      step.pivots(rows_, [&](int l, int64_t leaf, int32_t slot, Real theta) {
        pivot_logit_[l] = lane(step.features[leaf], l) * theta + lane(step.at.logit[slot], l);
        if constexpr (kSoft) {
          pivot_similar_[l] = lane(step.at.similar[slot], l) + lane(step.masses[leaf], l) * lane(rows_.inv_mass, l) * theta * theta;
        }
      });
      if (call_.logits) step.write_logits(logits_ + piece.begin);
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
      if (!keeps_) pass_loss(tile, step, sums_[at]);
      walk_.ports(piece, [&](int32_t port, int32_t, int32_t target) { step.at.rest[port] = slots_.rest[target]; });
      step.write_gradient(rows_, sums_[at].rescale);
      tile.store_signed(call_.dtype, call_.grad, piece.begin, piece.end, walk_.coefficients.signs.data(), step.exps);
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
    return {walk_, piece, slots_ + slot, features_ + leaf, exps_ + leaf,
            kSoft ? masses_ + piece.begin : nullptr, Step::kSpread ? job_.smoothed.data() + piece.begin : nullptr,
            Real(1 - call_.objective.smoothing), Real(call_.objective.beta)};
  }

  void pass_features(const Tile<Real, L>& tile, const Step& step, Sums& sums) const {
    tile.load_signed(call_.dtype, call_.features, step.piece.begin, step.piece.end, walk_.coefficients.signs.data(), step.features);
    step.sum_features(sums);
  }

  void pass_loss(const Tile<Real, L>& tile, const Step& step, Sums& sums) const {
    if (!keeps_) pass_features(tile, step, sums);
    walk_.ports(step.piece, [&](int32_t port, int32_t, int32_t target) {
      step.at.logit[port] = slots_.logit[target];
      step.at.similar[port] = slots_.similar[target];
    });
    step.sum_loss(rows_, sums);
  }

  HAFRAME_INLINE Wide total(V Sums::*field) const {
    Wide sum{};
    for (size_t at = 0; at < plan_.pieces.size(); ++at) sum += convert<Wide>(sums_[at].*field);
    return sum;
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
      mass_ = convert<V>(total(&Sums::mass));
      pivot_mass_ = heaviest;
      rows_.inv_mass = mass_ == 0 ? V{} : 1 / mass_;
    } else {
      for (int l = 0; l < L; ++l) {
        const int64_t label = objective.labels[tile.row(l)];
        ignored_[l] = label == objective.ignore_index;
        set_lane(rows_.pivot, l, ignored_[l] ? 0 : plan_.positions[label]);
        set_lane(mass_, l, ignored_[l] ? 0 : job_.weight ? job_.weight[label] : 1);
      }
      pivot_mass_ = mass_;
    }
    const Wide squares = total(&Sums::squares);
    for (int l = 0; l < L; ++l) set_lane(rows_.inv_norm, l, Real(inverse_norm(lane(squares, l))));
    rows_.pull = Real(2 * objective.alpha) * mass_ * rows_.inv_norm;

    std::fill_n(slots_.logit, plan_.top.slots, V{});
    std::fill_n(slots_.similar, plan_.top.slots, V{});
    for (size_t port = 0; port < plan_.port_targets.size(); ++port) {
      slots_.logit[plan_.port_targets[port]] += ports_.logit[port];
      if constexpr (kSoft) slots_.similar[plan_.port_targets[port]] += ports_.similar[port];
    }
    Sweeps::features_up(walk_, plan_.top, slots_);
    slots_.logit[0] = slots_.similar[0] = V{};
    Sweeps::template logits_down<false>(walk_, plan_.top, slots_, rows_, top_spread_);
  }

  // Each row's loss, and the factors of its gradient.
  void join_loss(const Tile<Real, L>& tile, int64_t index) {
    const Objective& objective = call_.objective;
    const V pivot_logit = read<V>(pivot_logit_);
    V top = pivot_logit;
    for (size_t at = 0; at < plan_.pieces.size(); ++at) top = larger(top, sums_[at].top);
    Wide others{}, shortfall{}, other_mass{};
    for (size_t at = 0; at < plan_.pieces.size(); ++at) {
      Sums& sums = sums_[at];
      sums.rescale = exp_negative<Real, L>(sums.top - top);
      others += convert<Wide>(sums.exps * sums.rescale);
      if constexpr (Step::kSpread) {
        shortfall += convert<Wide>(sums.shortfall + sums.other_mass * (top - sums.top));
        other_mass += convert<Wide>(sums.other_mass);
      }
    }
    const V pivot_exp = exp_negative<Real, L>(pivot_logit - top);
    const V pivot_r = pivot_logit * rows_.inv_norm - (kSoft ? read<V>(pivot_similar_) : splat<V>(Real(1)));
    const Wide residuals = total(&Sums::residuals) + convert<Wide>(pivot_r * pivot_r);
    const Wide alignment = total(&Sums::alignment) + convert<Wide>(pivot_r * pivot_logit);
    const Wide spread = kSoft ? total(&Sums::spread) + convert<Wide>(top_spread_) : Wide{};

    double tile_terms[2] = {};
    for (int l = 0; l < L; ++l) {
      double tau = lane(pivot_mass_, l);
      if constexpr (Step::kSpread) tau = tau * (1 - objective.smoothing) + job_.smoothed[lane(rows_.pivot, l)];
      const RowSoftmax softmax({lane(others, l), lane(pivot_exp, l), lane(other_mass, l), tau,
                                lane(shortfall, l) + tau * (lane(top, l) - pivot_logit_[l])});
      const double cross_entropy = ignored_[l] ? 0 : softmax.cross_entropy;
      const double cosine = ignored_[l] ? 0 : lane(mass_, l) * (lane(residuals, l) + lane(spread, l));
      const int64_t row = tile.row(l);
      if (!job_.tile_terms) {
        static_cast<Real*>(call_.loss)[row] = Real(objective.beta * cross_entropy + objective.alpha * cosine);
        static_cast<Real*>(call_.terms)[row] = Real(cross_entropy);
        static_cast<Real*>(call_.terms)[call_.rows + row] = Real(cosine);
      } else if (row == index * L + l) {
        tile_terms[0] += cross_entropy;
        tile_terms[1] += cosine;
      }

      const double pull = lane(rows_.pull, l), inv_norm = lane(rows_.inv_norm, l);
      const double radial = pull * inv_norm * lane(alignment, l);  // the length of the term along x
      double gain = job_.factor;
      if (call_.grad_scale) {
        // No entry of W exceeds 1, so no entry of W' g exceeds the sum of |g|.
        const double bound = objective.beta * softmax.grad_bound + std::abs(pull) * std::sqrt(plan_.classes * lane(residuals, l)) + std::abs(radial);
        const double scale = ignored_[l] ? 1 : float16_scale(std::abs(gain * bound));
        call_.grad_scale[row] = float(scale);
        gain /= scale;
      }
      set_lane(rows_.gain, l, Real(gain));
      set_lane(rows_.per_exp, l, Real(gain * objective.beta * softmax.per_exp));
      set_lane(rows_.pivot_grad, l, Real(gain * (objective.beta * softmax.pivot_grad + pull * lane(pivot_r, l))));
      set_lane(rows_.shrink, l, Real(gain * radial * inv_norm));
    }
    if (job_.tile_terms) std::copy_n(tile_terms, 2, job_.tile_terms + 2 * index);
  }

  // The power of two that brings `bound` just under 2^15.
  static double float16_scale(double bound) {
    int exponent = 0;
    if (std::isfinite(bound)) std::frexp(bound, &exponent);
    return std::ldexp(1.0, std::clamp(exponent - 15, -100, 100));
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
    Sweeps::gradient_up(walk_, plan_.top, slots_);
    slots_.rest[0] = V{};
    Sweeps::gradient_down(walk_, plan_.top, slots_, rows_, rows_.per_exp);
  }

  const TreeLossJob<Real>& job_;
  const TreeLossCall& call_;
  const Plan& plan_;
  Walker<Real> walk_;
  int helpers_;
  bool keeps_;

  V *features_, *exps_, *masses_, *logits_;
  Slots<V> slots_;  // the top first
  Slots<V> ports_;  // what the pieces send up
  Sums* sums_;

  RowState<Real, L> rows_{};
  V mass_{}, pivot_mass_{}, top_spread_{};
  Real pivot_logit_[L] = {}, pivot_similar_[L] = {};  // not vectors: each thread writes its own lanes
  bool ignored_[L] = {};
};

template <class Real>
double mean_divisor(const TreeLossCall& call) {
  const Objective& objective = call.objective;
  if (!objective.labels) return double(call.rows);
  const Real* weight = static_cast<const Real*>(objective.weight);
  if (!weight) return double(call.rows - std::count(objective.labels, objective.labels + call.rows, objective.ignore_index));
  double divisor = 0;
  for (int64_t row = 0; row < call.rows; ++row) {
    if (objective.labels[row] != objective.ignore_index) divisor += weight[objective.labels[row]];
  }
  return divisor;
}

template <class Real, int L>
void tree_loss_as(const TreeLossCall& call) {
  const Objective& objective = call.objective;
  const Plan& plan = *call.plan;
  const double divisor = call.reduction == Reduction::kMean ? mean_divisor<Real>(call) : 1;
  std::vector<double> tile_terms(call.reduction == Reduction::kNone ? 0 : (call.rows + L - 1) / L * 2);
  TreeLossJob<Real> job{call, static_cast<const Real*>(objective.weight), {}, {}, divisor == 0 ? 0 : 1 / divisor,
                        tile_terms.empty() ? nullptr : tile_terms.data()};

  if (objective.labels && objective.smoothing == 0) {
    for_each_tile<TreeLoss<Real, L, Target::kLabel>, L>(job, call.rows, plan.classes, call.threads);
  } else {
    const Real share = Real(objective.smoothing / plan.classes);
    job.smoothed.assign(plan.classes, share);
    if (job.weight) {
      job.weights.resize(plan.classes);
      for (int32_t label = 0; label < plan.classes; ++label) job.weights[plan.positions[label]] = job.weight[label];
      for (int32_t position = 0; position < plan.classes; ++position) job.smoothed[position] *= job.weights[position];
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
  for (int term = 0; term < 2; ++term) static_cast<Real*>(call.terms)[term] = Real(terms[term] /= divisor);
  *static_cast<Real*>(call.loss) = Real(objective.beta * terms[0] + objective.alpha * terms[1]);
}

void tree_loss(const TreeLossCall& call) {
  const size_t bytes = call.rows * call.plan->classes * size_of(call.dtype);
  expect_writes(call.grad, bytes);
  expect_writes(call.logits, bytes);
  with_tile_shape(call.dtype, call.rows, [&](auto real, auto lanes) { tree_loss_as<decltype(real), lanes>(call); });
}
