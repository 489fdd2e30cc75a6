// One tile of a pack of R rows in shared memory, and the ways in which a block walks over it.
//
// The rows are interleaved, so that they share every table read, index and barrier. Below a slot, w
// is the logits that its own features give. Each array has R entries for a slot:
//
//                after the read pass                   after the write pass's sweep, in a node
//     kMeans     mean(w)                               the part of g that all leaves below share
//     kLogs      log2(sum(exp(w))), named leaves out   the sum of g's softmax part over the same leaves
//     kUpward    t of a node                           b
//     kOwnLogs   kLogs of a node, before it adds its own theta t
//
// The arrays take turns every 32 slots, all four for the nodes and then the first two for the groups.
// A slot's number counts these gaps, so that each of its entries lies a constant away from one address.
#pragma once

#include "top.cuh"

namespace haframe {

constexpr float kLog2E = 1.4426950408889634f;
constexpr double kLn2 = 0.6931471805599453;
constexpr int kMostRows = 4;
constexpr int kHeaderBytes = 1664;
// Beyond this, a logarithm is rounded so coarsely that its terms count from the largest.
constexpr float kLargeLog = 32.0f;
constexpr float kNoLog = -1e30f;  // of an empty sum. Unlike minus infinity, it can be subtracted from itself

HF_DEVICE bool is_large(float log) { return log > kNoLog && fabsf(log) > kLargeLog; }

enum Array { kMeans = 0, kLogs = kWarp, kUpward = 2 * kWarp, kOwnLogs = 3 * kWarp };

struct RowState {
  Label label;  // its span counts from the tile's first column

  // Carried up the slots that hold the span.
  float path_s;  // PathStep::s of the last of them
  int32_t path_slot;
  float named_log;      // as kLogs, of the named leaves
  float group_log;      // the same within their group, where they fill it
  int32_t named_group;  // the slot of the group that holds them, or -1

  float of_z, of_s, of_tau, of_x;  // the coefficients that are alike throughout a tile
  float named_grad;                // the sum of g's softmax part over the named leaves
  float named_dx;                  // of a single named leaf
};

// Read from shared memory, these stay in registers. The compiler would work a constant out anew in each loop.
struct alignas(16) Addresses {
  unsigned slots, columns, levels;
};

struct Header {
  double reduction[kWarp];  // block_reduce's
  float of_warp[kWarp][2 * kMostRows];
  RowState rows[kMostRows];
  Addresses addresses;
  Tile tile;
  int32_t wide_levels;  // those that need more than one warp, which come first
};
static_assert(sizeof(Header) <= kHeaderBytes);

HF_DEVICE Header& header() { return *reinterpret_cast<Header*>(shared_memory()); }

HF_DEVICE bool holds(Range range, Span span) {
  return (range.begin() <= span.begin) & (span.end <= range.end());
}
HF_DEVICE bool covers(Span span, Range range) {
  return (span.begin <= range.begin()) & (range.end() <= span.end);
}

struct Place {
  int slot, level;  // groups have level 0
  unsigned index;   // in the tables of nodes, or of groups
};

// A group with what follows from its record. A leaf has w = theta sign x + of_mean mean(w).
struct Leaves : Group {
  int slot;
  unsigned index;
  float count, omega, inv_omega, of_mean;

  HF_DEVICE Leaves(const Group& group, int slot, unsigned index)
      : Group(group), slot(slot), index(index), count(group.range.count()) {
    omega = fmaf(kappa, count, theta);
    inv_omega = fast_reciprocal(omega);
    of_mean = kappa * count * inv_omega;
  }

  HF_DEVICE Place place() const { return {slot, 0, index}; }
};

template <class T, int R>
struct TileView {
  using Column = Packed<T, R>;

  const Arguments& args;
  int first;  // the pack's first row within this launch
  Addresses addresses = header().addresses;

