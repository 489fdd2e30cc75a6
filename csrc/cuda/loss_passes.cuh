// The loss's passes over the leaves of a tile. With s = sign * x, a leaf of a group has
//
//     z = a + theta s          r = z / |x| - S[y]          term = exp2(z log2(e) - shift)
//     g = softmax_grad term + pull r - beta tau            dx = sign (theta g + b - radial_grad s)
//
// where a, b and S[y] are constants of the group. Only a group that holds part of the target needs
// more than that. With labels there is one such group in a row; with `Soft` targets, all are.
#pragma once

#include "row.cuh"
#include "tile.cuh"

namespace haframe {

template <class T, int R, bool Streamed, bool Soft>
struct LossPasses {
  static_assert(R == 1 || !Soft);
  using Column = Packed<T, R>;
  static constexpr int kSums = Soft ? 8 : 4;  // the leading fields of Sums, as a power of two

  const Arguments& args;
  const TileView<T, R, Streamed>& view;

  // w q / mass of each column.
  HF_DEVICE void load_shares() const {
    const Row& state = args.row_states[view.pack.row(0)];
    const float inv_mass = state.mass == 0 ? 0.0f : 1.0f / state.mass;
    const int label_column = state.place.position - view.tile().begin;
    const float* row = args.probabilities ? args.probabilities + view.pack.offset(0) : nullptr;
    view.transfers().each_class([&](unsigned label, int j) {
      shares()[j] = !row ? j == label_column
                         : __ldg(row + label) * (args.weight ? __ldg(args.weight + label) : 1.0f) * inv_mass;
    });
  }

  // Fills the groups' slots for the forward sweeps, and leaves each warp's x . x in the header.
  HF_DEVICE void gather() const {
    Floats<R> x_x{};
    each_group([&](const Leaves& group, Slot<R>& slot, auto targeted) {
      Slot<R> own{};
      view.each_leaf(group, [&](int j, const Column& column) {
        const Floats<R> s = column.get();
        HF_EACH_ROW(r) {
          own.first[r] += s[r];
          x_x[r] = fmaf(s[r], s[r], x_x[r]);
          if (targeted) own.second[r] += share(j, r);
        }
      });
      HF_EACH_ROW(r) own.first[r] *= group.inv_omega;
      slot = own;
    });
    warp_reduce(x_x, header().of_warp[warp()], Add());
  }

  // Leaves each warp's largest z log2(e) in the header, y aside.
  HF_DEVICE void find_largest() const {
    Floats<R> largest;
    HF_EACH_ROW(r) largest[r] = kLowestShift;
    view.each_group([&](const Leaves& group, const Slot<R>& slot) {
      const Slot<R> own = slot, above = view.above()[group.parent];
      view.each_leaf(group, [&](int j, const Column& column) {
        const Floats<R> s = column.get();
        HF_EACH_ROW(r) {
          const float z = fmaf(group.theta, s[r], group.offset(above.first[r], own.first[r]));
          if (!is_label(j, r)) largest[r] = fmaxf(largest[r], z * kLog2E);
        }
      });
    });
    warp_reduce(largest, header().of_warp[warp()], Larger());
  }

  // Fills the groups' slots for the backward sweeps with (the sum of pull r - beta tau, the sum of
  // the terms), and leaves each warp's Sums in the header.
  HF_DEVICE void score() const {
    enum { kRest, kRR, kRS, kTauZ, kSS };
    Floats<R * kSums> sums{};
    Floats<R> inv_norm, pull, shift;
    HF_EACH_ROW(r) inv_norm[r] = row(r).inv_norm, pull[r] = row(r).pull, shift[r] = row(r).shift;
    const float floor = args.floor, floor_grad = header().beta * floor;

    each_group([&](const Leaves& group, Slot<R>& slot, auto targeted) {
      const Slot<R> own = slot, above = view.above()[group.parent];
      const float theta_log2e = group.theta * kLog2E;
      Floats<R> a, exponent, similarity, residual, slope;
      Slot<R> out{};
      HF_EACH_ROW(r) {
        a[r] = group.offset(above.first[r], own.first[r]);
        exponent[r] = fmaf(a[r], kLog2E, -shift[r]);
        similarity[r] =
            targeted ? fmaf(group.node_weight(), own.second[r], above.second[r]) : above.second[r];
        residual[r] = fmaf(a[r], inv_norm[r], -similarity[r]);
        slope[r] = group.theta * inv_norm[r];
      }
      view.each_leaf(group, [&](int j, const Column& column) {
        const Floats<R> s = column.get();
        HF_EACH_ROW(r) {
          float* const sum = sums.value + r * kSums;
          float term = fast_exp2(fmaf(theta_log2e, s[r], exponent[r]));
          float res = fmaf(slope[r], s[r], residual[r]);
          if (targeted) {
            const float own_similarity = group.theta * group.theta * share(j, r);
            const float z = fmaf(group.theta, s[r], a[r]), full = similarity[r] + own_similarity;
            res -= own_similarity;
            sum[kRS] += res * full;
            if constexpr (Soft) sum[kSS] += full * full;
            out.first[r] += pull[r] * res;
            if (is_label(j, r)) {
              row(r).label_logit = z;
              term = 0.0f;
            } else {
              const float target = tau(j, r);
              sum[kTauZ] += target * z;
              out.first[r] -= header().beta * target;
            }
          }
          out.second[r] += term;
          sum[kRR] = fmaf(res, res, sum[kRR]);
        }
      });
      HF_EACH_ROW(r) {
        float* const sum = sums.value + r * kSums;
        sum[kRest] += out.second[r];
        if (!targeted) {  // what is linear in s needs no work for each leaf
          const float theta_sum = group.theta * group.omega * own.first[r];
          const float res = fmaf(theta_sum, inv_norm[r], group.count * residual[r]);
          sum[kRS] = fmaf(res, similarity[r], sum[kRS]);
          sum[kTauZ] = fmaf(floor, fmaf(group.count, a[r], theta_sum), sum[kTauZ]);
          out.first[r] = fmaf(pull[r], res, -floor_grad * group.count);
        }
      }
      slot = out;
    });
    warp_reduce(sums, header().of_warp[warp()], Add());
  }

