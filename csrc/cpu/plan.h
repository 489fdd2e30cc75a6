// The tree, cut into pieces that fit the cache.
//
// A piece is a run of whole subtrees, so its features are contiguous. The nodes above the pieces
// form the top, which has no leaves of its own. A piece talks to the top through ports: local
// stand-ins for the top nodes from which its subtrees hang. A small tree is one piece.
#pragma once

#include <cstdint>
#include <vector>

namespace haframe {

// The branching nodes in depth-first order, as in frame/tables.py.
struct Tree {
  std::vector<int32_t> parent, begin, end, leaves;
  std::vector<double> rho, theta, level, weight, leaf_weight;
};

template <class Real>
struct Node {
  int32_t parent;       // an earlier slot of the same piece
  int32_t first, size;  // the positions below, counted from the piece's begin
  int32_t leaves;       // the first so many of them are this node's own children
  Real rho, theta, level, weight, leaf_rho, leaf_theta;
};

// A piece's slots are its ports and then its nodes, parents before children. Most nodes have only
// leaves below them, and few. Those come last, by size, so that their loops can be unrolled.
struct Piece {
  int32_t begin, end;  // positions
  int32_t first_slot, first_port;
  // Where each kind of slot ends: ports, nodes above other nodes, nodes of many leaves, and of 4, 3 and 2.
  int32_t ports, uppers, wide, fours, threes, slots;
};

template <class Real>
struct Coefficients {
  std::vector<Node<Real>> nodes;  // by slot
  std::vector<Real> signs;        // by position
};

class Plan {
 public:
  Plan(Tree tree, const std::vector<int8_t>& signs, std::vector<int32_t> positions, int32_t piece_size);

  template <class Real>
  const Coefficients<Real>& coefficients() const;

  int32_t classes, depth;
  Piece top{};  // its one port is the root's parent, where every downward sum is 0
  std::vector<Piece> pieces;
  std::vector<int32_t> port_targets;  // the slot in the top that each port stands for
  std::vector<int32_t> positions;     // of each label
  std::vector<int32_t> leaf_slots;    // the slot of each position's parent within its piece
  int32_t total_slots = 0, most_slots = 0, most_leaves = 0;

 private:
  Coefficients<double> wide_;
  Coefficients<float> narrow_;
};

template <>
inline const Coefficients<double>& Plan::coefficients<double>() const {
  return wide_;
}
template <>
inline const Coefficients<float>& Plan::coefficients<float>() const {
  return narrow_;
}

}  // namespace haframe