  // Once for a block, before a barrier.
  static HF_DEVICE void open(const Arguments& args) {
    const Tile own = args.tables.tiles[blockIdx.x];
    const int32_t* levels = args.tables.levels + own.first_level;
    const Offsets& offsets = args.offsets;
#pragma unroll 1
    for (int i = thread(); i <= own.levels; i += threads()) array<int32_t>(offsets.levels)[i] = levels[i];
    if (thread() > 0) return;
    int wide = 0;
    while (wide < own.levels && levels[wide + 1] - levels[wide] > kWarp) ++wide;
    header().tile = own, header().wide_levels = wide;
    header().addresses = {shared_address(kHeaderBytes), shared_address(offsets.columns),
                          shared_address(offsets.levels)};
  }

  static HF_DEVICE const Tile& tile() { return header().tile; }
  static HF_DEVICE RowState& state(int r) { return header().rows[r]; }

  // The last pack is filled up with copies of the last row, which give the same results.
  HF_DEVICE bool has(int r) const { return first + r < args.rows; }
  HF_DEVICE int row(int r) const { return min(first + r, args.rows - 1); }
  HF_DEVICE uint64_t offset(int r, unsigned stride) const {
    return uint64_t{opaque(args.first_row + row(r))} * stride;
  }
  HF_DEVICE uint64_t feature_offset(int r) const { return offset(r, args.stride); }
  HF_DEVICE uint64_t class_offset(int r) const { return offset(r, args.tables.classes); }

  template <class V>
  static HF_DEVICE V* array(int offset) {
    return reinterpret_cast<V*>(shared_memory() + offset);
  }
  template <class V>
  static HF_DEVICE V* at(unsigned address) {
    return static_cast<V*>(shared_pointer(address));
  }

  HF_DEVICE Floats<R>& slots(Array array, int slot) const {
    return at<Floats<R>>(addresses.slots + 4 * R * slot)[array];
  }
  HF_DEVICE float& one(Array array, int slot, int r) const {
    return *at<float>(addresses.slots + 4 * (R * (slot + array) + r));
  }
  HF_DEVICE Column& column(int j) const { return *at<Column>(addresses.columns + j * sizeof(Column)); }
  HF_DEVICE Packed<T, 1>& element(int j, int r) const {
    return *at<Packed<T, 1>>(addresses.columns + (j * R + r) * sizeof(Packed<T, 1>));
  }

  // A slot's number without the gaps, and the way back.
  static HF_DEVICE int item_of(int slot) {
    const int group = slot - tile().group_slots;
    return (group < 0 ? slot >> 7 << 5 : tile().nodes + (group >> 6 << 5)) + (slot & 31);
  }
  static HF_DEVICE int node_slot(int node) { return node + 3 * (node & -kWarp); }
  static HF_DEVICE int group_slot(int group) { return tile().group_slots + group + (group & -kWarp); }

  HF_DEVICE Leaves group(int slot) const {
    const unsigned index = tile().first_group + item_of(slot) - tile().nodes;
    return {load_table(args.tables.groups + index), slot, index};
  }
  static HF_DEVICE unsigned node_index(int slot) { return tile().first_node + item_of(slot); }
  HF_DEVICE RisingNode rising(int slot) const { return load_table(args.tables.rising + node_index(slot)); }

  // Calls visit(a group's record, its slot, its index). Both passes give a thread the same groups.
  template <class Record, class Visit>
  HF_DEVICE void each_group(const Record* table, Visit visit) const {
    const unsigned end = tile().first_group + tile().groups;
    int slot = group_slot(thread());
#pragma unroll 1
    for (unsigned i = tile().first_group + thread(); i < end; i += threads(), slot += 2 * threads()) {
      visit(load_table(table + i), slot, i);
    }
  }

  template <class Visit>
  HF_DEVICE void each_group(Visit visit) const {
    each_group(args.tables.groups, [&](auto... group) { visit(Leaves(group...)); });
  }

