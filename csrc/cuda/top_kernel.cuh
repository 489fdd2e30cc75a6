// Joins the tiles of a streamed row, by sweeping the top tree in device memory, in float64.
#pragma once

#include "row.cuh"
#include "sweeps.cuh"

namespace haframe {

template <class Value, class Op>
HF_DEVICE float over_tiles(const Arguments& args, float start, Value value, Op op) {
  const Sums* tiles = args.tile_sums + int64_t{blockIdx.x} * args.tables.tile_count;
#pragma unroll 1
  for (int t = thread(); t < args.tables.tile_count; t += threads()) start = op(start, value(tiles[t]));
  return block_reduce(start, op);
}

HF_DEVICE void start_streamed_row(const Arguments& args, bool summarised) {
  const float x_x = over_tiles(args, 0.0f, [](const Sums& tile) { return tile.x_x; }, Add());
  if (thread() > 0) return;
  Row state = summarised ? args.row_states[blockIdx.x] : labelled_row(args, blockIdx.x);
  set_norm(state, x_x, static_cast<float>(args.mix[0]));
  args.row_states[blockIdx.x] = state;
}

// Also turns each port's two sums into u.
HF_DEVICE void finish_streamed_row(const Arguments& args, TopSlot* ports) {
  const auto total = [&](auto value) { return over_tiles(args, 0.0f, value, Add()); };
  Row state = args.row_states[blockIdx.x];
  Sums sums{};
  sums.shift = over_tiles(args, kLowestShift, [](const Sums& tile) { return tile.shift; }, Larger());
  sums.rest = total([&](const Sums& tile) { return tile.rest * exp2f(tile.shift - sums.shift); });
  sums.r_r = total([](const Sums& tile) { return tile.r_r; });
  sums.r_s = total([](const Sums& tile) { return tile.r_s; });
  sums.tau_z = total([](const Sums& tile) { return tile.tau_z; });
  sums.s_s = total([](const Sums& tile) { return tile.s_s; });
  sums.label_logit = total([](const Sums& tile) { return tile.label_logit; });
  finish_row(args, blockIdx.x, thread() == 0, state, sums, static_cast<float>(args.mix[0]),
             static_cast<float>(args.mix[1]), args.output ? mean_factor(args) : 1.0f);
  if (!args.output) return;
  if (thread() == 0) args.row_states[blockIdx.x] = state;

  const Sums* tiles = args.tile_sums + int64_t{blockIdx.x} * args.tables.tile_count;
#pragma unroll 1
  for (int p = thread(); p < args.tables.top_slots - args.tables.top_nodes; p += threads()) {
    const float softmax_grad =
        state.softmax_grad * exp2f(tiles[args.tables.ports[p].tile].shift - sums.shift);
    const double linear = ports[p].first[0] + (p == state.place.port ? state.label_grad : 0.0f);
    ports[p] = {{state.scale * linear + softmax_grad * ports[p].second[0]}, {0.0f}};
  }
}

// Grid: rows. `step` names the launch before this one.
__global__ void __launch_bounds__(256, 2) top_kernel(const __grid_constant__ Arguments args) {
  const Tables& tables = args.tables;
  const Tile top = tables.tiles[tables.tile_count];
  const Forest<1, int32_t, double> forest{top,
                                          tables.top_tree,
                                          tables.levels,
                                          tables.top_quads,
                                          args.top_slots + int64_t{blockIdx.x} * tables.top_slots,
                                          args.top_above + int64_t{blockIdx.x} * tables.top_nodes};
  if (args.step == kScore) {
    finish_streamed_row(args, forest.slots + tables.top_nodes);
    if (!args.output) return;
  } else {
    if (thread() == 0) forest.slots[0] = forest.above[0] = TopSlot{};
    if (args.mix) start_streamed_row(args, args.shares_offset != 0);
  }
  __syncthreads();
  const bool forward = args.step == kGather && !args.transpose;
  forest.up(forward);
  if (forward) {
    forest.down_forward();
  } else {
    forest.down_backward({{1}, {0}});
  }
}

}  // namespace haframe
