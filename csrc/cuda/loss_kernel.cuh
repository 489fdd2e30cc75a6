// The loss and its gradient, or a shard's share of them, for R rows at a time.
#pragma once

#include "read_pass.cuh"
#include "transfers.cuh"
#include "write_pass.cuh"

namespace haframe {

template <class T, int R, bool Soft>
HF_DEVICE void load_targets(const Arguments& args, const TileView<T, R>& view) {
  const Targets<T, R, Soft> targets{args, view};
  if (Soft || thread() < R) {
    Label label = read_label(args, view.row(thread() % R));
    label.span.begin -= view.tile().begin, label.span.end -= view.tile().begin;
    if (thread() < R) {
      RowState& state = view.state(thread());
      state.label = label, state.path_s = 0, state.path_slot = state.named_group = -1;
#pragma unroll 1
      for (int level = 0; !Soft && level <= view.tile().levels; ++level)
        targets.paths()[level * R + thread()].slot = -1;
    }
    if constexpr (Soft) {
      const float* row = args.probabilities ? args.probabilities + view.class_offset(0) : nullptr;
      Transfers<T, R>{view}.each_class([&](int k, int j) {
        targets.shares()[j] = row                     ? __ldg(row + k) * weight_of(args, k)
                              : j == label.span.begin ? label.mass
                                                      : 0.0f;
      });
    }
  }
}

// Grid: (tiles, blocks that share the rows). kWrite repeats the read pass, since nothing as large as
// a row is kept between launches.
template <class T, int R, bool Soft>
__global__ void __launch_bounds__(R > 2 || Soft ? 512 : 768, 1)
    loss_kernel(const __grid_constant__ Arguments args) {
  TileView<T, R>::open(args);
  const float factor = args.step == kResident && args.output ? mean_factor(args) : 1.0f;

#pragma unroll 1
  for (int first = blockIdx.y * R; first < args.rows; first += gridDim.y * R) {
    __syncthreads();  // the header is written, and the last pack has left
    const TileView<T, R> view{args, first};
    const Transfers<T, R> transfers{view};
    load_targets<T, R, Soft>(args, view);
    transfers.load_features(args.input);
    transfers.prefetch(args.input);
    __syncthreads();  // threads go from columns to groups

    ReadPass<T, R, Soft> read{args, view};
    const bool met_large = read.read_groups();
    read.read_nodes();
    const Totals totals = read.add_up();

    const WritePass<T, R, Soft> write{args, view};
    const bool goes_on = view.cross_top(
        [&](int slot, int r, bool is_first) { return read.summarize(slot, r, is_first ? totals : Totals{}); },
        [&](int r, const Summary& sum) {
          return finish_row(args, view.row(r), view.has(r), sum, view.state(r).label, factor);
        },
        [&](auto... piece) { write.receive(piece...); });
    if (!goes_on) continue;

    write.write_nodes();
    write.write_groups(met_large);
    __syncthreads();  // threads go from groups to columns
    uint32_t kept[R];
    HF_EACH_ROW(r) kept[r] = -view.state(r).label.counted;
    transfers.store_features(args.output, kept);
  }
}

}  // namespace haframe
