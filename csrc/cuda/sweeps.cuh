// The sweeps over inner nodes, level by level, for R rows at once.
//
// Forward, a slot holds (rho t, the target's share below the node), and the sweep down leaves
// (a, S[y]) in `above`. Backward, a slot holds two parts of u, which are weighted only on the way
// down, and the sweep down leaves b in the slot's first half.
#pragma once

#include "arguments.cuh"
#include "reductions.cuh"

namespace haframe {

template <int R, class Index, class Real>
struct Forest {
  using Sum = Slot<R, Real>;

  const Node<Real>* nodes;
  const int32_t* bounds;  // of the levels
  int levels, wide_levels;
  const Quad<Index>* quads;
  Sum* slots;
  Sum* above;

  HF_DEVICE Forest(const Tile& tile, const Node<Real>* nodes, const int32_t* bounds, const Quad<Index>* quads,
                   Sum* slots, Sum* above)
      : nodes(nodes + tile.first_node),
        bounds(bounds + tile.first_level),
        levels(tile.levels),
        wide_levels(tile.wide_levels),
        quads(quads),
        slots(slots),
        above(above) {}

  // Only the first warp may read the result without a barrier.
  HF_DEVICE void up(bool forward) const {
    unsigned level = 0, begin = 1;
#pragma unroll 1
    while (level < static_cast<unsigned>(wide_levels)) {
      const unsigned end = bound(++level);
#pragma unroll 1
      for (unsigned v = begin + thread(); v < end; v += threads()) add_children(v, forward);
      begin = end;
      __syncthreads();  // a level reads the ones below it
    }
    // The narrow levels near the root belong to one warp, so that the others need not wait at each.
    if (warp() > 0) return;
#pragma unroll 1
    while (level < static_cast<unsigned>(levels)) {
      const unsigned end = bound(++level);
      if (begin + thread() < end) add_children(begin + thread(), forward);
      begin = end;
      __syncwarp();
    }
  }

  HF_DEVICE void down_forward() const {
    down([&](const Node<Real> node, unsigned v) {
      const Sum own = slots[v];
      Sum sum = above[node.parent];
      const Real theta_over_rho = node.theta * reciprocal(node.rho);
      HF_EACH_ROW(r) {
        sum.first[r] += theta_over_rho * own.first[r];
        sum.second[r] += (node.theta + theta_over_rho) * own.second[r];  // that is c
      }
      above[v] = sum;
    });
  }

  // u = weights.first * slot.first + weights.second * slot.second
  HF_DEVICE void down_backward(const Sum& weights) const {
    down([&](const Node<Real> node, unsigned v) {
      Sum own = slots[v];
      const Sum parent = slots[node.parent];
      HF_EACH_ROW(r) {
        const Real u = weights.first[r] * own.first[r] + weights.second[r] * own.second[r];
        own.first[r] = node.theta * u + node.rho * parent.first[r];
      }
      slots[v] = own;
    });
  }

 private:
  static HF_DEVICE float reciprocal(float x) { return fast_reciprocal(x); }
  static HF_DEVICE double reciprocal(double x) { return 1 / x; }

  HF_DEVICE Node<Real> load_node(unsigned v) const {
    if constexpr (sizeof(Real) == 4) {
      return load_table(nodes + v);
    } else {
      return nodes[v];
    }
  }
  HF_DEVICE unsigned bound(unsigned level) const { return __ldg(bounds + level); }

  HF_DEVICE void add_children(unsigned v, bool forward) const {
    const Node<Real> node = load_node(v);
    Sum sum;
    // The whole block may be waiting for this node, so all its table reads start at once.
    const Quad<Index>* const list = quads + node.quads / 8;
    const int count = node.quads % 8;
    Quad<Index> children[kMostQuads] = {};
#pragma unroll
    for (int q = 0; q < kMostQuads; ++q) {
      if (q == 0 || q < count) children[q] = load_table(list + q);
    }
#pragma unroll
    for (int q = 0; q < kMostQuads; ++q) {
      if (q > 0 && q >= count) continue;
      const Sum a = slots[children[q].slot(0)], b = slots[children[q].slot(1)];
      const Sum c = slots[children[q].slot(2)], d = slots[children[q].slot(3)];
      HF_EACH_ROW(r) {
        const Real first = (a.first[r] + b.first[r]) + (c.first[r] + d.first[r]);
        const Real second = (a.second[r] + b.second[r]) + (c.second[r] + d.second[r]);
        sum.first[r] = q == 0 ? first : sum.first[r] + first;
        sum.second[r] = q == 0 ? second : sum.second[r] + second;
      }
    }
    HF_EACH_ROW(r) sum.first[r] *= forward ? node.rho : Real(1);
    slots[v] = sum;
  }

  // Ends with a barrier.
  template <class Visit>
  HF_DEVICE void down(Visit visit) const {
    if (warp() == 0) {
#pragma unroll 1
      for (unsigned level = levels; level > static_cast<unsigned>(wide_levels); --level) {
        const unsigned v = bound(level - 1) + thread();
        if (v < bound(level)) visit(load_node(v), v);
        __syncwarp();
      }
    }
    unsigned end = bound(wide_levels);
    __syncthreads();  // the narrow levels are done
#pragma unroll 1
    for (unsigned level = wide_levels; level > 0;) {
      const unsigned begin = bound(--level);
#pragma unroll 1
      for (unsigned v = begin + thread(); v < end; v += threads()) visit(load_node(v), v);
      end = begin;
      __syncthreads();  // a level reads the ones above it
    }
  }
};

}  // namespace haframe
