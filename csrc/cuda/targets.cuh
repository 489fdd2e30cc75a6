// What the target adds to a tile's slots.
//
// A label touches only the slots that hold its span, one on each level at most: its path. `Soft`
// targets differ from class to class, so every slot has a Target and every column a share, its mass.
// Either way this work is in float64, since its squares cancel near collapse.
#pragma once

#include "tile.cuh"

namespace haframe {

// Sums over the leaves below a slot, as in Summary.
struct Target {
  double mass, s;
  float tau;  // 0 for a label, whose tau is the same for every leaf
};

struct PathStep {
  int32_t slot, child;  // -1 where the path skips this level, and for its lowest slot's child
  float s, k;           // Target::s, and what the slot adds to each s below it
};

// Products of the deviations of z and s from their means.
struct Moments {
  double zz, zs, ss;
  HF_DEVICE void add(double count, double z, double s) {
    zz += count * z * z, zs += count * z * s, ss += count * s * s;
  }
};

template <class T, int R, bool Soft>
struct Targets {
  static_assert(R == 1 || !Soft);
  const Arguments& args;
  const TileView<T, R>& view;

  HF_DEVICE PathStep* paths() const { return view.template array<PathStep>(args.offsets.paths); }
  HF_DEVICE Target& soft(int slot) const {
    return view.template array<Target>(args.offsets.targets)[view.item_of(slot)];
  }
  HF_DEVICE float* shares() const { return view.template array<float>(args.offsets.shares); }

  HF_DEVICE Weights weights(unsigned group) const { return load_table(args.tables.group_weights + group); }
  HF_DEVICE double weight(unsigned node) const { return __ldg(args.tables.node_weights + node); }

  static HF_DEVICE Span span(int r) { return header().rows[r].label.span; }
  static HF_DEVICE int named_leaf(int r) { return span(r).end - span(r).begin == 1 ? span(r).begin : -1; }

  HF_DEVICE float share(int j, int r) const {
    return Soft ? shares()[j] : j == named_leaf(r) ? view.state(r).label.mass : 0.0f;
  }

  // Of a soft target.
  HF_DEVICE float tau(int j) const {
    float floor = args.floor;
    if (args.weight && floor != 0)
      floor *= weight_of(args, __ldg(args.tables.labels + view.tile().begin + j));
    return j == named_leaf(0) ? floor : fmaf(1.0f - args.smoothing, shares()[j], floor);
  }

  // Each of these is called for a slot once all its children are done.
  HF_DEVICE void extend_path(Place place, int r, Range range, Weights c) const {
    RowState& state = view.state(r);
    const float k = state.label.mass * static_cast<float>(c.own);
    state.path_s += fmaf(k, range.count(), state.label.mass * static_cast<float>(c.leaf));
    paths()[place.level * R + r] = {place.slot, state.path_slot, state.path_s, k};
    state.path_slot = place.slot;
  }

  // Adds sum(tau w) to `tau_z`.
  HF_DEVICE Target sum_group(const Leaves& group, float mean, double& tau_z) const {
    Target sum{};
    float tau_x = 0;
#pragma unroll 1
    for (int j = group.range.begin(); j < group.range.end(); ++j) {
      const float own = tau(j);
      if (shares()[j] != 0) sum.mass += shares()[j];
      sum.tau += own, tau_x = fmaf(own, view.element(j, 0).get()[0], tau_x);
    }
    tau_z += fmaf(group.theta, tau_x, group.of_mean * mean * sum.tau);
    const Weights c = weights(group.index);
    sum.s = sum.mass * (c.leaf + c.own * group.range.count());
    return soft(group.slot) = sum;
  }

  HF_DEVICE Target sum_node(const RisingNode& node, Place place, float p, double& tau_z) const {
    Target sum{};
    view.each_edge(node, [&](const Edge& edge) {
      const Target child = soft(edge.slot());
      sum.mass += child.mass, sum.s += child.s, sum.tau += child.tau;
    });
    tau_z += p * sum.tau;
    sum.s += sum.mass * weight(place.index) * node.range.count();
    return soft(place.slot) = sum;
  }

  // Adds how the children of a slot with some of the target deviate from each other. The read pass
  // leaves these slots out of its own float32 sum.
  HF_DEVICE void add_moments(int slot, int child, const Target& target, int r, Moments& moments) const {
    const float mean = view.one(kMeans, slot, r);
    if (slot >= view.tile().group_slots) {
      const Leaves group = view.group(slot);
      const double leaf = weights(group.index).leaf, mean_share = target.mass * reciprocal(group.count);
#pragma unroll 1
      for (int j = group.range.begin(); j < group.range.end(); ++j) {
        const float z = fmaf(group.theta, view.element(j, r).get()[0], fmaf(group.of_mean, mean, -mean));
        moments.add(1, z, leaf * (share(j, r) - mean_share));
      }
      return;
    }
    const RisingNode node = view.rising(slot);
    const float centre = fmaf(-node.theta, view.one(kUpward, slot, r), mean);
    const double below = target.s - target.mass * weight(view.node_index(slot)) * node.range.count();
    const double mean_s = below * reciprocal(node.range.count());
    view.each_edge(node, [&](const Edge& edge) {
      const double s = Soft ? soft(edge.slot()).s : edge.slot() == child ? below : 0.0;
      moments.add(edge.count(), view.one(kMeans, edge.slot(), r) - centre,
                  s * reciprocal(edge.count()) - mean_s);
    });
  }
};

}  // namespace haframe
