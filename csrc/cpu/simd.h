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

template <class V>
HAFRAME_INLINE V magnitude(V value) {
  return larger(value, -value);
}
