// The tree, cut into pieces that fit the cache.
//
// A piece is a run of sibling subtrees, so its features are contiguous. It hangs from the top, the
// tree above the pieces, by a node of its own that changes no value. A small tree is one piece.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

namespace haframe {

// `TreeTables` or `ShardTables`, as in haframe_fast/tables.
struct Tree {
  std::vector<int32_t> parent, begin, end, leaves;  // by node, in depth-first order
  std::vector<double> rho, theta, weight, leaf_weight;
  std::vector<int32_t> signs, positions, ancestor_spans;
  int32_t total_classes;
  bool is_shard;
};

template <class Real>
struct Leaf {
  int32_t parent;  // a slot of its piece
  Real scale;      // sign * theta
  Real joins;      // 1 where the leaf before has the same parent, and else 0

  Real weight() const { return scale * scale; }
};

// A node with leaves keeps t times their weight, and b over it. Its rho and theta allow for that,
// so the sweeps need no other factor.
template <class Real>
struct Node {
  int32_t parent;       // an earlier slot of the same piece, or of the top
  int32_t first, size;  // the positions below, counted from the piece's begin
  Real rho, theta, weight;
  Real leaves, leaf_inverse;  // how many of those positions are its own leaves, and 1 / their weight
};

// Its slots are its nodes, parents before children. The first `uppers` include all with nodes below them.
struct Piece {
  int32_t begin, end;  // positions
  int32_t first_slot, uppers, slots;
};

template <class Real>
struct Tables {
  std::vector<Leaf<Real>> leaves;  // by position
  std::vector<Node<Real>> nodes;   // by slot: the top's, and then each piece's
};

class Plan {
 public:
  Plan(Tree tree, int32_t piece_size);

  template <class Real>
  const Tables<Real>& tables() const {
    return std::get<Tables<Real>>(tables_);
  }

  // The top's last slots stand for the pieces.
  int32_t top_slot(int64_t piece) const { return static_cast<int32_t>(top.slots - pieces.size() + piece); }

  int32_t classes, total_classes;
  int32_t parts = 0;  // of a shard, which are the top's slots from 1
  int32_t depth = 0, piece_depth = 0;
  int32_t most_slots = 0, most_leaves = 0;  // of any piece
  Piece top{};
  std::vector<Piece> pieces;
  std::vector<int32_t> positions;       // of each class
  std::vector<int32_t> ancestor_spans;  // the begin and end of each ancestor label

 private:
  std::tuple<Tables<double>, Tables<float>> tables_;
};

}  // namespace haframe
