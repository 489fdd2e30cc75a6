// The pass that writes: coefficients go down the nodes, and each group replaces its features by dx.
//
// A slot hands its share of the softmax on to its children in the ratio of their `logs`. These
// ratios add up to 1 however large the logits are, which exp(z - log-sum-exp) would not in float32.
#pragma once

#include "targets.cuh"

namespace haframe {

template <class T, int R, bool Soft>
struct WritePass {
  using View = TileView<T, R>;

  const Arguments& args;
  const View& view;
  const Targets<T, R, Soft> targets{args, view};

  // Starts a piece. The first of a tile also leaves what holds for all of them.
  HF_DEVICE void receive(int slot, int r, bool first, const Summary& sum, const Coefficients& from) const {
    RowState& state = view.state(r);
    const Range range = view.rising(slot).range;
    const float named = softmax_part(from.named, sum.log_named, from.named_shift);
    const float others = softmax_part(from.others, sum.log_others, from.others_shift);
    view.one(kMeans, slot, r) = Soft ? from.constant : from.constant + from.of_tau * args.floor;
    view.one(kLogs, slot, r) = covers(state.label.span, range) ? named : others;
    view.one(kUpward, slot, r) = from.downward;
    if (holds(range, state.label.span)) state.named_grad = named;
    if (first)
      state.of_z = from.of_z, state.of_s = from.of_s, state.of_tau = from.of_tau, state.of_x = from.of_x;
  }

  HF_DEVICE void write_nodes() const {
    Span spans[R];
    Floats<R> of_z;
    HF_EACH_ROW(r) spans[r] = targets.span(r), of_z[r] = view.state(r).of_z;
    view.sweep_down([&](const FallingNode& node, Place place) {
      const int slot = place.slot;
      Incoming in = incoming(slot, node.parent);
      Floats<R> t = view.slots(kUpward, slot), u;
      bool targeted = Soft;
      HF_EACH_ROW(r) {
        u[r] = fmaf(node.range.count(), fmaf(of_z[r], in.mean[r], in.shared[r]), in.softmax[r]);
        in.shared[r] = fmaf(of_z[r] * node.theta, t[r], in.shared[r]);
        targeted |= holds(node.range, spans[r]);
      }
      if (targeted) {
        HF_EACH_ROW(r) {
          if (Soft || holds(node.range, spans[r]))
            add_target(place, r, node.range, Soft ? targets.weight(place.index) : 0, in.softmax[r], u[r],
                       in.shared[r]);
        }
      }
      HF_EACH_ROW(r) in.b[r] = fmaf(node.theta, u[r], node.rho * in.b[r]);
      view.slots(kMeans, slot) = in.shared;
      view.slots(kLogs, slot) = in.softmax;
      view.slots(kUpward, slot) = in.b;
    });
  }

