// A block's view of one tile of R rows in shared memory, and the steps that products and losses share.
#pragma once

#include "sweeps.cuh"
#include "transfers.cuh"

namespace haframe {

// The start of shared memory. The columns follow it.
struct alignas(16) Header {
  float of_warp[kWarp][16];  // each warp's part of a reduction
  Row rows[4];
  Tile tile;
  float alpha, beta;
  float mean_factor;
  int32_t shift_is_safe[4];
};
constexpr int kHeaderBytes = 2432;
static_assert(sizeof(Header) <= kHeaderBytes && kHeaderBytes % 128 == 0);

HF_DEVICE Header& header() { return *reinterpret_cast<Header*>(shared_memory()); }

// A group, with what follows from its coefficients. For a node that is just this group,
// omega = theta / rho: its sum of s goes up the tree divided by omega, and b comes down so.
struct Leaves : Group {
  int index;  // within the tile
  float count, omega, inv_omega;

  HF_DEVICE Leaves(const Group& group, int index) : Group(group), index(index) {
    count = static_cast<float>(end - begin);
    omega = fmaf(kappa, count, theta);
    inv_omega = fast_reciprocal(omega);
  }
  // The weight c of that node; 0 for a group below its node.
  HF_DEVICE float node_weight() const { return kappa * (theta + omega); }
  // a, from the group's slot. Every pass must get the same bits, hence the explicit fmaf.
  HF_DEVICE float offset(float above, float sum_over_omega) const {
    return fmaf(kappa * omega, sum_over_omega, above);
  }
};

template <class T, int R>
struct TileView {
  using Column = Packed<T, R>;

  const Arguments& args;
  const Pack<R> pack;
  const Transfers<T, R> transfers;
  const Forest<R, uint16_t> forest;

  // Once for each block, before its first pack.
  static HF_DEVICE void open(const Arguments& args) {
    if (thread() == 0) header().tile = args.tables.tiles[blockIdx.y];
    forest_of(args).clear_zero_slot();
    __syncthreads();
  }

  // `features` are the rows that lie by position: those that are moved in vectors.
  HF_DEVICE TileView(const Arguments& args, int64_t index, const void* features)
      : args(args),
        pack(args, index),
        transfers{args.tables, tile(), pack, reinterpret_cast<Vector*>(shared_memory() + kHeaderBytes),
                  Transfers<T, R>::skew_of(features, tile(), pack)},
        forest(forest_of(args)) {}

  static HF_DEVICE const Tile& tile() { return header().tile; }

  // Calls visit(group, its slot). Groups are sorted by size, so the lanes of a warp loop about equally long.
  template <class Visit>
  HF_DEVICE void each_group(Visit visit) const {
    const Vector* groups = reinterpret_cast<const Vector*>(args.tables.groups + tile().first_group);
    const int count = tile().groups;
    Slot<R>* const slots = forest.slots + tile().nodes;
    if (thread() >= count) return;
    Vector next = load_evict_first(groups + thread());
#pragma unroll 1
    for (int index = thread(); index < count; index += threads()) {
      const Leaves group(bit_cast<Group>(next), index);
      if (index + threads() < count) next = load_evict_first(groups + (index + threads()));
      visit(group, slots[index]);
    }
  }

  // Calls visit(column index, column).
  template <class Visit>
  HF_DEVICE void each_leaf(const Leaves& group, Visit visit) const {
    Column* const columns = reinterpret_cast<Column*>(transfers.buffer) + transfers.skew;
    int j = group.begin;
#pragma unroll 1
    do {
      visit(j, columns[j]);
    } while (++j != group.end);
  }

  HF_DEVICE Floats<R> sum_of(const Leaves& group) const {
    Floats<R> sum{};
    each_leaf(group, [&](int, const Column& column) {
      const Floats<R> values = column.get();
      HF_EACH_ROW(r) sum[r] += values[r];
    });
    return sum;
  }

  // Replaces the signed features by the logits, after the forward sweeps.
  HF_DEVICE void write_logits() const {
    each_group([&](const Leaves& group, Slot<R>&) {
      const Slot<R> above = forest.above[group.parent];
      Floats<R> a = sum_of(group);
      HF_EACH_ROW(r) a[r] = group.offset(above.first[r], a[r] * group.inv_omega);
      each_leaf(group, [&](int, Column& column) {
        Floats<R> z = column.get();
        HF_EACH_ROW(r) z[r] = fmaf(group.theta, z[r], a[r]);
        column.set(z);
      });
    });
  }

  // Hands the result of an upward sweep to the top tree.
  HF_DEVICE void export_ports() const {
    each_port([&](const Port& port, int index) {
      const Slot<R> sums = forest.slots[port.node];
      HF_EACH_ROW(r) {
        if (pack.has(r)) top_slots(r)[args.tables.top_nodes + index] = {{sums.first[r]}, {sums.second[r]}};
      }
    });
  }

  // Takes the start of a downward sweep from the top tree.
  HF_DEVICE void import_ports(bool forward) const {
    each_port([&](const Port& port, int) {
      Slot<R> start;
      HF_EACH_ROW(r) {
        const Slot<1>* top = forward ? args.top_above + pack.row(r) * args.tables.top_nodes : top_slots(r);
        const Slot<1> value = top[port.top_node];
        start.first[r] = value.first[0];
        start.second[r] = value.second[0];
      }
      if (forward) {
        forest.above[port.node] = start;
      } else {
        forest.slots[port.node] = start;
      }
    });
  }

 private:
  static HF_DEVICE Forest<R, uint16_t> forest_of(const Arguments& args) {
    return {tile(), args.tables, args.tables.quads,
            reinterpret_cast<Slot<R>*>(shared_memory() + args.slots_offset),
            reinterpret_cast<Slot<R>*>(shared_memory() + args.above_offset)};
  }

  HF_DEVICE Slot<1>* top_slots(int r) const { return args.top_slots + pack.row(r) * args.tables.top_slots; }

  template <class Visit>
  HF_DEVICE void each_port(Visit visit) const {
    __syncthreads();  // the first warp has finished the sweep up
#pragma unroll 1
    for (int i = thread(); i < tile().ports; i += threads()) {
      visit(args.tables.ports[tile().first_port + i], tile().first_port + i);
    }
    __syncthreads();
  }
};

}  // namespace haframe
