// A block's view of one tile of R rows in shared memory, and the steps that products and losses share.
#pragma once

#include "sweeps.cuh"
#include "transfers.cuh"

namespace haframe {

// The start of shared memory. Then come `above`, the slots, the columns and any shares.
struct alignas(16) Header {
  float of_warp[kWarp][16];  // each warp's part of a reduction
  Row rows[4];
  Tile tile;
  float alpha, beta;
  float mean_factor;
  int32_t shift_is_safe[4];
};
constexpr int kHeaderBytes = 2560;
static_assert(sizeof(Header) <= kHeaderBytes && kHeaderBytes % 128 == 0);

HF_DEVICE Header& header() { return *reinterpret_cast<Header*>(shared_memory()); }

// A group, with what follows from its coefficients. For a node that is just this group,
// omega = theta / rho: its sum of s goes up the tree divided by omega, and b comes down so.
struct Leaves {
  int index;  // within the tile
  unsigned begin, end, parent;
  float theta, kappa, count, omega, inv_omega;

  HF_DEVICE Leaves(const Vector& record, int index) : index(index) {
    const Group group = bit_cast<Group>(record);
    begin = group.begin_and_parent & 0xffff, parent = group.begin_and_parent >> 16;
    end = begin + group.count, count = static_cast<float>(group.count);
    // Sums, not copies: ptxas would copy a record that is read ahead at once, and so wait for it.
    theta = group.theta + 0.0f, kappa = group.kappa + 0.0f;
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

template <class T, int R, bool Streamed>
struct TileView {
  using Column = Packed<T, R>;

  const Arguments& args;
  const Pack<R> pack;
  const int skew;

  // Once for each block, before its first pack.
  static HF_DEVICE void open(const Arguments& args) {
    if (thread() == 0) {
      if (Streamed) header().tile = args.tables.tiles[blockIdx.y];
      *shared_slots(args.slots_offset) = *shared_slots(kHeaderBytes) = Slot<R>{};
    }
    __syncthreads();
  }

  // `features` are the rows that lie by position: those that are moved in vectors.
  HF_DEVICE TileView(const Arguments& args, int index, const void* features)
      : args(args), pack(args, index), skew(Transfers<T, R, Streamed>::skew_of(features, tile(), pack)) {}

  // These are made where they are used, so that their fields hold no registers in between.
  HF_DEVICE Tile tile() const {
    const Tables& all = args.tables;
    if (Streamed) return header().tile;
    return {0, all.classes, 0, all.group_count, 0, all.node_count, 0, all.level_count, all.wide_levels, 0, 0};
  }
  HF_DEVICE Transfers<T, R, Streamed> transfers() const {
    return {args.tables, tile(), pack, reinterpret_cast<Vector*>(shared_memory() + args.columns_offset),
            skew};
  }
  HF_DEVICE Forest<R, uint16_t, float> forest() const {
    return {tile(), args.tables.nodes, args.tables.levels, args.tables.quads, slots(), above()};
  }
  HF_DEVICE Slot<R>* slots() const { return shared_slots(args.slots_offset); }
  HF_DEVICE Slot<R>* above() const { return shared_slots(kHeaderBytes); }

  // Calls visit(group, its slot). Groups are sorted by size, so a warp's lanes loop about equally long.
  template <class Visit>
  HF_DEVICE void each_group(Visit visit) const {
    const Tile tile = this->tile();
    const Vector* groups = reinterpret_cast<const Vector*>(args.tables.groups + tile.first_group);
    const unsigned last = tile.groups - 1;
    unsigned index = thread();
    if (index > last) return;
    Leaves group(load_evict_first(groups + index), index);
#pragma unroll 1
    while (true) {
      index += threads();
      const Vector next = load_evict_first(groups + min(index, last));
      visit(group, slots()[tile.nodes + group.index]);
      if (index > last) return;
      group = Leaves(next, index);
    }
  }

  // Calls visit(column index, column). It counts in bytes, so that a step costs one addition.
  template <class Visit>
  HF_DEVICE void each_leaf(const Leaves& group, Visit visit) const {
    constexpr unsigned kBytes = sizeof(Column);
    const unsigned origin = shared_address(args.columns_offset + skew * kBytes),
                   end = origin + group.end * kBytes;
    unsigned at = origin + group.begin * kBytes;
#pragma unroll 1
    do {
      visit((at - origin) / kBytes, *static_cast<Column*>(shared_pointer(at)));
    } while ((at += kBytes) != end);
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
      const Slot<R> parent = above()[group.parent];
      Floats<R> a = sum_of(group);
      HF_EACH_ROW(r) a[r] = group.offset(parent.first[r], a[r] * group.inv_omega);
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
      const Slot<R> sums = slots()[port.node];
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
        const TopSlot* top =
            forward ? args.top_above + int64_t{pack.row(r)} * args.tables.top_nodes : top_slots(r);
        const TopSlot value = top[port.top_node];
        start.first[r] = static_cast<float>(value.first[0]);
        start.second[r] = static_cast<float>(value.second[0]);
      }
      if (forward) {
        above()[port.node] = start;
      } else {
        slots()[port.node] = start;
      }
    });
  }

 private:
  static HF_DEVICE Slot<R>* shared_slots(int offset) {
    return reinterpret_cast<Slot<R>*>(shared_memory() + offset);
  }

  HF_DEVICE TopSlot* top_slots(int r) const {
    return args.top_slots + int64_t{pack.row(r)} * args.tables.top_slots;
  }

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
