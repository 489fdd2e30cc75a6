// Sums over an array of a tile's columns, in full vectors even where the tile is a single row.

template <class Real, int L>
struct Columns {
  using V = Vec<Real, L>;
  using Full = Vec<Real, kLanes<Real>>;
  static constexpr int kEach = kLanes<Real> / L;  // columns in a full vector
  static constexpr int kStep = 4 * kEach;         // arrays have room up to a multiple of this
  static constexpr int kBlock = 16 * kStep;       // partial sums run no further, to keep their errors small

  int64_t size;

  static HAFRAME_INLINE Full get(const V* values, int64_t j) { return read<Full>(values + j); }

  // Fills the room past the end with a value that the next sum does not notice.
  HAFRAME_INLINE void pad(V* values, V value) const {
    unrolled<kStep - 1>([&](int i) HAFRAME_LAMBDA { values[size + i] = value; });
  }

  // N sums, to which add(j, sums) adds the full vector at column j.
  template <int N, class Add>
  HAFRAME_INLINE std::array<V, N> sums(const Add& add) const {
    constexpr int ways = N > 2 ? 2 : 4;
    Full totals[N] = {};
    for (int64_t j = 0; j < size;) {
      Full partial[ways][N] = {};
      for (const int64_t end = std::min(size, j + kBlock); j < end; j += kStep)
        unrolled<4>([&](int i) HAFRAME_LAMBDA { add(j + i * kEach, partial[i % ways]); });
      unrolled<N>([&](int n) HAFRAME_LAMBDA {
        unrolled<ways / 2>([&](int i)
                               HAFRAME_LAMBDA { totals[n] += partial[2 * i][n] + partial[2 * i + 1][n]; });
      });
    }
    std::array<V, N> result;
    unrolled<N>([&](int n) HAFRAME_LAMBDA { result[n] = fold(totals[n], std::plus()); });
    return result;
  }

  // At least kNoLogit.
  HAFRAME_INLINE V greatest(V* values) const {
    pad(values, splat<V>(-kInfinity<Real>));
    Full top[4];
    unrolled<4>([&](int i) HAFRAME_LAMBDA { top[i] = splat<Full>(kNoLogit<Real>); });
    for (int64_t j = 0; j < size; j += kStep)
      unrolled<4>([&](int i) HAFRAME_LAMBDA { top[i] = larger(top[i], get(values, j + i * kEach)); });
    return fold(larger(larger(top[0], top[1]), larger(top[2], top[3])),
                [](auto a, auto b) HAFRAME_LAMBDA { return larger(a, b); });
  }

  // out = exp(values - top), and its sum.
  __attribute__((noinline)) V exponentials(V* values, V top, V* out) const {
    pad(values, splat<V>(-kInfinity<Real>));
    const Full shift = splat<Full>(top);
    Full total{};
    for (int64_t j = 0, count = size; j < count;) {
      Full partial{};
      for (const int64_t end = std::min(count, j + kBlock); j < end; j += kStep) {
        Full x[4];
        unrolled<4>([&](int i) HAFRAME_LAMBDA { x[i] = get(values, j + i * kEach) - shift; });
        exp_negative<Real, kLanes<Real>>(x);
        unrolled<4>([&](int i) HAFRAME_LAMBDA { write(out + j + i * kEach, x[i]); });
        partial += (x[0] + x[1]) + (x[2] + x[3]);
      }
      total += partial;
    }
    return fold(total, std::plus());
  }

 private:
  template <class Join>
  static HAFRAME_INLINE V fold(Full vector, const Join& join) {
    V result = run_of<Real, L>(vector, 0);
    if constexpr (L == 1)
      unrolled<kEach - 1>([&](int i) HAFRAME_LAMBDA { result = join(result, vector[i + 1]); });
    return result;
  }
};
