// The fused loss on a tree frame: a pass that reads and sums up each piece, the step over the top,
// and a pass that writes the gradient. A shard stops at its parts, or starts from them.
//
// A tile that fits the cache keeps its values between the passes. A longer one holds one piece at a
// time and reads it again, which is cheaper than a round trip to memory.

constexpr size_t kKeptTileBytes = 2 << 20;  // of the features alone, for each thread on the tile

// What all tiles of one call share.
template <class Real>
struct TreeLossJob {
  const TreeLossCall& call;
  std::vector<Real> smoothed;  // as in `Targets`
  double factor;               // of the gradient: 1, or the mean's
  double* tile_terms;          // [tiles, 2], unless each row's terms are written
};

template <class Real, int L>
class TreeLoss {
 public:
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;
  static constexpr int H = std::min(L, kLanes<double>);  // the top takes a tile in runs of so many rows
  static constexpr size_t kPadding = Columns<Real, L>::kStep;
  using D = Vec<double, H>;

  TreeLoss(const TreeLossJob<Real>& job, Arena& arena, int helpers)
      : job_(job),
        call_(job.call),
        objective_(job.call.objective),
        plan_(*job.call.plan),
        helpers_(helpers),
        keeps_(call_.grad && (L == 1 || plan_.classes * sizeof(V) <= kKeptTileBytes * helpers)) {
    const size_t own_leaves = (plan_.most_leaves + kPadding) * helpers,
                 own_slots = size_t(plan_.most_slots) * helpers;
    const size_t leaves = keeps_ ? plan_.classes + kPadding * plan_.pieces.size() : own_leaves;
    const size_t slots = keeps_ ? plan_.tables<Real>().nodes.size() : own_slots;
    const auto take = [&](size_t count) { return arena.take<V>(count); };
    kept_ = {take(leaves), take(leaves), take(leaves), take(slots), take(slots)};
    spare_ = {take(own_leaves), take(own_leaves), take(own_slots), take(own_slots), take(own_slots)};
    for (Top<H>& top : tops_) top = Top<H>(plan_, arena);
    logits_ = call_.logits ? take(plan_.classes) : nullptr;
    targets_.masses = objective_.labels ? nullptr : take(plan_.classes);
    targets_.smoothed = job.smoothed.empty() ? nullptr : job.smoothed.data();
    targets_.kept = Real(1 - objective_.smoothing);
    likeliest_ = arena.take<Likeliest>(objective_.labels ? 0 : plan_.pieces.size());
  }

  void run(int64_t index) {
    const Tile<Real, L> tile(index * L, call_.rows, plan_.classes);
    objective_.labels ? read_labels(tile) : read_probabilities(tile);

    for_each_piece(plan_, helpers_, [&](const Piece& piece, int64_t at, int thread) {
      const PieceSums<V> sums =
          step(at, thread)
              .read(tile, call_.dtype, call_.features, true, logits_ ? logits_ + piece.begin : nullptr);
      unrolled<L / H>([&](int run) HAFRAME_LAMBDA {
        const auto wide = [run](const V& field)
                              HAFRAME_LAMBDA { return convert<D>(run_of<Real, H>(field, run * H)); };
        sums.widen(piece.end - piece.begin, wide, tops_[run].slots[plan_.top_slot(at)].summary);
      });
    });

    for (const Top<H>& top : tops_) top.up();
    plan_.parts ? exchange_parts(tile) : finish_rows(tile, index);
    if (!call_.grad && !logits_) return;
    for (const Top<H>& top : tops_) top.down();

    if (logits_) write_logits(tile);
    if (!call_.grad) return;
    for_each_piece(plan_, helpers_, [&](const Piece&, int64_t at, int thread) {
      const PieceLoss<Real, L> piece = step(at, thread);
      if (!keeps_) piece.read(tile, call_.dtype, call_.features, false, nullptr);
      piece.write(tile, call_.dtype, call_.grad, coefficients(at));
    });
    const size_t row_bytes = plan_.classes * size_of(call_.dtype);
    for (int l = 0; l < L; ++l) {  // 0 times a NaN feature would not be 0
      if (ignored_[l]) std::memset(static_cast<char*>(call_.grad) + tile.row(l) * row_bytes, 0, row_bytes);
    }
  }

