// The fused loss on a tree frame: a pass that reads and sums up each piece, the step over the top,
// and a pass that writes the gradient. A shard stops at its parts, or starts from them.
//
// Between the passes a pack keeps four values for each inner node, and a short one its exponentials too. With
// too many nodes for that, it holds one piece at a time, and repeats the pass that reads.

constexpr size_t kKeptPackBytes = 12 << 20;  // for each thread on the pack
constexpr size_t kKeptExpBytes = 384 << 10;  // beyond the cache, exp is cheaper than memory

// What all packs of one call share.
template <class Real>
struct TreeLossJob {
  const TreeLossCall& call;
  std::vector<Real> smoothed;  // as in `Targets`
  double factor;               // of the gradient: 1, or the mean's
  double* pack_terms;          // [packs, 2], unless each row's terms are written
};

template <class Real, int L>
class TreeLoss {
 public:
  using V = Vec<Real, L>;

  TreeLoss(const TreeLossJob<Real>& job, Arena& arena, int helpers)
      : job_(job),
        call_(job.call),
        plan_(*job.call.plan),
        helpers_(helpers),
        keeps_(call_.grad && 4 * sizeof(V) * plan_.tables<Real>().nodes.size() <= kKeptPackBytes * helpers),
        targets_(call_, job.smoothed, arena),
        top_(plan_, arena) {
    const size_t slots = keeps_ ? plan_.tables<Real>().nodes.size() : size_t(plan_.most_slots) * helpers;
    const auto take = [&](size_t count) { return arena.take<V>(count); };
    kept_ = {take(slots),
             take(slots),
             take(slots),
             take(slots),
             arena.take<Shifts<V>>(plan_.pieces.size()),
             keeps_ && plan_.classes * sizeof(V) <= kKeptExpBytes ? take(plan_.classes) : nullptr};
    w_ = take(size_t(plan_.most_leaves) * helpers);
    spare_ = take(size_t{3} * plan_.most_slots * helpers);
    logits_ = call_.logits ? take(plan_.classes) : nullptr;
  }

  HAFRAME_WHOLE void run(int64_t index) {
    const Pack<Real, L> pack(index * L, call_.rows, plan_.classes);
    targets_.read(pack, helpers_);

    for_each_piece(plan_, helpers_, [&](const Piece& piece, int64_t at, int thread) {
      const Sweeps<Real, L> tree(plan_, piece);
      const PieceTargets<Real, L> targets(targets_, tree);
      PieceRead<Real, L> pass(tree, targets, kept(at, thread), w(thread), spare(thread));
      const PieceSums<V>& sums = pass.run(pack, call_.dtype, call_.features);
      unrolled<Top<Real, L>::kRuns>([&](int run) {
        sums.widen(
            piece.end - piece.begin, [&](const V& field) { return top_.wide(field, run); },
            top_.slot(plan_.top_slot(at), run).summary);
      });
      for (int64_t j = 0; logits_ && j < piece.end - piece.begin; ++j)
        logits_[piece.begin + j] = pass.deviation(j) + sums.z_mean;
    });

    top_.up();
    plan_.parts ? exchange_parts(pack) : finish_rows(pack, index);
    if (!call_.grad && !logits_) return;
    top_.down();

    if (logits_) write_logits(pack);
    if (!call_.grad) return;
    for_each_piece(plan_, helpers_, [&](const Piece& piece, int64_t at, int thread) {
      const Sweeps<Real, L> tree(plan_, piece);
      const PieceTargets<Real, L> targets(targets_, tree);
      if (!keeps_)
        PieceRead<Real, L>(tree, targets, kept(at, thread), w(thread), spare(thread))
            .run(pack, call_.dtype, call_.features);
      write_piece(tree, targets, kept(at, thread), spare(thread), top_.coefficients(at), pack, call_.dtype,
                  call_.features, call_.grad);
    });
    const size_t row_bytes = plan_.classes * size_of(call_.dtype);
    for (int l = 0; l < L; ++l) {  // 0 times a NaN feature would not be 0
      if (targets_.ignored[l])
        std::memset(static_cast<char*>(call_.grad) + pack.row(l) * row_bytes, 0, row_bytes);
    }
  }

 private:
  HAFRAME_INLINE Kept<V> kept(size_t piece, size_t thread) const {
    return kept_.from(keeps_ ? plan_.pieces[piece].first_slot : plan_.most_slots * thread, piece,
                      plan_.pieces[piece].begin);
  }

  HAFRAME_INLINE V* w(size_t thread) const { return w_ + thread * plan_.most_leaves; }
  HAFRAME_INLINE V* spare(size_t thread) const { return spare_ + 3 * thread * plan_.most_slots; }