  // Calls visit(column) for the columns of a group, but for the first `Skipped`.
  template <int Skipped = 0, class Visit>
  HF_DEVICE void each_column(Range range, Visit visit) const {
    if (Skipped && range.count() <= Skipped) return;
    unsigned address = addresses.columns + range.begin() * sizeof(Column);
    const unsigned end = addresses.columns + (range.end() - Skipped) * sizeof(Column);
#pragma unroll 1
    do {
      visit(at<Column>(address)[Skipped]);
    } while ((address += sizeof(Column)) != end);
  }

  HF_DEVICE Edge edge(const RisingNode& node, int k) const {
    return load_table(args.tables.edges + (node.edges >> 5) + k * kEdgeStride);
  }

  template <int Skipped = 0, class Visit>
  HF_DEVICE void each_edge(const RisingNode& node, Visit visit) const {
    const unsigned first = node.edges >> 5, end = first + node.children() * kEdgeStride;
#pragma unroll 1
    for (unsigned i = first + Skipped * kEdgeStride; i != end; i += kEdgeStride)
      visit(load_table(args.tables.edges + i));
  }

  // Calls visit(node, its Place), children first. It starts with a barrier.
  template <class Visit>
  HF_DEVICE void sweep_up(Visit visit) const {
    const int wide = header().wide_levels, last = warp() ? min(tile().levels, wide + 1) : tile().levels;
    const unsigned first = tile().first_node;
    int begin = 0;
#pragma unroll 1
    for (int level = 1; level <= last; ++level) {
      wait(level <= wide + 1);
      const int end = at<int32_t>(addresses.levels)[level];
#pragma unroll 1
      for (int i = begin + thread(); i < end; i += threads()) {
        visit(load_table(args.tables.rising + (first + i)), Place{node_slot(i), level, first + i});
      }
      begin = end;
    }
  }

  // The same for the nodes below the pieces, parents first. It ends with a barrier.
  template <class Visit>
  HF_DEVICE void sweep_down(Visit visit) const {
    const int wide = header().wide_levels, highest = tile().levels - 1;
    const unsigned first = tile().first_node;
    int level = warp() ? min(highest, wide + 1) : highest, end = at<int32_t>(addresses.levels)[level];
#pragma unroll 1
    for (; level > 0; --level) {
      const int begin = at<int32_t>(addresses.levels)[level - 1];
#pragma unroll 1
      for (int i = begin + thread(); i < end; i += threads()) {
        const FallingNode node = load_table(args.tables.falling + (first + i));
        if (node.parent >= 0) visit(node, Place{node_slot(i), level, first + i});
      }
      end = begin;
      wait(level <= wide + 1);
    }
  }

  // The step over the top, for each piece and row. A resident row's top is its root alone, and a
  // streamed row's has a kernel of its own. Returns whether the write pass follows.
  template <class Summarize, class Finish, class Receive>
  HF_DEVICE bool cross_top(Summarize summarize, Finish finish, Receive receive) const {
#pragma unroll 1
    for (int i = thread(); i < tile().pieces * R; i += threads()) {
      const int index = tile().first_piece + i / R, r = i % R;
      const Piece piece = args.tables.pieces[index];
      const Summary sum = summarize(piece.slot, r, i < R);
      if (args.step == kRead) {
        if (has(r)) top_slots_of(args, row(r))[args.tables.top_node_count + index].summary = sum;
      } else if (args.step == kWrite) {
        receive(piece.slot, r, i < R, sum, top_slots_of(args, row(r))[piece.parent].coefficients);
      } else {
        const TopNode& root = args.tables.top_nodes[0];
        const Summary whole = rise(root, sum);
        receive(piece.slot, r, true, sum, fall(root, whole, finish(r, whole)));
      }
    }
    if (args.step == kRead || !args.output) return false;
    __syncthreads();  // the pieces have their coefficients
    return true;
  }

 private:
  static HF_DEVICE void wait(bool whole_block) {
    if (whole_block) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }
};

}  // namespace haframe
