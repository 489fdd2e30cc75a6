// The logits W x, or W.T g, for R rows at a time.
//
// Going up, a slot holds a node's t and a group's mean(w), or for the transpose their sums of g.
// Going down, a node's slot holds a, or b.
#pragma once

#include "transfers.cuh"

namespace haframe {

// Grid: as the loss's.
template <class T, int R>
__global__ void __launch_bounds__(768, 1) product_kernel(const __grid_constant__ Arguments args) {
  using View = TileView<T, R>;

  const bool transpose = args.job == kTranspose;

  View::open(args);
#pragma unroll 1
  for (int first = blockIdx.y * R; first < args.rows; first += gridDim.y * R) {
    __syncthreads();  // the header is written, and the last pack has left
    const View view{args, first};
    const Transfers<T, R> transfers{view};
    const auto slots = [&](int slot) -> Floats<R>& { return view.slots(kMeans, slot); };
    if (transpose) {
      transfers.load_classes(args.input);
    } else {
      transfers.load_features(args.input);
    }
    transfers.prefetch(args.input);
    __syncthreads();  // threads go from columns to groups

    view.each_group([&](const Leaves& group) {
      Floats<R> sum{};
      view.each_column(group.range, [&](const typename View::Column& column) {
        const Floats<R> values = column.get();
        HF_EACH_ROW(r) sum[r] += values[r];
      });
      HF_EACH_ROW(r) sum[r] *= transpose ? 1.0f : group.omega * fast_reciprocal(group.count);
      slots(group.slot) = sum;
    });
    view.sweep_up([&](const RisingNode& node, Place place) {
      Floats<R> sum{};
      view.each_edge(node, [&](const Edge& edge) {
        const Floats<R> child = slots(edge.slot());
        HF_EACH_ROW(r) sum[r] = fmaf(transpose ? 1.0f : edge.factor, child[r], sum[r]);
      });
      slots(place.slot) = sum;
    });
    __syncthreads();  // any thread may take a piece

    const bool goes_on = view.cross_top(
        [&](int slot, int r, bool) {
          Summary sum = empty_summary();
          (transpose ? sum.tau : sum.upward) = slots(slot)[r];
          return sum;
        },
        [&](int, const Summary&) { return product_coefficients(args); },
        [&](int slot, int r, bool, const Summary&, const Coefficients& from) {
          slots(slot)[r] = static_cast<float>(transpose ? from.downward : from.constant);
        });
    if (!goes_on) continue;

    view.sweep_down([&](const FallingNode& node, Place place) {
      Floats<R> own = slots(place.slot), above = slots(node.parent);
      HF_EACH_ROW(r) own[r] = fmaf(node.theta, own[r], transpose ? node.rho * above[r] : above[r]);
      slots(place.slot) = own;
    });
    view.each_group([&](const Leaves& group) {
      Floats<R> own = slots(group.slot), above = slots(group.parent);
      HF_EACH_ROW(r) {
        own[r] = transpose ? fmaf(group.kappa, own[r], group.inv_omega * above[r])
                           : fmaf(group.of_mean, own[r], above[r]);
      }
      view.each_column(group.range, [&](typename View::Column& column) {
        Floats<R> values = column.get();
        HF_EACH_ROW(r) values[r] = fmaf(group.theta, values[r], own[r]);
        column.set(values);
      });
    });
    __syncthreads();  // threads go from groups to columns
    if (transpose) {
      uint32_t kept[R];
      HF_EACH_ROW(r) kept[r] = ~0u;
      transfers.store_features(args.output, kept);
    } else {
      transfers.store_classes(args.output);
    }
  }
}

}  // namespace haframe
