#include "plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

namespace haframe {
namespace {

// No float32 sum runs over more terms than this, however wide the taxonomy is.
constexpr int32_t kFanOut = 64;

using Children = std::vector<std::vector<int32_t>>;

// A node of weight 0 under `like`, which changes no value. Returns its index.
int32_t add_pass_through(Tree& tree, int32_t like, int32_t begin, int32_t end, int32_t leaves) {
  tree.parent.push_back(like);
  tree.begin.push_back(begin);
  tree.end.push_back(end);
  tree.leaves.push_back(leaves);
  tree.rho.push_back(1);
  tree.theta.push_back(0);
  tree.weight.push_back(0);
  tree.level.push_back(tree.level[like]);
  tree.leaf_weight.push_back(tree.leaf_weight[like]);
  return static_cast<int32_t>(tree.parent.size()) - 1;
}

// Bounds the fan-out, and takes the leaves off every node too large for a piece.
Children regroup(Tree& tree, int32_t piece_size) {
  const auto count = static_cast<int32_t>(tree.parent.size());
  const int32_t most_leaves = std::min(kFanOut, piece_size);
  Children children(count);
  for (int32_t node = 1; node < count; ++node) children[tree.parent[node]].push_back(node);

  for (int32_t node = 0; node < count; ++node) {
    std::vector<int32_t> below;
    if (tree.leaves[node] > most_leaves || tree.end[node] - tree.begin[node] > piece_size) {
      const int32_t last = tree.begin[node] + std::exchange(tree.leaves[node], 0);
      for (int32_t begin = tree.begin[node]; begin < last; begin += most_leaves) {
        const int32_t end = std::min(last, begin + most_leaves);
        below.push_back(add_pass_through(tree, node, begin, end, end - begin));
        children.emplace_back();
      }
    }
    below.insert(below.end(), children[node].begin(), children[node].end());
    while (below.size() > kFanOut) {
      std::vector<int32_t> bundles;
      for (size_t first = 0; first < below.size(); first += kFanOut) {
        const size_t last = std::min(below.size(), first + kFanOut);
        bundles.push_back(add_pass_through(tree, node, tree.begin[below[first]], tree.end[below[last - 1]], 0));
        children.emplace_back(below.begin() + first, below.begin() + last);
        for (int32_t child : children.back()) tree.parent[child] = bundles.back();
      }
      below = std::move(bundles);
    }
    children[node] = std::move(below);
  }
  return children;
}

// `roots` and the descendants that `keep` accepts, level by level. Within a level, first children
// come before second ones, so that neighbours in a sweep rarely wait for each other's sum.
template <class Keep>
std::vector<int32_t> sweep_order(std::vector<int32_t> roots, const Children& children, Keep keep) {
  std::vector<int32_t> order = std::move(roots);
  std::vector<std::pair<size_t, int32_t>> level;
  for (size_t done = 0; done < order.size();) {
    level.clear();
    for (; done < order.size(); ++done) {
      const auto& below = children[order[done]];
      for (size_t rank = 0; rank < below.size(); ++rank) {
        if (keep(below[rank])) level.emplace_back(rank, below[rank]);
      }
    }
    std::sort(level.begin(), level.end());
    for (const auto& entry : level) order.push_back(entry.second);
  }
  return order;
}

Node<double> make_node(const Tree& tree, int32_t node, int32_t parent_slot) {
  return {parent_slot,      tree.begin[node], tree.end[node],    tree.rho[node],
          tree.theta[node], tree.level[node], tree.weight[node], std::sqrt(tree.leaf_weight[node])};
}

Coefficients<float> narrowed(const Coefficients<double>& wide) {
  Coefficients<float> narrow;
  narrow.nodes.reserve(wide.nodes.size());
  narrow.groups.reserve(wide.groups.size());
  for (const auto& n : wide.nodes) {
    narrow.nodes.push_back({n.parent, n.begin, n.end, float(n.rho), float(n.theta), float(n.level),
                            float(n.weight), float(n.leaf_theta)});
  }
  for (const auto& g : wide.groups) narrow.groups.push_back({g.slot, g.first, float(g.theta), float(g.rho)});
  narrow.signs.assign(wide.signs.begin(), wide.signs.end());
  return narrow;
}

}  // namespace

Plan::Plan(Tree tree, const std::vector<int8_t>& signs, std::vector<int32_t> label_positions, int32_t piece_size)
    : classes(static_cast<int32_t>(signs.size())), positions(std::move(label_positions)), leaf_slots(signs.size()) {
  std::vector<int32_t> depths(tree.parent.size());
  for (size_t node = 1; node < depths.size(); ++node) depth = std::max(depth, depths[node] = depths[tree.parent[node]] + 1);

  const Children children = regroup(tree, piece_size);
  const auto in_top = [&](int32_t node) { return tree.end[node] - tree.begin[node] > piece_size; };
  std::vector<int32_t> slot_of(tree.parent.size());
  const auto parent_slot = [&](int32_t node) { return node == 0 ? 0 : slot_of[tree.parent[node]]; };
  auto& nodes = wide_.nodes;

  // The top, and the subtrees that hang from it.
  std::vector<int32_t> subtrees;
  nodes.emplace_back();
  if (in_top(0)) {
    for (int32_t node : sweep_order({0}, children, in_top)) {
      slot_of[node] = static_cast<int32_t>(nodes.size());
      nodes.push_back(make_node(tree, node, parent_slot(node)));
      for (int32_t child : children[node]) {
        if (!in_top(child)) subtrees.push_back(child);
      }
    }
  } else {
    subtrees.push_back(0);
  }
  top = {0, 1, static_cast<int32_t>(nodes.size())};
  std::sort(subtrees.begin(), subtrees.end(), [&](int32_t a, int32_t b) { return tree.begin[a] < tree.begin[b]; });

  for (auto next = subtrees.begin(); next != subtrees.end();) {
    Piece piece{};
    piece.begin = tree.begin[*next];
    piece.first_slot = static_cast<int32_t>(nodes.size());
    piece.first_port = static_cast<int32_t>(port_targets.size());
    piece.first_group = static_cast<int32_t>(wide_.groups.size());
    piece.first_run = static_cast<int32_t>(runs.size());

    std::vector<int32_t> roots, root_ports;
    for (; next != subtrees.end() && tree.end[*next] - piece.begin <= piece_size; ++next) {
      if (roots.empty() || port_targets.back() != parent_slot(*next)) {
        port_targets.push_back(parent_slot(*next));
        nodes.emplace_back();
        ++piece.ports;
      }
      roots.push_back(*next);
      root_ports.push_back(piece.ports - 1);
      piece.end = tree.end[*next];
    }

    std::vector<int32_t> order = sweep_order(roots, children, [](int32_t) { return true; });
    piece.slots = piece.ports;
    for (size_t i = 0; i < order.size(); ++i) {
      slot_of[order[i]] = piece.slots++;
      nodes.push_back(make_node(tree, order[i], i < roots.size() ? root_ports[i] : parent_slot(order[i])));
    }

    // Nodes without leaves make groups of size 0, which start their sums like any other.
    std::sort(order.begin(), order.end(), [&](int32_t a, int32_t b) {
      return std::tie(tree.leaves[a], tree.begin[a], a) < std::tie(tree.leaves[b], tree.begin[b], b);
    });
    for (int32_t node : order) {
      const double theta = std::sqrt(tree.leaf_weight[node]);
      wide_.groups.push_back({slot_of[node], tree.begin[node] - piece.begin, theta, 1 / theta});
      std::fill_n(leaf_slots.begin() + tree.begin[node], tree.leaves[node], slot_of[node]);
      if (piece.runs == 0 || runs.back().size != tree.leaves[node]) {
        runs.push_back({tree.leaves[node], 0});
        ++piece.runs;
      }
      ++runs.back().groups;
    }
    most_slots = std::max(most_slots, piece.slots);
    most_leaves = std::max(most_leaves, piece.end - piece.begin);
    pieces.push_back(piece);
  }
  total_slots = static_cast<int32_t>(nodes.size());
  wide_.signs.assign(signs.begin(), signs.end());
  narrow_ = narrowed(wide_);
}

}  // namespace haframe
