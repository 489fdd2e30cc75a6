// The pass that reads: it sums up each group, then each node, and then each piece.
//
// A subtree's squares of w are kept about its mean. Those of all slots then simply add up, each thread
// keeping its own sum, and nothing cancels. Exponentials are kept as logarithms, so no logit is too large.
#pragma once

#include "targets.cuh"

namespace haframe {

constexpr float kNoLog = -1e30f;  // of an empty sum. Unlike minus infinity, it can be subtracted from itself

constexpr float kLn2Squared = kLn2 * kLn2;

// log2(sum(2^value)), in one pass.
struct LogSum {
  float largest, sum;
  HF_DEVICE void add(float value) {
    const float gap = value - largest, small = fast_exp2(-fabsf(gap));
    sum = gap > 0 ? fmaf(sum, small, 1.0f) : sum + small;
    largest = fmaxf(largest, value);
  }
  HF_DEVICE float log() const { return largest + fast_log2(sum); }
};

// What only a tile as a whole keeps. It goes into the summary of its first piece.
struct Totals {
  Moments moments;
  double norm_squared, tau_z;
};

template <class T, int R, bool Soft>
struct ReadPass {
  using View = TileView<T, R>;

  const Arguments& args;
  const View& view;
  const Targets<T, R, Soft> targets{args, view};
  Floats<2 * R> sums{};  // this thread's sum(x^2) of each row, and then its squares of w
  double tau_z = 0;

  // Returns whether one of this thread's groups has a logarithm beyond kLargeLog.
  HF_DEVICE bool read_groups() {
    bool met_large = false;
    Span spans[R];
    HF_EACH_ROW(r) spans[r] = targets.span(r);
    view.each_group(args.tables.rising_groups, [&](const RisingGroup& group, int slot, unsigned index) {
      const auto leaves = [&] { return Leaves(load_table(args.tables.groups + index), slot, index); };
      // All is in powers of two, and counts from the first leaf: its deviation is 0 and its term 1. The
      // second leaf starts the sums. A leaf that is alone stands in for it, and adds no term.
      const float slope = group.slope, count = group.range.count();
      const bool alone = group.range.count() == 1;
      const Floats<R> second = view.column(min(group.range.begin() + 1, group.range.end() - 1)).get();
      Floats<R> first = view.column(group.range.begin()).get(), sum, squares, terms, means, logs;
      HF_EACH_ROW(r) {
        first[r] *= slope;
        const float d = fmaf(slope, second[r], -first[r]);
        sum[r] = d, squares[r] = d * d, terms[r] = fmaf(alone ? 0.0f : 1.0f, fast_exp2(d), 1.0f);
      }
      view.template each_column<2>(group.range, [&](const typename View::Column& column) {
        const Floats<R> s = column.get();
        HF_EACH_ROW(r) {
          const float d = fmaf(slope, s[r], -first[r]);
          sum[r] += d, squares[r] = fmaf(d, d, squares[r]), terms[r] += fast_exp2(d);
        }
      });
      const float inv_count = fast_reciprocal(count), to_square = reciprocal(slope * slope);
      bool careful[R];
      HF_EACH_ROW(r) {
        const float step = sum[r] * inv_count, mean = first[r] + step;
        const float centred = fmaf(-step, sum[r], squares[r]);
        sums[r] = fmaf(to_square, fmaf(count * mean, mean, centred), sums[r]);
        means[r] = group.to_mean * mean;
        logs[r] = fmaf(group.shift, means[r], first[r] + fast_log2(terms[r]));
        const bool named = holds(group.range, spans[r]);
        const bool plain = Soft ? targets.sum_group(leaves(), means[r], tau_z).mass == 0 : !named;
        if (plain) sums[R + r] = fmaf(kLn2Squared, centred, sums[R + r]);
        careful[r] = named | (fabsf(logs[r]) > kLargeLog);
      }
      view.slots(kMeans, slot) = means, view.slots(kLogs, slot) = logs;
      each_chosen(careful, [&](int r) { met_large |= read_carefully(leaves(), r); });
    });
    return met_large;
  }

