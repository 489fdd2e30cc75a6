// Vectors of L lanes. One lane is a plain scalar, so the same source serves both.

template <class T, int L>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * L)));
};
template <class T>
struct VectorOf<T, 1> {
  using type = T;
};
template <class T, int L>
using Vec = typename VectorOf<T, L>::type;

template <class Real>
constexpr int kLanes = HAFRAME_VECTOR_BYTES / sizeof(Real);
template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
// Integers as wide as Real, so that comparing them selects between vectors of Real.
template <class Real>
using IntLike = std::conditional_t<sizeof(Real) == 8, int64_t, int32_t>;

template <class To, class From>
HAFRAME_INLINE To bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof(To));
  return result;
}

template <class V>
HAFRAME_INLINE V read(const void* source) {
  V result;
  std::memcpy(&result, source, sizeof(V));
  return result;
}

template <class V>
HAFRAME_INLINE void write(void* target, V value) {
  std::memcpy(target, &value, sizeof(V));
}

template <class V, class T>
HAFRAME_INLINE V splat(T value) {
  return value - V{};
}

template <class To, class From>
HAFRAME_INLINE To convert(From value) {
  if constexpr (std::is_arithmetic_v<From>) {
    return static_cast<To>(value);
  } else {
    return __builtin_convertvector(value, To);
  }
}

template <class V>
HAFRAME_INLINE auto lane(const V& vector, [[maybe_unused]] int index) {
  if constexpr (std::is_arithmetic_v<V>) {
    return vector;
  } else {
    return vector[index];
  }
}

template <class V, class T>
HAFRAME_INLINE void set_lane(V& vector, [[maybe_unused]] int index, T value) {
  if constexpr (std::is_arithmetic_v<V>) {
    vector = value;
  } else {
    vector[index] = value;
  }
}

// The second argument where either is NaN, like the x86 instruction.
template <class V>
HAFRAME_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

// exp(x) for x <= 0, in place: exactly 1 at 0, and exactly 0 below the normal range. The steps of
// the N vectors are interleaved, since one alone is a chain too long for the processor to overlap.
template <class Real, int L, int N>
HAFRAME_INLINE void exp_negative(Vec<Real, L> (&x)[N]) {
  using V = Vec<Real, L>;
  using Bits = Vec<std::make_unsigned_t<IntLike<Real>>, L>;
  constexpr bool single = sizeof(Real) == 4;
  // Adding `round` leaves the nearest integer, plus the exponent's bias, in the low bits.
  constexpr Real log2e = 1.4426950408889634, round = single ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  V power[N], p[N];
  const auto each = [](auto step) HAFRAME_LAMBDA {
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) step(i);
  };
  const auto horner = [&](Real coefficient) HAFRAME_LAMBDA { each([&](int i) HAFRAME_LAMBDA { p[i] = p[i] * x[i] + coefficient; }); };

  each([&](int i) HAFRAME_LAMBDA { x[i] = larger(splat<V>(Real(single ? -88 : -709)), x[i]); });
  each([&](int i) HAFRAME_LAMBDA { power[i] = x[i] * log2e + round; });
  if constexpr (single) {
    // 2^x on [-1/2, 1/2], to a relative error of 1e-7.
    each([&](int i) HAFRAME_LAMBDA { x[i] = x[i] * log2e - (power[i] - round); });
    each([&](int i) HAFRAME_LAMBDA { p[i] = x[i] * 1.3264727e-3f + 9.6715130e-3f; });
    horner(5.5507336e-2f), horner(0.24022242f), horner(0.69314698f), horner(1);
  } else {
    // ln 2 in two parts, then the Taylor series.
    each([&](int i) HAFRAME_LAMBDA {
      x[i] = x[i] - (power[i] - round) * 6.93147180369123816490e-01 - (power[i] - round) * 1.90821492927058770002e-10;
      p[i] = x[i] * (1 / 479001600.0) + 1 / 39916800.0;
    });
#pragma GCC unroll 11
    for (double factorial : {3628800, 362880, 40320, 5040, 720, 120, 24, 6, 2, 1, 1}) horner(1 / factorial);
  }
  each([&](int i) HAFRAME_LAMBDA { x[i] = p[i] * bits<V>(bits<Bits>(power[i]) << (single ? 23 : 52)); });
}

template <class Real, int L>
HAFRAME_INLINE Vec<Real, L> exp_negative(Vec<Real, L> x) {
  Vec<Real, L> one[] = {x};
  exp_negative<Real, L, 1>(one);
  return one[0];
}

// The same over an array of any length.
template <class Real>
__attribute__((noinline)) void exp_negative(Real* values, int64_t count) {
  constexpr int L = kLanes<Real>, N = 4;
  using V = Vec<Real, L>;
  int64_t at = 0;
  for (; at + N * L <= count; at += N * L) {
    V x[N];
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) x[i] = read<V>(values + at + i * L);
    exp_negative<Real, L, N>(x);
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) write(values + at + i * L, x[i]);
  }
  for (; at + L <= count; at += L) write(values + at, exp_negative<Real, L>(read<V>(values + at)));
  for (; at < count; ++at) values[at] = exp_negative<Real, 1>(values[at]);
}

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

template <class Work>
void parallel_for(int64_t tasks, int threads, const Work& work) {
  struct Call {
    static void run(const void* context, int64_t task, int thread) { (*static_cast<const Work*>(context))(task, thread); }
  };
  run_tasks(tasks, threads, Call::run, &work);
}
