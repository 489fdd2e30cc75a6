// What Python hands to the kernels. backends/cuda_layout.py fills the tables, and
// backends/cuda_arguments.py packs the arguments; a change here raises kInterfaceVersion.
//
// A row's features are cut into tiles, of which a resident row has one. Within a tile, up to 16
// sibling leaves form a group, which one thread handles. Groups and inner nodes each have a slot
// for the sums that go up the tree: slot 0 stays zero, then come the nodes, then the groups.
#pragma once

#include "platform.cuh"

namespace haframe {

// A node with only a few leaves below it is no more than its group, with kappa = theta[node] / theta.
// Any other group has kappa = 0 and hangs below its node.
struct alignas(16) Group {
  uint32_t begin_and_parent;  // its first column in the tile, and in the upper half its parent's slot
  uint32_t count;
  float theta;  // of each leaf
  float kappa;
};

constexpr int kMostQuads = 4;  // of a node; a wider one gets helper nodes below it

template <class Real>
struct alignas(sizeof(Real) == 4 ? 16 : 8) Node {
  uint32_t quads;  // its first Quad times 8, plus their number
  int32_t parent;
  Real theta, rho;
};

// The slots of four children, padded with slot 0.
template <class Index>
struct alignas(4 * sizeof(Index)) Quad {
  uint32_t word[sizeof(Index)];
  HF_DEVICE uint32_t slot(int i) const {
    return sizeof(Index) == 4 ? word[i] : word[i / 2] >> i % 2 * 16 & 0xffff;
  }
};

// A node that stands, within one tile, for an ancestor in the top tree: one that spans several
// tiles, or is so high that float32 sums would drift on the way.
// It is its own parent with theta = 0 and rho = 1, so a downward sweep keeps what was put there.
struct Port {
  int32_t node, top_node, tile;
};

struct Tile {
  int32_t begin, columns;
  int32_t first_group, groups;
  int32_t first_node, nodes;  // slot 0 counts as a node
  int32_t first_level, levels;
  int32_t wide_levels;  // those with more nodes than a warp has lanes, which come first
  int32_t first_port, ports;
};

// Where a class lies.
struct Place {
  int32_t position, group, port;
};

struct Tables {
  const Tile* tiles;  // [tile_count + 1]; the last describes the top tree, whose leaves are the ports
  const Group* groups;
  const Node<float>* nodes;
  const Node<double>* top_tree;
  const int32_t* levels;  // each level's first node, lowest level first, and the end of the last
  const Quad<uint16_t>* quads;
  const Quad<int32_t>* top_quads;
  const Port* ports;
  const uint16_t* signs;           // entry i has a set bit for each minus at positions 8 i to 8 i + 15
  const int32_t* labels;           // by position
  const int32_t* sorted_labels;    // ascending within each tile; null for a resident row
  const uint16_t* sorted_columns;  // where those lie in their tile
  const Place* places;             // by label
  const float* energy;             // by label: |S[k]|^2
  int32_t classes, tile_count, top_nodes, top_slots;
  int32_t group_count, node_count, level_count, wide_levels;  // of a resident row's only tile
};

// A resident row takes one launch. A streamed row takes one for each step over its tiles, with a
// launch over the top tree between two steps.
enum Step : int32_t { kResident, kGather, kScore, kWrite };

// Where the divisor of the mean comes from.
enum Divisor : int32_t { kOne, kRows, kCounted, kStored };

// The scalars of one row's loss. y is the label, or the class with the largest target.
struct alignas(16) Row {
  Place place;        // of y
  int32_t counted;    // 0 for an ignored row
  float mass;         // sum(w q)
  float tau_total;    // sum(tau)
  float tau_rest;     // the same without y
  float mean_energy;  // sum(w q energy) / mass
  float inv_norm;     // 1 / |x|, or 0 for a tiny row
  float pull;         // 2 alpha mass / |x|
  float label_logit;  // z[y]
  float label_grad;   // beta (tau_total softmax[y] - tau[y])

  // What the last pass needs, in two vectors. `scale` is that of the stored gradient.
  alignas(16) float shift;  // terms of the softmax are exp2(z log2(e) - shift)
  float scale, scaled_pull, scaled_pull_over_norm;
  float floor_grad;    // scale beta floor
  float softmax_grad;  // scale beta tau_total softmax[j], over j's term
  float radial_grad;   // scale pull (r . cos) / |x|
};

// Sums over the classes of a tile. r = cos - s, where s = S[y] or its mean over the target.
struct alignas(16) Sums {
  float rest;      // terms of the softmax, without y
  float r_r, r_s;  // r . r and r . s
  float tau_z;     // tau . z, without y
  float s_s;       // s . s
  float label_logit;
  float x_x;
  float shift;
};

template <int R, class Real = float>
struct alignas(R * sizeof(Real) == 4 ? 8 : 16) Slot {
  Real first[R], second[R];
};
using TopSlot = Slot<1, double>;

static_assert(sizeof(Row) == 80 && sizeof(Sums) == 32, "Python allocates them");

struct Arguments {
  Tables tables;

  const void* input;           // [total_rows, classes]
  void* output;                // the product, or the gradient; may be null for a loss
  void* logits;                // may be null
  const int64_t* labels;       // or else
  const float* probabilities;  // [total_rows, classes]
  const float* weight;         // may be null
  const double* mix;           // alpha and beta; null for a product
  float* grad_scale;           // for float16
  float* row_terms;            // [2, total_rows]
  float* loss;                 // [total_rows], or the reduced loss
  float* terms;                // the reduced terms; null where nothing is reduced
  double* stored_divisor;

  // Scratch memory for the rows of this launch.
  Row* row_states;     // [rows]
  Sums* tile_sums;     // [rows, tile_count]
  TopSlot* top_slots;  // [rows, top_slots]
  TopSlot* top_above;  // [rows, top_nodes]

  int64_t ignore_index;
  float smoothing, floor;  // floor is smoothing / classes
  Divisor divisor;
  int32_t transpose;

  int32_t total_rows, first_row, rows;  // only offsets of elements need 64 bits
  int32_t period;                       // rows this far apart are aligned alike; a power of two
  int32_t slots_offset, columns_offset, shares_offset;  // in shared memory; no shares where that is 0
  Step step;
};

struct ScaleArguments {
  const void* input;
  void* output;             // may be the input
  const float* grad_scale;  // [rows] or null
  const float* upstream;
  int64_t rows, columns, upstream_stride;
};

}  // namespace haframe
