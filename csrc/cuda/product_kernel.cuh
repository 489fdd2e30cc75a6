// Logits from features, or with `transpose` the gradient of the features from that of the logits.
#pragma once

#include "tile.cuh"

namespace haframe {

template <class T, int R, bool Streamed>
HF_DEVICE void write_transposed(const TileView<T, R, Streamed>& view) {
  view.each_group([&](const Leaves& group, const Slot<R>& slot) {
    const Slot<R> own = slot, parent = view.slots()[group.parent];
    Floats<R> b;
    HF_EACH_ROW(r) b[r] = group.kappa * own.first[r] + group.inv_omega * parent.first[r];
    view.each_leaf(group, [&](int, Packed<T, R>& column) {
      Floats<R> values = column.get();
      HF_EACH_ROW(r) values[r] = fmaf(group.theta, values[r], b[r]);
      column.set(values);
    });
  });
}

// Grid: (blocks that share the rows, tiles). A streamed row takes kGather, then kWrite.
template <class T, int R, bool Streamed>
__global__ void __launch_bounds__(1024, 1) product_kernel(const __grid_constant__ Arguments args) {
  const bool forward = !args.transpose;
  TileView<T, R, Streamed>::open(args);
#pragma unroll 1
  for (int index = blockIdx.x; Pack<R>(args, index).has(0); index += gridDim.x) {
    const TileView<T, R, Streamed> view(args, index, forward ? args.input : args.output);
    if (forward) {
      view.transfers().load_features(args.input);
    } else {
      view.transfers().load_classes(args.input);
    }
    if (forward || !Streamed) view.transfers().prefetch(args.input, Pack<R>(args, index + gridDim.x));
    __syncthreads();  // threads go from columns to groups

    view.each_group([&](const Leaves& group, Slot<R>& slot) {
      const Floats<R> sum = view.sum_of(group);
      Slot<R> own{};
      HF_EACH_ROW(r) own.first[r] = forward ? sum[r] * group.inv_omega : sum[r];
      slot = own;
    });
    __syncthreads();  // nodes read their groups' slots
    view.forest().up(forward);
    if (Streamed && args.step == kGather) {
      view.export_ports();
      continue;
    }
    if (Streamed && args.step == kWrite) view.import_ports(forward);

    if (forward) {
      view.forest().down_forward();
      view.write_logits();
      __syncthreads();  // threads go from groups to columns
      view.transfers().store_classes(args.output);
    } else {
      Slot<R> weights{};
      HF_EACH_ROW(r) weights.first[r] = 1.0f;
      view.forest().down_backward(weights);
      write_transposed(view);
      __syncthreads();
      view.transfers().store_features(args.output, ~0u);
    }
    __syncthreads();  // the next pack overwrites the columns
  }
}

}  // namespace haframe
