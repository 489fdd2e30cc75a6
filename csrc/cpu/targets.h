// What the rows of a pack are scored on.

// A row names the positions begin:end, which are none for an ignored row. A single one is its pivot: the
// label, or the likeliest class of a probability target. The pivot stays out of the softmax's sums.
template <class Real, int L>
class Targets {
 public:
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;

  Targets(const TreeLossCall& call, const std::vector<Real>& smoothed_tau, Arena& arena)
      : masses(call.objective.labels ? nullptr : arena.take<V>(call.plan->classes)),
        smoothed(smoothed_tau.empty() ? nullptr : smoothed_tau.data()),
        evenly(smoothed ? 0 : Real(call.objective.smoothing / call.plan->total_classes)),
        kept(Real(1 - call.objective.smoothing)),
        call_(call),
        likeliest_(arena.take<Likeliest>(call.objective.labels ? 0 : call.plan->pieces.size())) {}

  void read(const Pack<Real, L>& pack, int helpers) {
    masses ? read_probabilities(pack, helpers) : read_labels(pack);
  }

  IntLike<Real> begin[L], end[L];
  bool ignored[L] = {};
  Real pivot_mass[L];      // which is 0 for an ancestor label
  Real named_tau[L] = {};  // (1 - smoothing) * the weight or mass of all that the row names
  V* masses;               // of the other positions, or null for labels
  const Real* smoothed;    // smoothing * weight / K by position, or null without smoothing or class weights
  Real evenly;             // smoothing / K, where `smoothed` is null
  Real kept;               // 1 - smoothing

 private:
  struct Likeliest {
    V mass;
    Ints position;

    HAFRAME_INLINE void meet(V other, Ints at) {
      position = other > mass ? at : position, mass = larger(other, mass);
    }
  };

  HAFRAME_INLINE Real weight(int64_t label) const {
    return call_.objective.weight ? Real(get_real(call_.dtype, call_.objective.weight, label)) : 1;
  }

  void read_labels(const Pack<Real, L>& pack) {
    const Plan& plan = *call_.plan;
    for (int l = 0; l < L; ++l) {
      const int64_t* label = call_.objective.labels + pack.row(l) * (plan.parts ? 3 : 1);
      ignored[l] = *label == (plan.parts ? int64_t{kIgnored} : call_.objective.ignore_index);
      if (ignored[l]) {
        begin[l] = end[l] = 0, pivot_mass[l] = named_tau[l] = 0;
      } else if (plan.parts) {
        begin[l] = label[1], end[l] = label[2];
        pivot_mass[l] = *label == kClass && begin[l] < end[l] ? weight(begin[l]) : 0;
      } else if (*label < plan.classes) {
        begin[l] = plan.positions[*label], end[l] = begin[l] + 1;
        pivot_mass[l] = weight(*label), named_tau[l] = pivot_mass[l] * kept;
      } else {
        const int32_t* span = &plan.ancestor_spans[2 * (*label - plan.classes)];
        begin[l] = span[0], end[l] = span[1];
        pivot_mass[l] = 0, named_tau[l] = weight(*label) * kept;
      }
    }
  }

  void read_probabilities(const Pack<Real, L>& pack, int helpers) {
    const Plan& plan = *call_.plan;
    for_each_piece(plan, helpers, [&](const Piece& span, int64_t at, int) {
      Likeliest best{splat<V>(-kInfinity<Real>), {}};
      pack.read_columns(real_type(call_.dtype), call_.objective.probabilities, span.begin,
                        span.end - span.begin,
                        [&, out = masses, weighted = call_.objective.weight != nullptr,
                         positions = &plan.positions[span.begin]](int64_t j, V value) {
                          if (weighted) value *= weight(span.begin + j);
                          out[positions[j]] = value;
                          best.meet(value, splat<Ints>(IntLike<Real>(positions[j])));
                        });
      likeliest_[at] = best;
    });
    for (size_t at = 1; at < plan.pieces.size(); ++at)
      likeliest_[0].meet(likeliest_[at].mass, likeliest_[at].position);
    for (int l = 0; l < L; ++l) {
      begin[l] = lane(likeliest_[0].position, l), end[l] = begin[l] + 1;
      pivot_mass[l] = std::exchange(at_lane<Real>(masses[begin[l]], l), 0);
      named_tau[l] = pivot_mass[l] * kept;
    }
  }

  const TreeLossCall& call_;
  Likeliest* likeliest_;  // among each piece's span of labels
};

// The targets as one piece sees them, with its leaves counted from 0.
template <class Real, int L>
struct PieceTargets {
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;

  HAFRAME_INLINE PieceTargets(const Targets<Real, L>& all, const Sweeps<Real, L>& tree)
      : masses(all.masses ? all.masses + tree.begin : nullptr),
        smoothed(all.smoothed ? all.smoothed + tree.begin : nullptr),
        evenly(all.evenly),
        kept(all.kept) {
    const Ints begin = read<Ints>(all.begin) - int32_t(tree.begin),
               end = read<Ints>(all.end) - int32_t(tree.begin);
    const auto here = (begin < int32_t(tree.size)) & (end > 0);
    const auto single = end - begin == 1;
    span_begin = begin, span_end = single ? begin : end;
    pivot = (here & single) ? begin : splat<Ints>(-1);
    has_spans = any(here & (span_begin < span_end)), has_pivots = any(pivot >= 0);
    if (!has_mass()) return;
    write(leaf, pivot < 0 ? Ints{} : pivot);
    unrolled<L>([&](int l) { parent[l] = tree.leaves[leaf[l]].parent; });
    pivot_mass = pivot < 0 ? V{} : read<V>(all.pivot_mass);
    pivot_weight = from_runs<Real, L, 1>([&](int l) { return tree.leaves[leaf[l]].weight(); });
  }

  bool has_mass() const { return masses || has_pivots; }

  // The rows whose ancestor label names this leaf, and so all its siblings.
  HAFRAME_INLINE auto in_span(IntLike<Real> j) const { return (span_begin <= j) & (span_end > j); }

  // Each row's own entry of an array, where `at` is `leaf` or `parent`.
  static HAFRAME_INLINE V gather(const V* values, const IntLike<Real>* at) {
    return from_runs<Real, L, 1>([=](int l) { return lane(values[at[l]], l); });
  }

  static HAFRAME_INLINE void scatter(V* values, const IntLike<Real>* at, V value) {
    unrolled<L>([&](int l) { at_lane<Real>(values[at[l]], l) = lane(value, l); });
  }

  const V* masses;
  const Real* smoothed;
  Real evenly, kept;
  bool has_spans, has_pivots;
  Ints span_begin, span_end, pivot;  // which is -1 for a row that has none here
  // Set where the piece has mass. A row with no pivot here stands on the first leaf, with no mass.
  IntLike<Real> leaf[L], parent[L];
  V pivot_mass{}, pivot_weight{};
};