  // Row r's sums, once every warp has left its own.
  static HF_DEVICE Sums collect_scores(int r) {
    Sums sums{};
#pragma unroll 4
    for (int w = 0; w < warps(); ++w) {
      const float* of_warp = header().of_warp[w] + r * kSums;
      sums.rest += of_warp[0], sums.r_r += of_warp[1], sums.r_s += of_warp[2], sums.tau_z += of_warp[3];
      if constexpr (Soft) sums.s_s += of_warp[4];
    }
    sums.label_logit = row(r).label_logit;
    sums.shift = row(r).shift;
    return sums;
  }

  // Replaces the signed features by their gradient, after the backward sweeps.
  HF_DEVICE void write_gradient() const {
    Floats<R> shift, scale, pull, pull_over_norm, floor_grad, softmax_grad, radial_grad;
    HF_EACH_ROW(r) {
      const Row& state = row(r);
      shift[r] = state.shift, scale[r] = state.scale, pull[r] = state.scaled_pull;
      pull_over_norm[r] = state.scaled_pull_over_norm, floor_grad[r] = state.floor_grad;
      softmax_grad[r] = state.softmax_grad, radial_grad[r] = state.radial_grad;
    }

    each_group([&](const Leaves& group, const Slot<R>& slot, auto targeted) {
      // Summing s again costs less than a third float in each slot, which would halve the occupancy.
      const Floats<R> sum = view.sum_of(group);
      const Slot<R> own = slot, above = view.above()[group.parent];
      const Slot<R> parent = view.slots()[group.parent];
      Floats<R> shares_below{};
      if (targeted) {
        view.each_leaf(group, [&](int j, const Column&) {
          HF_EACH_ROW(r) shares_below[r] += share(j, r);
        });
      }
      const float theta_log2e = group.theta * kLog2E;
      Floats<R> exponent, of_term, of_s, constant;
      HF_EACH_ROW(r) {
        const float a = group.offset(above.first[r], sum[r] * group.inv_omega);
        const float similarity =
            targeted ? fmaf(group.node_weight(), shares_below[r], above.second[r]) : above.second[r];
        const float u = scale[r] * own.first[r] + softmax_grad[r] * own.second[r];
        const float g =
            fmaf(pull_over_norm[r], a, fmaf(-pull[r], similarity, targeted ? 0.0f : -floor_grad[r]));
        exponent[r] = fmaf(a, kLog2E, -shift[r]);
        of_term[r] = group.theta * softmax_grad[r];
        of_s[r] = fmaf(group.theta * group.theta, pull_over_norm[r], -radial_grad[r]);
        constant[r] = fmaf(group.theta, g, fmaf(group.kappa, u, group.inv_omega * parent.first[r]));
      }
      view.each_leaf(group, [&](int j, Column& column) {
        Floats<R> values = column.get();
        HF_EACH_ROW(r) {
          const float s = values[r], term = fast_exp2(fmaf(theta_log2e, s, exponent[r]));
          float linear = fmaf(of_s[r], s, constant[r]);
          if (targeted) {
            const float target_grad = is_label(j, r) ? row(r).label_grad : -header().beta * tau(j, r);
            linear +=
                group.theta * (scale[r] * target_grad - pull[r] * group.theta * group.theta * share(j, r));
          }
          values[r] = targeted && is_label(j, r) ? linear : fmaf(of_term[r], term, linear);
        }
        column.set(values);
      });
    });
  }

  static HF_DEVICE Row& row(int r) { return header().rows[r]; }

 private:
  // Calls visit(group, its slot, whether it holds part of a target), the last as a constant.
  template <class Visit>
  HF_DEVICE void each_group(Visit visit) const {
    int label_group[R];
    HF_EACH_ROW(r) label_group[r] = row(r).place.group - view.tile().first_group;
    view.each_group([&](const Leaves& group, Slot<R>& slot) {
      bool targeted = Soft;
      HF_EACH_ROW(r) targeted |= group.index == label_group[r];
      if (targeted) {
        visit(group, slot, Constant<true>());
      } else {
        visit(group, slot, Constant<false>());
      }
    });
  }

  template <bool Value>
  struct Constant {
    HF_DEVICE constexpr operator bool() const { return Value; }
  };

  HF_DEVICE float* shares() const { return reinterpret_cast<float*>(shared_memory() + args.shares_offset); }
  HF_DEVICE bool is_label(int j, int r) const { return view.tile().begin + j == row(r).place.position; }
  HF_DEVICE float share(int j, int r) const { return Soft ? shares()[j] : is_label(j, r) ? 1.0f : 0.0f; }

  // For any class but y.
  HF_DEVICE float tau(int j, int r) const {
    float floor = args.floor;
    if (!Soft) return floor;
    if (args.weight && floor != 0) floor *= args.weight[args.tables.labels[view.tile().begin + j]];
    return fmaf((1.0f - args.smoothing) * row(r).mass, shares()[j], floor);
  }
};

}  // namespace haframe
