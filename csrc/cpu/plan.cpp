#include "plan.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

namespace haframe {
namespace {

// No node sums more terms than this in float32, however wide the taxonomy is.
constexpr int32_t kFanOut = 64;

using Nodes = std::vector<int32_t>;

// The tree with further nodes of weight 0: one above each piece, and those that bound the fan-out.
class Cut {
 public:
  Cut(Tree& tree, int32_t piece_size) : children(tree.parent.size()), tree_(tree), piece_size_(piece_size) {
    const auto count = static_cast<int32_t>(tree.parent.size());
    for (int32_t node = 0; node < count; ++node) {
      if (node > 0) children[tree.parent[node]].push_back(node);
      in_top.push_back(tree.end[node] - tree.begin[node] > piece_size ||
                       (tree.is_shard && tree.parent[node] <= 0));
    }
    for (int32_t node = tree.is_shard ? 1 : 0; node < count; ++node) {
      Nodes below = split_leaves(node);
      below.insert(below.end(), children[node].begin(), children[node].end());
      below = bundled(in_top[node] ? with_pieces(below) : std::move(below), in_top[node]);
      children[node] = std::move(below);
    }
    root = in_top[0] ? 0 : with_pieces({0})[0];
    std::sort(pieces.begin(), pieces.end(),
              [&](int32_t a, int32_t b) { return tree.begin[a] < tree.begin[b]; });
  }

  // `node` and those below it, level by level.
  Nodes subtree(int32_t node) const {
    Nodes found{node};
    for (size_t done = 0; done < found.size(); ++done)
      found.insert(found.end(), children[found[done]].begin(), children[found[done]].end());
    return found;
  }

  std::vector<Nodes> children;
  std::vector<bool> in_top;
  Nodes pieces;
  int32_t root;

 private:
  int32_t add(int32_t begin, int32_t end, Nodes below, bool top, double leaf_weight = 1) {
    tree_.begin.push_back(begin);
    tree_.end.push_back(end);
    tree_.leaves.push_back(below.empty() ? end - begin : 0);
    tree_.rho.push_back(1);
    tree_.theta.push_back(0);
    tree_.weight.push_back(0);
    tree_.leaf_weight.push_back(leaf_weight);
    in_top.push_back(top);
    children.push_back(std::move(below));
    return static_cast<int32_t>(children.size()) - 1;
  }

  int32_t add_above(const Nodes& run, bool top) {
    return add(tree_.begin[run.front()], tree_.end[run.back()], run, top);
  }

  // Takes the leaves off a node that is in the top or has too many.
  Nodes split_leaves(int32_t node) {
    Nodes groups;
    if (!in_top[node] && tree_.leaves[node] <= kFanOut) return groups;
    const int32_t end = tree_.begin[node] + std::exchange(tree_.leaves[node], 0);
    for (int32_t begin = tree_.begin[node], most = std::min(kFanOut, piece_size_); begin < end; begin += most)
      groups.push_back(add(begin, std::min(end, begin + most), {}, false, tree_.leaf_weight[node]));
    return groups;
  }

  Nodes bundled(Nodes siblings, bool top) {
    if (siblings.size() <= kFanOut) return siblings;
    Nodes bundles;
    for (size_t first = 0; first < siblings.size(); first += kFanOut) {
      const size_t last = std::min(siblings.size(), first + kFanOut);
      bundles.push_back(add_above({siblings.begin() + first, siblings.begin() + last}, top));
    }
    return bundled(std::move(bundles), top);
  }

  // Replaces the runs of `siblings` that are not in the top by pieces.
  Nodes with_pieces(const Nodes& siblings) {
    Nodes result;
    for (auto next = siblings.begin(); next != siblings.end();) {
      const auto first = next++;
      if (in_top[*first]) {
        result.push_back(*first);
        continue;
      }
      while (next != siblings.end() && tree_.end[*next] - tree_.begin[*first] <= piece_size_) ++next;
      pieces.push_back(add_above(bundled({first, next}, false), false));
      result.push_back(pieces.back());
    }
    return result;
  }

  Tree& tree_;
  int32_t piece_size_;
};

Tables<float> narrowed(const Tables<double>& wide) {
  Tables<float> narrow;
  narrow.leaves.reserve(wide.leaves.size());
  narrow.nodes.reserve(wide.nodes.size());
  for (const auto& leaf : wide.leaves)
    narrow.leaves.push_back({leaf.parent, float(leaf.scale), float(leaf.joins)});
  for (const auto& n : wide.nodes) {
    narrow.nodes.push_back({n.parent, n.first, n.size, float(n.rho), float(n.theta), float(n.weight),
                            float(n.leaves), float(n.leaf_inverse)});
  }
  return narrow;
}

}  // namespace

Plan::Plan(Tree tree, int32_t piece_size)
    : classes(static_cast<int32_t>(tree.signs.size())),
      total_classes(tree.total_classes),
      positions(std::move(tree.positions)),
      ancestor_spans(std::move(tree.ancestor_spans)) {
  const Cut cut(tree, piece_size);
  const Nodes all = cut.subtree(cut.root);
  Nodes parent(all.size()), height(all.size()), turn(all.size()), slot(all.size());
  for (auto node = all.rbegin(); node != all.rend(); ++node) {
    int32_t count = 0;
    for (int32_t child : cut.children[*node]) {
      parent[child] = *node, turn[child] = count++;
      height[*node] = std::max(height[*node], height[child] + 1);
    }
  }
  const auto unit = [&](int32_t node) { return tree.leaves[node] ? tree.leaf_weight[node] : 1; };

  Tables<double>& wide = std::get<0>(tables_);
  wide.leaves.resize(classes);
  const auto place = [&](const Nodes& members) {
    Piece piece{tree.begin[members[0]], tree.end[members[0]], static_cast<int32_t>(wide.nodes.size()), 1,
                static_cast<int32_t>(members.size())};
    for (int32_t at = 0; at < piece.slots; ++at) {
      const int32_t node = members[at], above = at ? parent[node] : node, begin = tree.begin[node];
      slot[node] = at;
      piece.uppers = std::max(piece.uppers, slot[above] + 1);
      wide.nodes.push_back({slot[above], begin - piece.begin, tree.end[node] - begin,
                            tree.rho[node] * unit(above) / unit(node), tree.theta[node] / unit(node),
                            tree.weight[node], double(tree.leaves[node]), 1 / unit(node)});
      for (int32_t position = begin; position < begin + tree.leaves[node]; ++position)
        wide.leaves[position] = {at, tree.signs[position] * std::sqrt(unit(node)), double(position > begin)};
    }
    return piece;
  };

  Nodes upper;
  for (int32_t node : all) {
    if (cut.in_top[node]) upper.push_back(node);
  }
  upper.insert(upper.end(), cut.pieces.begin(), cut.pieces.end());
  top = place(upper);
  depth = height[cut.root];
  if (tree.is_shard) parts = static_cast<int32_t>(cut.children[0].size());

  for (int32_t root : cut.pieces) {
    // First children come before second ones, so that neighbours rarely wait for the same parent's sum.
    Nodes members = cut.subtree(root);
    std::stable_sort(members.begin(), members.end(), [&](int32_t a, int32_t b) {
      return std::tie(height[b], turn[a]) < std::tie(height[a], turn[b]);
    });
    pieces.push_back(place(members));
    piece_depth = std::max(piece_depth, height[root]);
    most_slots = std::max(most_slots, pieces.back().slots);
    most_leaves = std::max(most_leaves, pieces.back().end - pieces.back().begin);
  }
  std::get<1>(tables_) = narrowed(wide);
}

}  // namespace haframe
