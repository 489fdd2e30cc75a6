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
// The greatest of no logits. It is finite, so that differences from it are never NaN.
template <class Real>
constexpr Real kNoLogit = -0x1p120;
// Integers as wide as Real, so that comparing them selects between vectors of Real.
template <class Real>
using IntLike = std::conditional_t<sizeof(Real) == 8, int64_t, int32_t>;

// visit(i) for i below N, unrolled so that arrays indexed by i stay in registers.
template <int N, class Visit>
HAFRAME_INLINE void unrolled(const Visit& visit) {
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) visit(i);
}

constexpr int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// visit(column, lanes) for whole vectors, and then for the columns that are left, one by one.
template <class Real, class Visit>
HAFRAME_INLINE void for_each_vector(int64_t width, const Visit& visit) {
  int64_t column = 0;
  for (; column + kLanes<Real> <= width; column += kLanes<Real>)
    visit(column, std::integral_constant<int, kLanes<Real>>());
  for (; column < width; ++column) visit(column, std::integral_constant<int, 1>());
}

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

// One lane of a vector in memory, to change without touching the others.
template <class T, class V>
HAFRAME_INLINE T& at_lane(V& vector, int index) {
  return reinterpret_cast<T*>(&vector)[index];
}

template <class Mask>
HAFRAME_INLINE bool any(Mask mask) {
  if constexpr (std::is_arithmetic_v<Mask>) {
    return mask;
  } else {
    uint64_t found = 0;
    for (uint64_t word : bits<std::array<uint64_t, sizeof(Mask) / 8>>(mask)) found |= word;
    return found;
  }
}

// The second argument where either is NaN, like the x86 instruction.
template <class V>
HAFRAME_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
HAFRAME_INLINE V magnitude(V value) {
  return larger(value, -value);
}

template <class T, int L>
HAFRAME_INLINE Vec<T, L> concatenate(Vec<T, L / 2> low, Vec<T, L / 2> high) {
#if defined(HAFRAME_AVX2) || defined(HAFRAME_AVX512)
  if constexpr (sizeof(T) * L == 32)
    return bits<Vec<T, L>>(
        _mm256_insertf128_ps(_mm256_castps128_ps256(bits<__m128>(low)), bits<__m128>(high), 1));
#endif
#ifdef HAFRAME_AVX512
  if constexpr (sizeof(T) * L == 64)
    return bits<Vec<T, L>>(
        _mm512_insertf32x8(_mm512_castps256_ps512(bits<__m256>(low)), bits<__m256>(high), 1));
#endif
  const Vec<T, L / 2> both[] = {low, high};
  return read<Vec<T, L>>(both);
}

// The vector whose lanes from `first` on are run(first), of R lanes each.
template <class T, int L, int R, class Run>
HAFRAME_INLINE Vec<T, L> from_runs(const Run& run, int first = 0) {
  if constexpr (L == R) {
    return run(first);
  } else if constexpr (R == 1 && sizeof(T) * L <= 16) {
    Vec<T, L> lanes{};
    unrolled<L>([&](int l) { lanes[l] = run(first + l); });
    return lanes;
  } else {
    return concatenate<T, L>(from_runs<T, L / 2, R>(run, first), from_runs<T, L / 2, R>(run, first + L / 2));
  }
}

// R lanes of `vector`, from `first` on.
template <class T, int R, class V>
HAFRAME_INLINE Vec<T, R> run_of(const V& vector, int first) {
  return read<Vec<T, R>>(reinterpret_cast<const char*>(&vector) + first * sizeof(T));
}