  void finish_rows(const Pack<Real, L>& pack, int64_t index) const {
    const Objective& objective = call_.objective;
    const auto loss =
        top_.finish(read<V>(targets_.named_tau), objective, Real(job_.factor), call_.grad_scale != nullptr);
    double pack_terms[2] = {};
    for (int l = 0; l < L && index * L + l < call_.rows; ++l) {
      const double cross_entropy = targets_.ignored[l] ? 0 : lane(loss.cross_entropy, l);
      const double cosine = targets_.ignored[l] ? 0 : lane(loss.cosine, l);
      if (call_.grad_scale) call_.grad_scale[pack.row(l)] = float(lane(loss.scale, l));
      pack_terms[0] += cross_entropy, pack_terms[1] += cosine;
      if (job_.pack_terms) continue;
      set_real(call_.dtype, call_.loss, pack.row(l),
               objective.beta * cross_entropy + objective.alpha * cosine);
      set_real(call_.dtype, call_.terms, pack.row(l), cross_entropy);
      set_real(call_.dtype, call_.terms, call_.rows + pack.row(l), cosine);
    }
    if (job_.pack_terms) std::copy_n(pack_terms, 2, job_.pack_terms + 2 * index);
  }

  void exchange_parts(const Pack<Real, L>& pack) const {
    constexpr int H = Top<Real, L>::H;
    const bool probabilities = targets_.masses != nullptr;
    for (int l = 0; l < L; ++l) {
      for (int64_t part = 0, at = pack.row(l) * plan_.parts; part < plan_.parts; ++part, ++at) {
        auto& slot = top_.slot(1 + part, l / H);
        if (call_.summaries) {
          call_.summaries[at] = part_summary(slot.summary, l % H, probabilities, targets_.named_tau[l]);
        } else {
          read_coefficients(call_.coefficients[at], slot.summary, l % H, probabilities, targets_.named_tau[l],
                            slot.coefficients);
        }
      }
    }
  }

  void write_logits(const Pack<Real, L>& pack) const {
    for_each_piece(plan_, helpers_, [&](const Piece& piece, int64_t at, int) {
      const V above = top_.coefficients(at).above;
      for (int32_t position = piece.begin; position < piece.end; ++position) logits_[position] += above;
    });
    for_each_piece(plan_, helpers_, [&](const Piece& span, int64_t, int) {
      pack.write_classes(call_.dtype, call_.logits, span, plan_.positions.data(), logits_);
    });
  }

  const TreeLossJob<Real>& job_;
  const TreeLossCall& call_;
  const Plan& plan_;
  int helpers_;
  bool keeps_;
  Targets<Real, L> targets_;
  Top<Real, L> top_;
  Kept<V> kept_;
  V *w_, *spare_, *logits_;  // the logits by position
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
  std::vector<double> pack_terms(call.reduction == Reduction::kNone ? 0 : (call.rows + L - 1) / L * 2);
  TreeLossJob<Real> job{
      call, {}, divisor == 0 ? 0 : 1 / divisor, pack_terms.empty() ? nullptr : pack_terms.data()};
  if (objective.smoothing != 0 && objective.weight) {
    job.smoothed.assign(plan.classes, Real(objective.smoothing / plan.total_classes));
    for (int32_t label = 0; label < plan.classes; ++label)
      job.smoothed[plan.positions[label]] *= Real(get_real(call.dtype, objective.weight, label));
  }
  for_each_pack<TreeLoss<Real, L>, L>(job, call.rows, plan.classes, call.threads);

  if (call.reduction == Reduction::kNone) return;
  double terms[2] = {};
  for (size_t at = 0; at < pack_terms.size(); ++at) terms[at % 2] += pack_terms[at];
  for (int term = 0; term < 2; ++term) set_real(call.dtype, call.terms, term, terms[term] /= divisor);
  set_real(call.dtype, call.loss, 0, objective.beta * terms[0] + objective.alpha * terms[1]);
}

void tree_loss(const TreeLossCall& call) {
  const Plan& plan = *call.plan;
  const int64_t ancestors = call.objective.partial_labels ? plan.ancestor_spans.size() / 2 : 0;
  if (!plan.parts) call.objective.check_labels(call.rows, plan.classes + ancestors);
  const size_t bytes = call.rows * plan.classes * size_of(call.dtype);
  expect_writes(call.grad, bytes);
  expect_writes(call.logits, bytes);
  with_pack_shape(plan.piece_depth, call.dtype, call.rows,
                  [&](auto real, auto lanes) { tree_loss_as<decltype(real), lanes>(call); });
}