  HF_DEVICE void read_nodes() {
    const int group_slots = view.tile().group_slots;
    Span spans[R];

    HF_EACH_ROW(r) spans[r] = targets.span(r);

    view.sweep_up([&](const RisingNode& node, Place place) {
      const int slot = place.slot;
      // Deviations count from the first child, which is the largest. Terms that leave the range of
      // float32 give a large logarithm, and are then added up again.
      const Edge largest = view.edge(node, 0);
      const Floats<R> first = view.slots(kMeans, largest.slot()),
                      first_log = view.slots(kLogs, largest.slot());
      Floats<R> t = first, sum{}, squares{}, terms, own_logs, logs, means;
      if (largest.slot() < group_slots) t = view.slots(kUpward, largest.slot());
      HF_EACH_ROW(r) t[r] *= largest.factor, terms[r] = fast_exp2(first_log[r]);
      view.template each_edge<1>(node, [&](const Edge& edge) {
        Floats<R> value = view.slots(kMeans, edge.slot());
        const Floats<R> log = view.slots(kLogs, edge.slot());
        HF_EACH_ROW(r) {
          const float d = value[r] - first[r], all = edge.count() * d;
          sum[r] += all, squares[r] = fmaf(all, d, squares[r]), terms[r] += fast_exp2(log[r]);
        }
        if (edge.slot() < group_slots) value = view.slots(kUpward, edge.slot());
        HF_EACH_ROW(r) t[r] = fmaf(edge.factor, value[r], t[r]);
      });
      bool careful[R];
      HF_EACH_ROW(r) {
        const float step = sum[r] * node.inv_count, p = node.theta * t[r];
        means[r] = first[r] + step + p;
        own_logs[r] = fast_log2(terms[r]);
        logs[r] = fmaf(p, kLog2E, own_logs[r]);
        const bool named = holds(node.range, spans[r]);
        if (Soft ? targets.sum_node(node, place, p, tau_z).mass == 0 : !named) {
          sums[R + r] += fmaf(-step, sum[r], squares[r]);
        }
        careful[r] = named | (fabsf(own_logs[r]) > kLargeLog);
      }
      view.slots(kMeans, slot) = means, view.slots(kLogs, slot) = logs;
      view.slots(kUpward, slot) = t, view.slots(kOwnLogs, slot) = own_logs;
      each_chosen(careful, [&](int r) { read_carefully(node, place, r); });
    });
  }

  // Ends with a barrier's effect. Thread r < R gets row r's totals, which kWrite has no use for.
  HF_DEVICE Totals add_up() const {
    Totals totals{};
    if (args.step != kWrite) warp_reduce(sums, header().of_warp[warp()], Add());
    __syncthreads();  // every slot is done, and every warp has left its sums
    if (args.step == kWrite || (!Soft && warp() > 0)) return totals;

    const int r = thread() % R, team = Soft ? threads() : kWarp;
    const int candidates = Soft ? view.tile().nodes + view.tile().groups : (view.tile().levels + 1) * R;
#pragma unroll 1
    for (int i = thread(); i < candidates; i += team) {
      if constexpr (Soft) {
        const int group = i - view.tile().nodes;
        const int slot = group < 0 ? view.node_slot(i) : view.group_slot(group);
        if (targets.soft(slot).mass != 0)
          targets.add_moments(slot, -1, targets.soft(slot), r, totals.moments);
      } else if (const PathStep step = targets.paths()[i]; step.slot >= 0) {
        targets.add_moments(step.slot, step.child, {view.state(r).label.mass, step.s}, r, totals.moments);
      }
    }
#pragma unroll 1
    for (int w = thread() / R; w < warps(); w += team / R) {
      totals.norm_squared += header().of_warp[w][r], totals.moments.zz += header().of_warp[w][R + r];
    }
    const auto over_team = [](double& value) {
      value = Soft ? block_reduce(value, Add()) : lane_reduce<R>(value, Add());
    };
    over_team(totals.norm_squared);
    over_team(totals.moments.zz), over_team(totals.moments.zs), over_team(totals.moments.ss);
    if (Soft) over_team(totals.tau_z = tau_z);
    if (!Soft) __syncwarp();  // the pieces' slots are overwritten next
    return totals;
  }