 private:
  struct Likeliest {
    V mass;
    Ints position;

    HAFRAME_INLINE void meet(V other, Ints at) {
      position = other > mass ? at : position, mass = larger(other, mass);
    }
  };

  HAFRAME_INLINE PieceLoss<Real, L> step(int64_t at, int thread) const {
    const Piece& piece = plan_.pieces[at];
    const size_t leaf = (plan_.most_leaves + kPadding) * thread, slot = size_t(plan_.most_slots) * thread;
    return {
        plan_,
        piece,
        targets_,
        keeps_ ? kept_.from(piece.begin + kPadding * at, piece.first_slot) : kept_.from(leaf, slot),
        {spare_.z + leaf, spare_.s + leaf, spare_.sums + slot, spare_.second + slot, spare_.third + slot}};
  }

  HAFRAME_INLINE Coefficients<V> coefficients(int64_t piece) const {
    using Wide = Coefficients<D>;
    const auto narrow = [&, slot = plan_.top_slot(piece)](D Wide::* field) HAFRAME_LAMBDA {
      return from_runs<Real, L, H>([&](int first) HAFRAME_LAMBDA {
        return convert<Vec<Real, H>>(tops_[first / H].slots[slot].coefficients.*field);
      });
    };
    return {narrow(&Wide::others),   narrow(&Wide::named),  narrow(&Wide::of_z),
            narrow(&Wide::of_s),     narrow(&Wide::of_tau), narrow(&Wide::constant),
            narrow(&Wide::downward), narrow(&Wide::of_x),   narrow(&Wide::above)};
  }

  HAFRAME_INLINE double weight(int64_t label) const {
    return objective_.weight ? get_real(call_.dtype, objective_.weight, label) : 1;
  }

  void read_labels(const Tile<Real, L>& tile) {
    for (int l = 0; l < L; ++l) {
      int32_t &begin = targets_.begin[l], &end = targets_.end[l];
      if (plan_.parts) {
        const int64_t* label = objective_.labels + 3 * tile.row(l);
        ignored_[l] = label[0] == kIgnored;
        begin = int32_t(label[1]), end = ignored_[l] ? begin : int32_t(label[2]);
        targets_.pivot_mass[l] = Real(label[0] == kClass && begin < end ? weight(begin) : 0);
        continue;
      }
      const int64_t label = objective_.labels[tile.row(l)];
      ignored_[l] = label == objective_.ignore_index;
      const double mass = ignored_[l] ? 0 : weight(label);
      if (ignored_[l]) {
        begin = end = 0;
      } else if (label < plan_.classes) {
        begin = plan_.positions[label], end = begin + 1;
      } else {
        const int32_t* span = &plan_.ancestor_spans[2 * (label - plan_.classes)];
        begin = span[0], end = span[1];
      }
      targets_.pivot_mass[l] = Real(label < plan_.classes ? mass : 0);
      named_tau_[l] = mass * (1 - objective_.smoothing);
    }
  }

  void read_probabilities(const Tile<Real, L>& tile) {
    V* masses = targets_.masses;
    for_each_piece(plan_, helpers_, [&](const Piece& span, int64_t at, int) {
      Likeliest best{splat<V>(-kInfinity<Real>), {}};
      const int32_t* positions = &plan_.positions[span.begin];
      tile.read_columns(real_type(call_.dtype), objective_.probabilities, span.begin, span.end - span.begin,
                        [&](int64_t j, V value) HAFRAME_LAMBDA {
                          if (objective_.weight) value *= Real(weight(span.begin + j));
                          masses[positions[j]] = value;
                          best.meet(value, splat<Ints>(IntLike<Real>(positions[j])));
                        });
      likeliest_[at] = best;
    });
    for (size_t at = 1; at < plan_.pieces.size(); ++at)
      likeliest_[0].meet(likeliest_[at].mass, likeliest_[at].position);
    for (int l = 0; l < L; ++l) {
      const auto pivot = int32_t(lane(likeliest_[0].position, l));
      targets_.begin[l] = pivot, targets_.end[l] = pivot + 1;
      targets_.pivot_mass[l] = lane(masses[pivot], l);
      named_tau_[l] = targets_.pivot_mass[l] * (1 - objective_.smoothing);
      set_lane(masses[pivot], l, Real(0));
    }
  }

