// Transposing a square of vectors in registers.

// Lane i of the result is lane Pick::at(i) of a and b laid end to end.
template <class Pick, class Real, int L, size_t... I>
HAFRAME_INLINE Vec<Real, L> shuffle(Vec<Real, L> a, Vec<Real, L> b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, Vec<IntLike<Real>, L>{Pick::at(I)...});
#endif
}

// Interleaves the low or high halves of each run of `Run` lanes.
template <int L, int Run, int High>
struct Zip {
  static constexpr int at(int i) { return i % 2 * L + i / Run * Run + High * Run / 2 + i % Run / 2; }
};

// Alternates between the even or odd runs of `Run` lanes of a and of b.
template <int L, int Run, int Odd>
struct Alternate {
  static constexpr int at(int i) { return i / Run % 2 ? L + i - Run + Odd * Run : i + Odd * Run; }
};

template <class Real, int L, int Run>
HAFRAME_INLINE void swap_blocks(Vec<Real, L>* v) {
  if constexpr (Run < L) {
    constexpr auto all = std::make_index_sequence<L>();
#pragma GCC unroll 16
    for (int i = 0; i < L; ++i) {
      if (i / Run % 2) continue;
      const auto a = v[i], b = v[i + Run];
      v[i] = shuffle<Alternate<L, Run, 0>, Real, L>(a, b, all);
      v[i + Run] = shuffle<Alternate<L, Run, 1>, Real, L>(a, b, all);
    }
    swap_blocks<Real, L, 2 * Run>(v);
  }
}

// Transposes L vectors: first within each 128 bits, where shuffles are cheap, then across them.
template <class Real, int L>
HAFRAME_INLINE void transpose(Vec<Real, L>* v) {
  if constexpr (L > 1) {
    constexpr int run = 16 / sizeof(Real);
    constexpr auto all = std::make_index_sequence<L>();
#pragma GCC unroll 2
    for (int round = 1; round < run; round *= 2) {
      Vec<Real, L> next[L];
#pragma GCC unroll 8
      for (int i = 0; i < L; i += 2) {
        const int from = i / run * run + i % run / 2;
        next[i] = shuffle<Zip<L, run, 0>, Real, L>(v[from], v[from + run / 2], all);
        next[i + 1] = shuffle<Zip<L, run, 1>, Real, L>(v[from], v[from + run / 2], all);
      }
#pragma GCC unroll 16
      for (int i = 0; i < L; ++i) v[i] = next[i];
    }
    swap_blocks<Real, L, run>(v);
  }
}
