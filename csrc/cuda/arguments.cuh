// What Python hands to the kernels. backends/cuda/layout.py fills the tables, and arguments.py packs
// the arguments; a change here raises kInterfaceVersion.
//
// A row's positions are cut into tiles, of which a resident row has one. A tile is a forest whose
// roots are its pieces. Up to 24 sibling leaves form a group, which one thread handles. Nodes and
// groups each have a slot in shared memory, as tile.cuh lays out.
#pragma once

#include "platform.cuh"

namespace haframe {

// The columns of a tile that lie below a slot.
struct Range {
  uint32_t bits;
  HF_DEVICE int begin() const { return opaque(bits & 0xffff); }
  HF_DEVICE int end() const { return opaque(bits >> 16); }
  HF_DEVICE int count() const { return end() - begin(); }
};

// A node with only a few leaves below it is no more than its group, with kappa = theta[node] / theta.
// Any other group has kappa = 0 and hangs below its node.
struct alignas(16) Group {
  Range range;
  int32_t parent;
  float theta;  // of each leaf
  float kappa;
};

// The same group as the read pass takes it, in powers of two. Rounded on the host, these constants
// carry no bias that the many groups of one kind would add up.
struct alignas(16) RisingGroup {
  Range range;
  float slope;    // theta log2(e)
  float to_mean;  // from the mean of slope sign x to mean(w)
  float of_mean;  // from mean(w) to what the group's node adds to each exponent
};

// A node as each of the two sweeps reads it. A piece is a node with theta = 0 and no parent.
struct alignas(16) RisingNode {
  Range range;
  uint32_t edges;  // its first Edge times 32, plus their number
  float theta, inv_count;
  HF_DEVICE int children() const { return edges & 31; }
};

struct alignas(16) FallingNode {
  Range range;
  int32_t parent;
  float theta, rho;
};

// A node's edges lie this far apart, so that neighbouring threads read neighbouring edges.
constexpr int kEdgeStride = kWarp;

struct alignas(8) Edge {
  uint32_t bits;
  float factor;  // the child adds this times its t to its parent's; a group's t stands for its mean
  HF_DEVICE int slot() const { return opaque(bits >> 16); }
  HF_DEVICE uint16_t count() const { return static_cast<uint16_t>(bits); }
};

// The weights c of a group's node, or 0, and of each of its leaves.
struct alignas(16) Weights {
  double own, leaf;
};

struct Piece {
  int32_t slot, parent;  // the parent is a node of the top
};

struct Tile {
  int32_t begin, columns;
  int32_t first_group, groups;
  int32_t first_node, nodes;
  int32_t first_level, levels;
  int32_t first_piece, pieces;
  int32_t group_slots;  // the first of them
};

// A node of the top spans several tiles, or is so high that float32 would drift on the way to it.
struct TopNode {
  int32_t first_child, children, parent;
  int32_t part;  // which of a shard's parts it is, or -1
  double count, weight, theta, rho;
};

struct alignas(8) Span {
  int32_t begin, end;
};

struct Tables {
  const Tile* tiles;
  const Group* groups;
  const RisingGroup* rising_groups;
  const RisingNode* rising;
  const FallingNode* falling;
  const Edge* edges;
  const Weights* group_weights;
  const double* node_weights;
  const int32_t* levels;  // for each tile: the first node of each height, and the end of the last
  const Piece* pieces;
  const TopNode* top_nodes;        // by height, so the root is last
  const int32_t* top_levels;       // as `levels`
  const int32_t* top_children;     // the top's nodes count first, and then the pieces
  const uint16_t* signs;           // by position: 0x8000 for a minus
  const int32_t* labels;           // by position
  const int32_t* sorted_labels;    // ascending within each tile
  const uint16_t* sorted_columns;  // where those lie in their tile
  const Span* spans;               // by label, ancestor labels too: the positions that it names
  const double* similarity_norms;  // by label: |S[k]|^2
  int32_t classes, parts, top_node_count, top_level_count;
  int64_t top_slot_count;  // nodes and pieces
};

// These two are the tuples of the same names in interface/backend.py, which defines their fields.
struct Summary {
  double upward, norm_squared, log_others, log_named, z, zz, s, ss, zs, mass, tau, tau_z;
};

struct Coefficients {
  double others, others_shift, named, named_shift, of_z, of_s, of_tau, constant, downward, of_x;
};

union TopSlot {
  Summary summary;
  Coefficients coefficients;  // on the way down
};

// The leaves that a row's target names. Among probabilities that is the likeliest class.
struct Label {
  Span span;         // (-1, -1) for none
  float mass;        // the weight of a class, and else 0
  float own;         // the named leaves' share of tau, which the summaries leave out
  int32_t counted;   // 0 for an ignored row
  double norms = 0;  // sum(mass |S[k]|^2) of probabilities
};

static_assert(sizeof(TopSlot) == 96 && sizeof(Label) == 32, "Python allocates them");

enum Job : int64_t { kLoss, kLogits, kTranspose, kShardSummaries, kShardGradient };

// A resident row takes one launch. A streamed row takes kRead, the top's kernel, and kWrite.
enum Step : int32_t { kResident, kRead, kWrite };

// Where the divisor of the mean comes from.
enum Divisor : int32_t { kOne, kRows, kCounted, kStored };

// Where the arrays that follow the slots begin in shared memory.
struct Offsets {
  int32_t levels, paths, columns, targets, shares;
};

struct Arguments {
  Tables tables;

  const void* input;           // [total_rows, classes]
  void* output;                // the product or the gradient; may be null
  const int64_t* labels;       // [total_rows], or for a shard [total_rows, 3]; or else
  const float* probabilities;  // [total_rows, classes]
  const float* weight;         // may be null
  const double* term_weights;  // alpha and beta
  float* grad_scale;           // for float16
  float* row_terms;            // [2, total_rows]
  float* loss;                 // [total_rows], or the reduced loss
  float* terms;                // the reduced terms; null where nothing is reduced
  double* stored_divisor;
  void* parts;  // [total_rows, parts] summaries or coefficients

  // Scratch memory for the rows of this launch.
  TopSlot* top_slots;  // [rows, top_slot_count]
  Label* likeliest;    // [rows], for probabilities

  Job job;
  int64_t ignore_index;
  float smoothing, floor;  // floor is smoothing / K
  int32_t label_count;
  Divisor divisor;

  int32_t total_rows, first_row, rows;  // only offsets of elements need 64 bits
  Step step;
  Offsets offsets;
  int32_t stride;  // from row to row of the features and their gradient. Other rows are packed
};

struct ScaleArguments {
  const void* input;
  void* output;             // may be the input
  const float* grad_scale;  // [rows] or null
  const float* upstream;
  int64_t rows, columns, upstream_stride;
};

}  // namespace haframe
