// The loss, its gradient and the logits of R rows at a time.
#pragma once

#include "loss_passes.cuh"

namespace haframe {

template <class T, int R, bool Streamed, bool Soft>
struct LossBlock {
  using Passes = LossPasses<T, R, Streamed, Soft>;

  const Arguments& args;
  const TileView<T, R, Streamed>& view;
  const Passes passes{args, view};

  // Each row has a leader for its scalar work, in the last warp: the first runs the narrow levels.
  static HF_DEVICE int led_row() { return threads() - 1 - thread(); }
  static HF_DEVICE bool leads() { return led_row() < R; }
  static HF_DEVICE Row& led_state() { return Passes::row(led_row()); }

  HF_DEVICE void load() const {
    if (leads()) {
      const int row = view.pack.row(led_row());
      led_state() =
          Soft || (Streamed && args.step != kGather) ? args.row_states[row] : labelled_row(args, row);
      if (Streamed && args.step == kWrite) {  // the tile keeps the shift with which it was scored
        const float shift = tile_sums().shift;
        led_state().softmax_grad *= exp2f(shift - led_state().shift);
        led_state().shift = shift;
      }
    }
    view.transfers().load_features(args.input);
    if constexpr (Soft) passes.load_shares();
  }

  // False if this launch has no more to do for these rows.
  HF_DEVICE bool sweep_forward() const {
    passes.gather();
    __syncthreads();  // nodes read their groups' slots
    view.forest().up(true);
    if (leads() && (!Streamed || args.step == kGather)) {
      const float x_x = collect(Add());
      if (!Streamed) {
        set_norm(led_state(), x_x, header().alpha);
      } else if (view.pack.has(led_row())) {
        tile_sums().x_x = x_x;
      }
    }
    if (Streamed && args.step == kGather) {
      view.export_ports();
      return false;
    }
    if (Streamed) view.import_ports(true);
    view.forest().down_forward();
    return true;
  }

  // Logits of ordinary size need no shift, so the first try spares the search for the largest.
  // Returns whether every row's terms stayed well within float32.
  HF_DEVICE bool score(bool second_try) const {
    if (second_try) {
      passes.find_largest();
      __syncthreads();
      if (leads() && !header().shift_is_safe[led_row()]) led_state().shift = collect(Larger());
      __syncthreads();
    }
    passes.score();
    __syncthreads();  // the leaders read every warp's sums
    if (leads()) {
      const Sums sums = Passes::collect_scores(led_row());
      header().shift_is_safe[led_row()] = second_try || (Streamed && args.step == kWrite) ||
                                          !led_state().counted ||
                                          (sums.rest > 0x1p-24f && sums.rest < 0x1p40f);
      conclude(sums);
    }
    __syncthreads();
    bool safe = true;
    HF_EACH_ROW(r) safe &= header().shift_is_safe[r] != 0;
    return safe;
  }

  HF_DEVICE void sweep_backward() const {
    view.forest().up(false);
    if (Streamed && args.step == kScore) {
      view.export_ports();
      return;
    }
    if (Streamed && args.step == kWrite) view.import_ports(false);
    Slot<R> weights;
    HF_EACH_ROW(r) weights.first[r] = Passes::row(r).scale, weights.second[r] = Passes::row(r).softmax_grad;
    view.forest().down_backward(weights);
    passes.write_gradient();
    __syncthreads();  // threads go from groups to columns
    unsigned counted = 0;
    HF_EACH_ROW(r) counted |= Passes::row(r).counted << r;
    view.transfers().store_features(args.output, counted);
  }

  HF_DEVICE void store_logits() const {
    if (args.output && !Streamed) {  // the gradient has replaced the features, which L2 still has
      __syncthreads();
      view.transfers().load_features(args.input);
      __syncthreads();
    }
    view.write_logits();
    __syncthreads();
    view.transfers().store_classes(args.logits);
  }

 private:
  HF_DEVICE Sums& tile_sums() const {
    return args.tile_sums[int64_t{view.pack.row(led_row())} * args.tables.tile_count + blockIdx.y];
  }

  template <class Op>
  static HF_DEVICE float collect(Op op) {
    float value = header().of_warp[0][led_row()];
#pragma unroll 4
    for (int w = 1; w < warps(); ++w) value = op(value, header().of_warp[w][led_row()]);
    return value;
  }

  HF_DEVICE void conclude(const Sums& sums) const {
    const int r = led_row();
    Row& state = led_state();
    if (Streamed && args.step == kScore) {
      if (view.pack.has(r)) tile_sums() = sums;
      return;
    }
    if (!Streamed) {
      finish_row(args, view.pack.row(r), view.pack.has(r), state, sums, header().alpha, header().beta,
                 header().mean_factor);
    }
    const Tile tile = view.tile();
    const int group = state.place.group - tile.first_group;
    if (group >= 0 && group < tile.groups) view.slots()[tile.nodes + group].first[r] += state.label_grad;
  }
};

// Grid: (blocks that share the rows, tiles). A streamed row takes kGather, kScore and, for a
// gradient, kWrite; each repeats the steps before it, since nothing as large as a row is kept.
template <class T, int R, bool Streamed, bool Soft>
__global__ void __launch_bounds__(R > 2 ? 512 : 1024, 1) loss_kernel(const __grid_constant__ Arguments args) {
  const float factor = !Streamed && args.output ? mean_factor(args) : 1.0f;
  if (thread() == 0) {
    header().alpha = static_cast<float>(args.mix[0]);
    header().beta = static_cast<float>(args.mix[1]);
    header().mean_factor = factor;
  }
  TileView<T, R, Streamed>::open(args);
#pragma unroll 1
  for (int index = blockIdx.x; Pack<R>(args, index).has(0); index += gridDim.x) {
    const TileView<T, R, Streamed> view(args, index, args.input);
    const LossBlock<T, R, Streamed, Soft> block{args, view};
    block.load();
    view.transfers().prefetch(args.input, Pack<R>(args, index + gridDim.x));
    __syncthreads();  // threads go from columns to groups

#pragma unroll 1
    for (bool second_try = false; block.sweep_forward() && !block.score(second_try);) second_try = true;
    if (Streamed && args.step == kGather) continue;
    if (args.output) block.sweep_backward();
    if (args.logits && (!Streamed || args.step != kWrite)) block.store_logits();
    __syncthreads();  // the next pack overwrites the columns
  }
}

}  // namespace haframe