  // Its x and dx carry their sign here. A leaf gets dx = softmax 2^(w - log) + linear x + constant.
  HF_DEVICE void write_groups(bool met_large) const {
    int named_group[R];
    Floats<R> of_z, of_x;
    HF_EACH_ROW(r) {
      const RowState& state = view.state(r);
      named_group[r] = state.named_group, of_z[r] = state.of_z, of_x[r] = state.of_x;
    }
    view.each_group([&](const Leaves& group) {
      Incoming in = incoming(group.slot, group.parent);
      const float theta = group.theta, slope = theta * kLog2E;
      const float of_mean_z = fmaf(theta, group.of_mean, group.kappa * group.count);
      const auto offset_of = [&](int r) { return fmaf(group.of_mean * kLog2E, in.mean[r], -in.log[r]); };
      Floats<R> linear, constant, offset;
      bool careful = Soft || met_large;
      HF_EACH_ROW(r) {
        linear[r] = fmaf(theta * theta, of_z[r], of_x[r]);
        constant[r] = fmaf(group.omega, in.shared[r], group.inv_omega * in.b[r]);
        constant[r] = fmaf(of_mean_z * of_z[r], in.mean[r], fmaf(group.kappa, in.softmax[r], constant[r]));
        offset[r] = offset_of(r);
        careful |= group.slot == named_group[r];
      }
      if (careful) {
        HF_EACH_ROW(r) {
          if (Soft || group.slot == named_group[r]) {
            float u = 0, shared = 0;
            add_target(group.place(), r, group.range, Soft ? targets.weights(group.index).own : 0,
                       in.softmax[r], u, shared);
            constant[r] += fmaf(group.kappa, u, theta * shared);
          }
          if (group.slot == named_group[r]) {
            RowState& state = view.state(r);
            if (const int j = targets.named_leaf(r); j >= 0) {
              const float rest = fmaf(linear[r], view.element(j, r).get()[0], constant[r]);
              state.named_dx = fmaf(theta, state.named_grad + own_target(group, j, r), rest);
            } else {
              in.log[r] = state.group_log, offset[r] = offset_of(r);
            }
          }
          if (is_large(in.log[r])) in.softmax[r] *= fast_reciprocal(sum_terms(group, r, slope, offset[r]));
        }
      }
      HF_EACH_ROW(r) in.softmax[r] *= theta;
      view.each_column(group.range, [&](typename View::Column& column) {
        Floats<R> x = column.get();
        HF_EACH_ROW(r) {
          const float term = fast_exp2(fmaf(slope, x[r], offset[r]));
          x[r] = fmaf(in.softmax[r], term, fmaf(linear[r], x[r], constant[r]));
          if (Soft) x[r] = fmaf(theta, own_target(group, &column - &view.column(0), r), x[r]);
        }
        column.set(x);
      });
      if (!careful) return;
      HF_EACH_ROW(r) {
        if (group.slot != named_group[r]) continue;
        if (const int j = targets.named_leaf(r); j >= 0) view.element(j, r).set({view.state(r).named_dx});
      }
    });
  }

 private:
  // A slot's own sums, and what its parent hands it.
  struct Incoming {
    Floats<R> mean, log, softmax, shared, b;
  };

  HF_DEVICE Incoming incoming(int slot, int parent) const {
    Incoming in{view.slots(kMeans, slot), view.slots(kLogs, slot), view.slots(kLogs, parent),
                view.slots(kMeans, parent), view.slots(kUpward, parent)};
    const Floats<R> all = view.slots(kOwnLogs, parent);
    HF_EACH_ROW(r) in.softmax[r] *= fast_exp2(in.log[r] - all[r]);
    return in;
  }

  // Adds the target's part to u, the sum of g below a slot, and to what its leaves share. A slot of
  // named leaves alone hands their part of the softmax on, in place of the others'.
  HF_DEVICE void add_target(Place place, int r, Range range, double weight, float& softmax, float& u,
                            float& shared) const {
    const RowState& state = view.state(r);
    if (!Soft || holds(range, state.label.span)) {
      if (covers(state.label.span, range)) u -= softmax, softmax = state.named_grad;
      u += state.named_grad;
    }
    if constexpr (Soft) {
      const Target target = targets.soft(place.slot);
      u += fmaf(state.of_s, static_cast<float>(target.s), state.of_tau * target.tau);
      shared = fmaf(state.of_s, static_cast<float>(target.mass * weight), shared);
    } else {
      const PathStep step = targets.paths()[place.level * R + r];
      u = fmaf(state.of_s, step.s, u), shared = fmaf(state.of_s, step.k, shared);
    }
  }

  // Of the leaves that the target does not name singly. It is 1, unless a large logarithm was rounded.
  HF_DEVICE float sum_terms(const Leaves& group, int r, float slope, float offset) const {
    float sum = 0;
#pragma unroll 1
    for (int j = group.range.begin(); j < group.range.end(); ++j) {
      if (j != targets.named_leaf(r)) sum += fast_exp2(fmaf(slope, view.element(j, r).get()[0], offset));
    }
    return sum;
  }

  // What a leaf's own target adds to its g.
  HF_DEVICE float own_target(const Leaves& group, int j, int r) const {
    const RowState& state = view.state(r);
    const float of_share = state.of_s * group.theta * group.theta;
    return fmaf(of_share, targets.share(j, r), Soft ? state.of_tau * targets.tau(j) : 0.0f);
  }
};

}  // namespace haframe
