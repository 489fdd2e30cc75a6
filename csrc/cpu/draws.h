// One rival for each row and stratum, drawn from the softmax in a streaming pass.
//
// A task walks one stratum for some packs of rows, a tile at a time, with the rows in the lanes. A tile
// takes over the candidate with probability (its own sum) / (the sum so far).

// A number from (0, 1) for each key, independent from tile to tile. The mixing is that of MurmurHash3.
template <class Real, int L>
HAFRAME_INLINE Vec<Real, L> uniform(Vec<uint32_t, L> keys, uint32_t tile) {
  auto word = keys + tile * 0x9e3779b9u;
  word = (word ^ word >> 16) * 0x85ebca6bu;
  word = (word ^ word >> 13) * 0xc2b2ae35u;
  word = (word ^ word >> 16) >> 9;
  return (convert<Vec<Real, L>>(bits<Vec<int32_t, L>>(word)) + Real(0.5)) * Real(0x1p-23);
}

// The running state of one stratum, for the pack of kPanel rows from `row` on.
template <class Real>
class Candidates {
 public:
  static constexpr int L = kLanes<Real>, N = kPanelVectors, P = kPanel<Real>;
  using V = Vec<Real, L>;
  using Ints = Vec<IntLike<Real>, L>;

  Candidates(const DrawCall& call, int64_t stratum, int64_t row)
      : shifts_(static_cast<Real*>(call.shifts) + stratum * call.rows + row),
        sums_(static_cast<Real*>(call.sums) + stratum * call.rows + row),
        picks_(call.picks + stratum * call.rows + row),
        keys_(call.keys + stratum * call.rows + row),
        begins_(call.begins + stratum * call.rows + row),
        ends_(call.ends + stratum * call.rows + row),
        inside_(call.inside) {}

  // `tile` holds the logits of the stratum's places from `first` on, as [count][P]. It is overwritten.
  HAFRAME_WHOLE void add(Real* tile, int32_t first, int count) const {
    leave_out(tile, first, count);
    V shift[N], kept[N], sum[N] = {};
    unrolled<N>([&](int v) { kept[v] = shift[v] = read<V>(shifts_ + v * L); });
    for (int i = 0; i < count; ++i)
      unrolled<N>([&](int v) { shift[v] = larger(read<V>(tile + i * P + v * L), shift[v]); });

    // The tile becomes its cumulative sums.
    for (int i = 0; i < count; ++i) {
      V terms[N];
      unrolled<N>([&](int v) { terms[v] = read<V>(tile + i * P + v * L) - shift[v]; });
      exp_negative<Real, L, N>(terms);
      unrolled<N>([&](int v) { write(tile + i * P + v * L, sum[v] += terms[v]); });
    }

    unrolled<N>([&](int v) { kept[v] -= shift[v]; });
    exp_negative<Real, L, N>(kept);
    for (int v = 0; v < N; ++v) {
      const V total = read<V>(sums_ + v * L) * kept[v] + sum[v];
      write(shifts_ + v * L, shift[v]), write(sums_ + v * L, total);
      // A point on all that was summed, with this tile first.
      const V point = total * uniform<Real, L>(read<Vec<uint32_t, L>>(keys_ + v * L), first / kTileRows);
      if (!any(point < sum[v])) continue;
      Ints place = splat<Ints>(IntLike<Real>(first));
      for (int i = 0; i < count - 1; ++i) place = read<V>(tile + i * P + v * L) <= point ? place + 1 : place;
      write(picks_ + v * L, convert<Vec<int32_t, L>>(point < sum[v] ? place : read_ints(picks_ + v * L)));
    }
  }

 private:
  static HAFRAME_INLINE Ints read_ints(const int32_t* source) {
    return convert<Ints>(read<Vec<int32_t, L>>(source));
  }

  HAFRAME_INLINE void leave_out(Real* tile, IntLike<Real> first, IntLike<Real> count) const {
    const V nothing = splat<V>(-kInfinity<Real>);
    for (int v = 0; v < N; ++v) {
      const Ints begin = read_ints(begins_ + v * L) - first, end = read_ints(ends_ + v * L) - first;
      if (!inside_ && !any((begin < count) & (end > larger(begin, Ints{})))) continue;
      for (IntLike<Real> i = 0; i < count; ++i) {
        const V z = read<V>(tile + i * P + v * L), in_span = inside_ ? z : nothing,
                elsewhere = inside_ ? nothing : z;
        write(tile + i * P + v * L, ((begin <= i) & (end > i)) ? in_span : elsewhere);
      }
    }
  }

  Real *shifts_, *sums_;
  int32_t* picks_;
  const int32_t *keys_, *begins_, *ends_;
  bool inside_;
};

template <class Real>
void draw_as(const DrawCall& call) {
  constexpr int P = kPanel<Real>, L = kLanes<Real>;
  constexpr int64_t kGroupBytes = 1 << 19;  // of packs, which stay in the second cache level
  const Affine& classes = call.classes;
  const int64_t strata = call.strata, depth = classes.width + 1, packs = call.packs;
  const int threads = useful_threads(call.threads, packs * P * classes.rows);
  const int64_t fitting =
      call.logits ? packs : std::max<int64_t>(2, kGroupBytes / (depth * P * sizeof(Real)));
  const int64_t groups = std::min(packs, std::max((packs + fitting - 1) / fitting, 4 * threads / strata));

  const auto read_logits = [&](int64_t first, int count, int64_t pack, Real* tile) {
    with_stored_type<Real>(classes.dtype, [&](auto* type) {
      for (int64_t i = 0, at = first; i < count; ++i, at += strata) {
        const auto logits = static_cast<decltype(type)>(call.logits) + (at * packs + pack) * P;
        const Real bias = static_cast<const Real*>(classes.bias)[at];
        __builtin_prefetch(logits + P), __builtin_prefetch(logits + P + P / 2);
        unrolled<kPanelVectors>(
            [&](int v) { write(tile + i * P + v * L, load<Real, L>(logits + v * L) + bias); });
      }
    });
  };
  const auto work = [&](int64_t task, Real* tile) {
    const int64_t stratum = task % strata, group = task / strata;
    const int64_t begin = packs * group / groups, end = packs * (group + 1) / groups;
    TileRows<Real> rows(tile + kTileRows * P, classes.width);
    for (int64_t first = stratum; first < classes.rows; first += kTileRows * strata) {
      const int count = std::min<int64_t>(kTileRows, (classes.rows - first + strata - 1) / strata);
      if (!call.logits) rows.copy(classes, first, strata, count);
      for (int64_t pack = begin; pack < end; ++pack) {
        if (call.logits) {
          read_logits(first, count, pack, tile);
        } else {
          prefetch_tile<Real>(classes, first + kTileRows * strata, strata, pack - begin, end - begin);
          rows.multiply(static_cast<const Real*>(call.hidden) + pack * depth * P, tile);
        }
        Candidates<Real>(call, stratum, call.first_row + pack * P)
            .add(tile, call.first_place + first / strata, count);
      }
    }
  };
  parallel_with_scratch<Real>(groups * strata, threads, kTileRows * P + TileRows<Real>::size(classes.width),
                              work);
}

void draw(const DrawCall& call) {
  with_real_type(call.classes.dtype, [&](auto real) { draw_as<decltype(real)>(call); });
}
