// The sweeps over inner nodes, level by level, for R rows at once.
//
// Forward, a slot holds (rho t, the target's share below the node), and the sweep down leaves
// (a, S[y]) in `above`. Backward, a slot holds two parts of u, which are weighted only on the way
// down, and the sweep down leaves b in the slot's first half.
#pragma once

#include "arguments.cuh"
#include "reductions.cuh"

namespace haframe {

template <int R, class Index>
struct Forest {
  const Tile& tile;
  const Tables& tables;
  const Quad<Index>* quads;
  Slot<R>* slots;
  Slot<R>* above;

  HF_DEVICE void clear_zero_slot() const {
    if (thread() == 0) slots[0] = above[0] = Slot<R>{};
  }

  // Only the first warp may read the result without a barrier.
  HF_DEVICE void up(bool forward) const {
    const int32_t* bounds = tables.levels + tile.first_level;
    const Node* nodes = tables.nodes + tile.first_node;
    const int wide = tile.wide_levels, levels = warp() == 0 ? tile.levels : wide;
#pragma unroll 1
    for (int level = 0; level < levels; ++level) {
      const int end = bounds[level + 1];
#pragma unroll 1
      for (int v = bounds[level] + thread(); v < end; v += threads()) add_children(nodes[v], v, forward);
      // The narrow levels near the root belong to one warp, so that the others need not wait at each.
      if (level < wide) {
        __syncthreads();
      } else {
        __syncwarp();
      }
    }
  }

  HF_DEVICE void down_forward() const {
    down([&](const Node node, int v) {
      const Slot<R> own = slots[v];
      Slot<R> sum = above[node.parent];
      const float theta_over_rho = node.theta * fast_reciprocal(node.rho);
      HF_EACH_ROW(r) {
        sum.first[r] += theta_over_rho * own.first[r];
        sum.second[r] += (node.theta + theta_over_rho) * own.second[r];  // that is c
      }
      above[v] = sum;
    });
  }

  // u = weights.first * slot.first + weights.second * slot.second
  HF_DEVICE void down_backward(const Slot<R>& weights) const {
    down([&](const Node node, int v) {
      Slot<R> own = slots[v];
      const Slot<R> parent = slots[node.parent];
      HF_EACH_ROW(r) {
        const float u = weights.first[r] * own.first[r] + weights.second[r] * own.second[r];
        own.first[r] = node.theta * u + node.rho * parent.first[r];
      }
      slots[v] = own;
    });
  }

 private:
  HF_DEVICE void add_children(const Node node, int v, bool forward) const {
    Slot<R> sum{};
    const Quad<Index>* next = quads + node.quads / 8;
#pragma unroll 1
    for (int left = node.quads % 8; left > 0; --left) {
      const Quad<Index> quad = *next++;
      const Slot<R> a = slots[quad.slot[0]], b = slots[quad.slot[1]];
      const Slot<R> c = slots[quad.slot[2]], d = slots[quad.slot[3]];
      HF_EACH_ROW(r) {
        sum.first[r] += (a.first[r] + b.first[r]) + (c.first[r] + d.first[r]);
        sum.second[r] += (a.second[r] + b.second[r]) + (c.second[r] + d.second[r]);
      }
    }
    HF_EACH_ROW(r) sum.first[r] *= forward ? node.rho : 1.0f;
    slots[v] = sum;
  }

  // Ends with a barrier.
  template <class Visit>
  HF_DEVICE void down(Visit visit) const {
    const int32_t* bounds = tables.levels + tile.first_level;
    const Node* nodes = tables.nodes + tile.first_node;
    const int wide = tile.wide_levels;
    if (warp() == 0) {
#pragma unroll 1
      for (int level = tile.levels - 1; level >= wide; --level) {
        const int v = bounds[level] + thread();
        if (v < bounds[level + 1]) visit(nodes[v], v);
        __syncwarp();
      }
    }
    __syncthreads();  // the narrow levels are done
#pragma unroll 1
    for (int level = wide - 1; level >= 0; --level) {
      const int end = bounds[level + 1];
#pragma unroll 1
      for (int v = bounds[level] + thread(); v < end; v += threads()) visit(nodes[v], v);
      __syncthreads();  // a level reads the ones above it
    }
  }
};

}  // namespace haframe
