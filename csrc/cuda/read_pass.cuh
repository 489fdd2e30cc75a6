// The pass that reads: it sums up each group, then each node, and then each piece.
//
// A subtree's squares of w are kept about its mean. Those of all slots then simply add up, each thread
// keeping its own sum, and nothing cancels. Exponentials are kept as logarithms, so no logit is too large.
#pragma once

#include "targets.cuh"

namespace haframe {

constexpr float kLn2Squared = kLn2 * kLn2;

// sum(2^(slope (value - largest))), in one pass.
struct Terms {
  float slope, largest = kNoLog, sum = 0;
  HF_DEVICE void add(float value) {
    const float gap = slope * (value - largest), small = fast_exp2(-fabsf(gap));
    sum = gap > 0 ? fmaf(sum, small, 1.0f) : sum + small;
    largest = fmaxf(largest, value);
  }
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
      // All is in powers of two, and counts from the first leaf: its deviation is 0 and its term 1. The
      // second leaf starts the sums. A leaf that is alone stands in for it, and adds no term.
      const float slope = group.slope;
      const bool alone = group.range.count() == 1;
      const auto* columns = &view.column(group.range.begin());
      const Floats<R> second = (alone ? columns : columns + 1)->get();
      Floats<R> first = columns->get(), sum, squares, terms, means, logs;
      HF_EACH_ROW(r) {
        sums[r] = fmaf(first[r], first[r], sums[r]);
        if (!alone) sums[r] = fmaf(second[r], second[r], sums[r]);
        first[r] *= slope;
        const float d = fmaf(slope, second[r], -first[r]);
        sum[r] = d, squares[r] = d * d, terms[r] = fmaf(alone ? 0.0f : 1.0f, fast_exp2(d), 1.0f);
      }
      view.template each_column<2>(group.range, [&](const typename View::Column& column) {
        const Floats<R> x = column.get();
        HF_EACH_ROW(r) {
          const float d = fmaf(slope, x[r], -first[r]);
          sums[r] = fmaf(x[r], x[r], sums[r]);
          sum[r] += d, squares[r] = fmaf(d, d, squares[r]), terms[r] += fast_exp2(d);
        }
      });
      const float inv_count = fast_reciprocal(group.range.count());
      bool careful[R];
      HF_EACH_ROW(r) {
        const float step = sum[r] * inv_count, mean = first[r] + step;
        const float centred = fmaf(-step, sum[r], squares[r]);
        means[r] = group.to_mean * mean;
        logs[r] = fmaf(group.of_mean, means[r], first[r] + fast_log2(terms[r]));
        const bool named = holds(group.range, spans[r]);
        const bool plain = Soft ? targets.sum_group(view.group(slot), means[r], tau_z).mass == 0 : !named;
        if (plain) sums[R + r] = fmaf(kLn2Squared, centred, sums[R + r]);
        careful[r] = named | (fabsf(logs[r]) > kLargeLog);
      }
      view.slots(kMeans, slot) = means, view.slots(kLogs, slot) = logs;
      each_chosen(careful, [&](int r) { met_large |= read_carefully(group, {slot, 0, index}, r); });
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
      Floats<R> t = view.slots(largest.slot() < group_slots ? kUpward : kMeans, largest.slot());
      Floats<R> sum{}, squares{}, terms, own_logs, logs, means;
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
    if (args.step != kWrite) warp_reduce(sums, header().of_warp[warp()]);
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
    const auto over_team = [](double& value) { value = Soft ? block_reduce(value) : lane_reduce<R>(value); };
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

  // For a group that holds the named leaves, or whose terms must count from the largest. One leaf
  // may then lie far from the others, and a mean that counts from it would lose digits.
  HF_DEVICE bool read_carefully(const RisingGroup& group, Place place, int r) const {
    RowState& state = view.state(r);
    const int named = targets.named_leaf(r);
    const auto x = [&](int j) { return view.element(j, r).get()[0]; };
    Terms terms{group.slope};
    double total = 0;
#pragma unroll 1
    for (int j = group.range.begin(); j < group.range.end(); ++j) {
      total += x(j);
      terms.add(j == named ? kNoLog : x(j));
    }
    const float mean = total * group.slope * group.to_mean * reciprocal(group.range.count());
    view.one(kMeans, place.slot, r) = mean;
    const auto log_from = [&](float value, float rest) {
      return fmaf(group.slope, value, fmaf(group.of_mean, mean, rest));
    };
    float log = terms.largest == kNoLog ? kNoLog : log_from(terms.largest, fast_log2(terms.sum));
    const bool large = is_large(log);
    if (holds(group.range, state.label.span)) {
      state.named_group = place.slot;
      state.named_log = named < 0 ? log : log_from(x(named), 0.0f);
      if (named < 0) state.group_log = log, log = kNoLog;
      if (!Soft) targets.extend_path(place, r, group.range, targets.weights(place.index));
    }
    view.one(kLogs, place.slot, r) = log;
    return large;
  }

  // The same for a node.
  HF_DEVICE void read_carefully(const RisingNode& node, Place place, int r) const {
    const int slot = place.slot;
    RowState& state = view.state(r);
    const float p = node.theta * view.one(kUpward, slot, r);
    float& own_log = view.one(kOwnLogs, slot, r);
    if (fabsf(own_log) > kLargeLog) {
      Terms terms{1.0f};
      view.each_edge(node, [&](const Edge& edge) { terms.add(view.one(kLogs, edge.slot(), r)); });
      own_log = terms.largest + fast_log2(terms.sum);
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