  HF_DEVICE Summary summarize(int slot, int r, const Totals& totals) const {
    const RowState& state = view.state(r);
    const Range range = view.rising(slot).range;
    const auto natural = [](float log) { return log <= kNoLog ? kLogOfZero : kLn2 * log; };
    const double count = range.count(), mean = view.one(kMeans, slot, r);
    const double log = natural(view.one(kLogs, slot, r));

    Summary sum{view.one(kUpward, slot, r), totals.norm_squared, log, kLogOfZero, count * mean};
    Target target{};
    if (holds(range, state.label.span)) {
      sum.log_named = natural(state.named_log), target = {state.label.mass, state.path_s, 0.0f};
    } else if (covers(state.label.span, range)) {
      sum.log_named = log, sum.log_others = kLogOfZero;
    }
    if (Soft) target = targets.soft(slot);
    sum.mass = target.mass, sum.s = target.s;
    sum.zz = totals.moments.zz + mean * sum.z;
    sum.zs = totals.moments.zs + mean * sum.s;
    sum.ss = totals.moments.ss + sum.s * sum.s * reciprocal(count);
    sum.tau = Soft ? target.tau : args.floor * count;
    sum.tau_z = Soft ? totals.tau_z : args.floor * sum.z;
    return sum;
  }

 private:
  // Seldom is any row chosen, so this costs one branch, and its code stands once for all rows.
  template <class Visit>
  static HF_DEVICE void each_chosen(const bool (&chosen)[R], Visit visit) {
    bool any = false;
    HF_EACH_ROW(r) any |= chosen[r];
    if (!any) return;
    unsigned rows = 0;
    HF_EACH_ROW(r) rows |= chosen[r] << r;
#pragma unroll 1
    for (; rows; rows &= rows - 1) visit(__ffs(rows) - 1);
  }

  // For a group that holds the named leaves, or whose terms must count from the largest.
  HF_DEVICE bool read_carefully(const Leaves& group, int r) const {
    RowState& state = view.state(r);
    const float mean = view.one(kMeans, group.slot, r);
    const int named = targets.named_leaf(r);
    LogSum terms{kNoLog, 1.0f};
#pragma unroll 1
    for (int j = group.range.begin(); j < group.range.end(); ++j) {
      const float w = group.exponent(group.theta * kLog2E * view.element(j, r).get()[0], mean);
      if (j == named) {
        state.named_log = w;
      } else {
        terms.add(w);
      }
    }
    float log = terms.log();
    const bool large = log > kNoLog && fabsf(log) > kLargeLog;
    if (holds(group.range, state.label.span)) {
      state.named_group = group.slot;
      if (named < 0) state.named_log = state.group_log = log, log = kNoLog;
      if (!Soft) targets.extend_path(group.place(), r, group.range, targets.weights(group));
    }
    view.one(kLogs, group.slot, r) = log;
    return large;
  }

  // The same for a node.
  HF_DEVICE void read_carefully(const RisingNode& node, Place place, int r) const {
    const int slot = place.slot;
    RowState& state = view.state(r);
    const float p = node.theta * view.one(kUpward, slot, r);
    float& own_log = view.one(kOwnLogs, slot, r);
    if (fabsf(own_log) > kLargeLog) {
      LogSum terms{kNoLog, 1.0f};
      view.each_edge(node, [&](const Edge& edge) { terms.add(view.one(kLogs, edge.slot(), r)); });
      own_log = terms.log();
      view.one(kLogs, slot, r) = fmaf(p, kLog2E, own_log);
    }
    if (!holds(node.range, state.label.span)) return;
    if (covers(state.label.span, node.range)) {
      if (own_log > kNoLog) state.named_log = own_log;  // or else its only child was named
      view.one(kLogs, slot, r) = kNoLog;
    }
    state.named_log = fmaf(p, kLog2E, state.named_log);
    if (!Soft) targets.extend_path(place, r, node.range, {targets.weight(place.index), 0});
  }
};

}  // namespace haframe