  // Each row's loss, and the root's coefficients.
  void finish_rows(const Tile<Real, L>& tile, int64_t index) const {
    double tile_terms[2] = {};
    for (int first = 0; first < L; first += H) {
      auto& root = tops_[first / H].slots[0];
      const RootLoss<H> loss(root.summary, read<D>(named_tau_ + first), objective_, plan_.classes,
                             job_.factor, call_.grad_scale != nullptr);
      root.coefficients = loss.coefficients;
      for (int l = 0; l < H && index * L + first + l < call_.rows; ++l) {
        const int64_t row = tile.row(first + l);
        const double cross_entropy = ignored_[first + l] ? 0 : lane(loss.cross_entropy, l);
        const double cosine = ignored_[first + l] ? 0 : lane(loss.cosine, l);
        if (call_.grad_scale) call_.grad_scale[row] = float(lane(loss.scale, l));
        tile_terms[0] += cross_entropy, tile_terms[1] += cosine;
        if (job_.tile_terms) continue;
        set_real(call_.dtype, call_.loss, row, objective_.beta * cross_entropy + objective_.alpha * cosine);
        set_real(call_.dtype, call_.terms, row, cross_entropy);
        set_real(call_.dtype, call_.terms, call_.rows + row, cosine);
      }
    }
    if (job_.tile_terms) std::copy_n(tile_terms, 2, job_.tile_terms + 2 * index);
  }

  void exchange_parts(const Tile<Real, L>& tile) const {
    for (int l = 0; l < L; ++l) {
      for (int64_t part = 0, at = tile.row(l) * plan_.parts; part < plan_.parts; ++part, ++at) {
        auto& slot = tops_[l / H].slots[1 + part];
        if (call_.summaries) {
          write_summary(slot.summary, l % H, !objective_.labels, named_tau_[l],
                        call_.summaries + at * kSummarySize);
        } else {
          read_coefficients(call_.coefficients + at * kCoefficientsSize, slot.summary, l % H,
                            !objective_.labels, named_tau_[l], slot.coefficients);
        }
      }
    }
  }

  void write_logits(const Tile<Real, L>& tile) const {
    for_each_piece(plan_, helpers_, [&](const Piece& piece, int64_t at, int) {
      const V above = coefficients(at).above;
      for (int32_t position = piece.begin; position < piece.end; ++position) logits_[position] += above;
    });
    for_each_piece(plan_, helpers_, [&](const Piece& span, int64_t, int) {
      tile.write_classes(call_.dtype, call_.logits, span, plan_.positions.data(), logits_);
    });
  }

  const TreeLossJob<Real>& job_;
  const TreeLossCall& call_;
  const Objective& objective_;
  const Plan& plan_;
  int helpers_;
  bool keeps_;

  Kept<V> kept_;
  Spare<V> spare_;
  Top<H> tops_[L / H];
  V* logits_;             // by position
  Likeliest* likeliest_;  // in each piece's span of labels
  Targets<Real, L> targets_;
  double named_tau_[L] = {};  // (1 - smoothing) * w * q of what each row names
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
      call, {}, divisor == 0 ? 0 : 1 / divisor, tile_terms.empty() ? nullptr : tile_terms.data()};
  if (!objective.labels || objective.smoothing != 0) {
    job.smoothed.assign(plan.classes, Real(objective.smoothing / plan.total_classes));
    for (int32_t label = 0; objective.weight && label < plan.classes; ++label)
      job.smoothed[plan.positions[label]] *= Real(get_real(call.dtype, objective.weight, label));
  }
  for_each_tile<TreeLoss<Real, L>, L>(job, call.rows, plan.classes, call.threads);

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
  with_tile_shape(call.plan->piece_depth, call.dtype, call.rows,
                  [&](auto real, auto lanes) { tree_loss_as<decltype(real), lanes>(call); });
}
