#include "plan.h"

#include <algorithm>
#include <cmath>
#include <iterator>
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
        bundles.push_back(
            add_pass_through(tree, node, tree.begin[below[first]], tree.end[below[last - 1]], 0));
        children.emplace_back(below.begin() + first, below.begin() + last);
        for (int32_t child : children.back()) tree.parent[child] = bundles.back();
      }
      below = std::move(bundles);
    }
    children[node] = std::move(below);
  }
  return children;
}

// `roots` and the descendants that `keep` accepts, parents before children.
template <class Keep>
std::vector<int32_t> descendants(std::vector<int32_t> found, const Children& children, Keep keep) {
  for (size_t done = 0; done < found.size(); ++done) {
    const auto& below = children[found[done]];
    std::copy_if(below.begin(), below.end(), std::back_inserter(found), keep);
  }
  return found;
}

// Orders nodes as slots: from the highest down, and among equals by their number of leaves. Then
// first children come before second ones, so that neighbours rarely wait for the same parent's sum.
class SlotOrder {
 public:
  SlotOrder(const Tree& tree, const Children& children) : keys_(children.size()) {
    const auto all = descendants({0}, children, [](int32_t) { return true; });
    for (auto node = all.rbegin(); node != all.rend(); ++node) {
      Key& key = keys_[*node];
      const auto& below = children[*node];
      key.leaves = tree.leaves[*node] == 1 && below.empty() ? kFanOut : tree.leaves[*node];  // not unrolled
      key.begin = tree.begin[*node];
      for (auto child = below.begin(); child != below.end(); ++child) {
        Key& own = keys_[*child];
        key.height = std::max(key.height, own.height + 1);
        own.turn = std::count_if(below.begin(), child, [&](int32_t earlier) {
          return keys_[earlier].height == own.height && keys_[earlier].leaves == own.leaves;
        });
      }
    }
  }

  int32_t depth() const { return keys_[0].height + 1; }

  void sort(std::vector<int32_t>& nodes) const {
    std::sort(nodes.begin(), nodes.end(), [&](int32_t first, int32_t second) {
      const Key &a = keys_[first], &b = keys_[second];
      return std::tie(b.height, b.leaves, a.turn, a.begin) < std::tie(a.height, a.leaves, b.turn, b.begin);
    });
  }

  // How many of `nodes` have other nodes below them, or more leaves than `leaves`.
  int32_t count_above(const std::vector<int32_t>& nodes, int32_t leaves) const {
    return std::count_if(nodes.begin(), nodes.end(),
                         [&](int32_t node) { return keys_[node].height > 0 || keys_[node].leaves > leaves; });
  }

 private:
  struct Key {
    int32_t height, leaves, turn, begin;
  };
  std::vector<Key> keys_;
};

Coefficients<float> narrowed(const Coefficients<double>& wide) {
  Coefficients<float> narrow;
  narrow.nodes.reserve(wide.nodes.size());
  for (const auto& n : wide.nodes) {
    narrow.nodes.push_back({n.parent, n.first, n.size, n.leaves, float(n.rho), float(n.theta), float(n.level),
                            float(n.weight), float(n.leaf_rho), float(n.leaf_theta)});
  }
  narrow.signs.assign(wide.signs.begin(), wide.signs.end());
  return narrow;
}

}  // namespace

Plan::Plan(Tree tree, const std::vector<int8_t>& signs, std::vector<int32_t> label_positions,
           int32_t piece_size)
    : classes(static_cast<int32_t>(signs.size())),
      positions(std::move(label_positions)),
      leaf_slots(signs.size()) {
  const Children children = regroup(tree, piece_size);
  const SlotOrder order(tree, children);
  depth = order.depth();
  const auto in_top = [&](int32_t node) { return tree.end[node] - tree.begin[node] > piece_size; };
  std::vector<int32_t> parent_slot(children.size());

  // Gives slots to `members`, whose roots have their ports in `parent_slot` already.
  const auto fill = [&](Piece& piece, std::vector<int32_t> members) {
    order.sort(members);
    piece.first_slot = static_cast<int32_t>(wide_.nodes.size());
    piece.slots = piece.ports;
    wide_.nodes.resize(piece.first_slot + piece.ports);
    for (int32_t node : members) {
      const double leaf_theta = std::sqrt(tree.leaf_weight[node]);
      wide_.nodes.push_back({parent_slot[node], tree.begin[node] - piece.begin,
                             tree.end[node] - tree.begin[node], tree.leaves[node], tree.rho[node],
                             tree.theta[node], tree.level[node], tree.weight[node], 1 / leaf_theta,
                             leaf_theta});
      std::fill_n(leaf_slots.begin() + tree.begin[node], tree.leaves[node], piece.slots);
      for (int32_t child : children[node]) parent_slot[child] = piece.slots;
      ++piece.slots;
    }
    piece.uppers = piece.ports + order.count_above(members, kFanOut);
    piece.wide = piece.ports + order.count_above(members, 4);
    piece.fours = piece.ports + order.count_above(members, 3);
    piece.threes = piece.ports + order.count_above(members, 2);
  };

  std::vector<int32_t> above, subtrees{0};
  if (in_top(0)) {
    above = descendants({0}, children, in_top);
    subtrees.clear();
    for (int32_t node : above)
      std::remove_copy_if(children[node].begin(), children[node].end(), std::back_inserter(subtrees), in_top);
    std::sort(subtrees.begin(), subtrees.end(),
              [&](int32_t a, int32_t b) { return tree.begin[a] < tree.begin[b]; });
  }
  top.ports = 1;
  fill(top, above);

  for (auto next = subtrees.begin(); next != subtrees.end();) {
    Piece piece{};
    piece.begin = tree.begin[*next];
    piece.first_port = static_cast<int32_t>(port_targets.size());
    const auto first = next;
    for (; next != subtrees.end() && tree.end[*next] - piece.begin <= piece_size; ++next) {
      if (next == first || port_targets.back() != parent_slot[*next]) {
        port_targets.push_back(parent_slot[*next]);
        ++piece.ports;
      }
      parent_slot[*next] = piece.ports - 1;
      piece.end = tree.end[*next];
    }
    fill(piece, descendants({first, next}, children, [](int32_t) { return true; }));
    most_slots = std::max(most_slots, piece.slots);
    most_leaves = std::max(most_leaves, piece.end - piece.begin);
    pieces.push_back(piece);
  }
  total_slots = static_cast<int32_t>(wide_.nodes.size());
  wide_.signs.assign(signs.begin(), signs.end());
  narrow_ = narrowed(wide_);
}

}  // namespace haframe
