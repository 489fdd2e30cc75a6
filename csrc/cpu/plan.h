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
  int32_t parent;      // an earlier slot of the same part
  int32_t begin, end;  // the positions below
  Real rho, theta, level, weight, leaf_theta;
};

// The leaf children of one slot.
template <class Real>
struct Group {
  int32_t slot;
  int32_t first;  // counted from the piece's begin
  Real theta, rho;
};

// Consecutive groups of one size. Loops over a run have no branch to mispredict.
struct Run {
  int32_t size, groups;
};

// The slots of a piece or of the top: first the ports, then the nodes, parents before children.
struct Part {
  int32_t first_slot, ports, slots;
};

struct Piece : Part {
  int32_t begin, end;
  int32_t first_port, first_group, first_run, runs;
};

template <class Real>
struct Coefficients {
  std::vector<Node<Real>> nodes;  // by slot
  std::vector<Group<Real>> groups;
  std::vector<Real> signs;  // by position
};

class Plan {
 public:
  Plan(Tree tree, const std::vector<int8_t>& signs, std::vector<int32_t> positions, int32_t piece_size);

  template <class Real>
  const Coefficients<Real>& coefficients() const;

  int32_t classes;
  int32_t depth = 0;
  Part top{};  // its one port is the root's parent, where every downward sum is 0
  std::vector<Piece> pieces;
  std::vector<Run> runs;
  std::vector<int32_t> port_targets;  // the slot in the top that each port stands for
  std::vector<int32_t> positions;     // of each label
  std::vector<int32_t> leaf_slots;    // the slot of each position's parent within its piece
  int32_t total_slots = 0, most_slots = 0, most_leaves = 0;

 private:
  Coefficients<double> wide_;
  Coefficients<float> narrow_;
};

template <>
inline const Coefficients<double>& Plan::coefficients<double>() const { return wide_; }
template <>
inline const Coefficients<float>& Plan::coefficients<float>() const { return narrow_; }

}  // namespace haframe
