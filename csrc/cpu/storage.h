// Reading and writing L consecutive elements of each tensor type. Rounding is to nearest, ties to even.

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <int L>
HAFRAME_INLINE Vec<uint32_t, L> read_halves(const void* source) {
#ifdef HAFRAME_AVX2
  if constexpr (L == 8) return bits<Vec<uint32_t, L>>(_mm256_cvtepu16_epi32(read<__m128i>(source)));
#endif
  return convert<Vec<uint32_t, L>>(read<Vec<uint16_t, L>>(source));
}

template <int L>
HAFRAME_INLINE Vec<uint16_t, L> pack_halves(Vec<uint32_t, L> words) {
#ifdef HAFRAME_AVX2
  if constexpr (L == 8) {
    const auto both = bits<__m256i>(words);
    return bits<Vec<uint16_t, L>>(
        _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
  }
#endif
  return convert<Vec<uint16_t, L>>(words);
}

template <int L>
HAFRAME_INLINE Vec<float, L> read_float16(const void* source) {
  using Words = Vec<uint32_t, L>;
  using V = Vec<float, L>;
#if defined(HAFRAME_AVX2) || defined(HAFRAME_AVX512)
  if constexpr (L == 1) return _cvtsh_ss(read<uint16_t>(source));
  if constexpr (L == 4) return bits<V>(_mm_cvtph_ps(_mm_cvtsi64_si128(read<int64_t>(source))));
  if constexpr (L == 8) return bits<V>(_mm256_cvtph_ps(read<__m128i>(source)));
#endif
#ifdef HAFRAME_AVX512
  if constexpr (L == 16) return bits<V>(_mm512_maskz_cvtph_ps(0xffff, read<__m256i>(source)));
#endif
  const Words half = read_halves<L>(source), size = half & 0x7fff;
  const Words normal = (size << 13) + (112u << 23);
  const Words subnormal = bits<Words>(convert<V>(bits<Vec<int32_t, L>>(size)) * 0x1p-24f);
  const Words word = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return bits<V>(word | (half & 0x8000) << 16);
}

template <int L>
HAFRAME_INLINE Vec<uint16_t, L> to_float16(Vec<float, L> value) {
  using Words = Vec<uint32_t, L>;
#if defined(HAFRAME_AVX2) || defined(HAFRAME_AVX512)
  if constexpr (L == 1) return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
  if constexpr (L == 4)
    return bits<Vec<uint16_t, L>>(
        _mm_cvtsi128_si64(_mm_cvtps_ph(bits<__m128>(value), _MM_FROUND_TO_NEAREST_INT)));
  if constexpr (L == 8)
    return bits<Vec<uint16_t, L>>(_mm256_cvtps_ph(bits<__m256>(value), _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef HAFRAME_AVX512
  if constexpr (L == 16) {
    return bits<Vec<uint16_t, L>>(
        _mm512_maskz_cvtps_ph(0xffff, bits<__m512>(value), _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  const Words word = bits<Words>(value), size = word & 0x7fffffff;
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Beside 1/2, the last bit of a float is worth 2^-24: the addition itself rounds.
  const Words subnormal = bits<Words>(bits<Vec<float, L>>(size) + 0.5f) - 0x3f000000;
  const Words beyond = size > 0x7f800000 ? splat<Words>(0x7e00u) : splat<Words>(0x7c00u);
  const Words half = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : beyond;
  return pack_halves<L>(half | (word >> 16 & 0x8000));
}

template <int L>
HAFRAME_INLINE Vec<uint16_t, L> to_bfloat16(Vec<float, L> value) {
  const auto word = bits<Vec<uint32_t, L>>(value);
  const auto rounded = (word + 0x7fff + (word >> 16 & 1)) >> 16;
  return pack_halves<L>(value == value ? rounded : splat<Vec<uint32_t, L>>(0x7fc0u));
}

template <class Real, int L, class Stored>
HAFRAME_INLINE Vec<Real, L> load(const Stored* source) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    return convert<Vec<Real, L>>(bits<Vec<float, L>>(read_halves<L>(source) << 16));
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return convert<Vec<Real, L>>(read_float16<L>(source));
  } else {
    return convert<Vec<Real, L>>(read<Vec<Stored, L>>(source));
  }
}

template <class Real, int L, class Stored>
HAFRAME_INLINE void store(Stored* target, Vec<Real, L> value) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    write(target, to_bfloat16<L>(convert<Vec<float, L>>(value)));
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    write(target, to_float16<L>(convert<Vec<float, L>>(value)));
  } else {
    write(target, convert<Vec<Stored, L>>(value));
  }
}

constexpr size_t size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// The type of the "real" tensors that go beside features of `dtype`.
constexpr DType real_type(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

HAFRAME_INLINE double get_real(DType dtype, const void* reals, int64_t at) {
  return dtype == DType::kFloat64 ? static_cast<const double*>(reals)[at]
                                  : static_cast<const float*>(reals)[at];
}

HAFRAME_INLINE void set_real(DType dtype, void* reals, int64_t at, double value) {
  if (dtype == DType::kFloat64) {
    static_cast<double*>(reals)[at] = value;
  } else {
    static_cast<float*>(reals)[at] = float(value);
  }
}

// Calls work(Real{}) with the type in which a tensor of `dtype` is computed.
template <class Work>
void with_real_type(DType dtype, const Work& work) {
  dtype == DType::kFloat64 ? work(double{}) : work(float{});
}

// Calls `work` with a null pointer to the element type of a tensor that is computed in Real.
template <class Real, class Work>
HAFRAME_INLINE void with_stored_type(DType dtype, const Work& work) {
  if (dtype == DType::kFloat64) {
    if constexpr (sizeof(Real) == 8) work(static_cast<double*>(nullptr));
  } else if (dtype == DType::kFloat32) {
    work(static_cast<float*>(nullptr));
  } else if (dtype == DType::kBFloat16) {
    work(static_cast<BFloat16*>(nullptr));
  } else {
    work(static_cast<Float16*>(nullptr));
  }
}
