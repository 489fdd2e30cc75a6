// The three element types, as bits in 32-bit words. All arithmetic is float32.
#pragma once

#include <type_traits>

#include "platform.cuh"

// Loops that are unrolled, so that arrays stay in registers. The second takes each row of a pack.
#define HF_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define HF_EACH_ROW(r) HF_EACH(r, R)

namespace haframe {

template <class To, class From>
HF_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

// Reads an aligned record of a constant table with one instruction.
template <class Record>
HF_DEVICE Record load_table(const Record* from) {
  using Raw = std::conditional_t<sizeof(Record) == 16, uint4, uint2>;
  return bit_cast<Record>(__ldg(reinterpret_cast<const Raw*>(from)));
}

// `get` reads element i of an array of words, and `word` makes one word of consecutive elements.
struct Float32 {
  using Bits = uint32_t;
  static HF_DEVICE float get(const uint32_t* words, int i) { return bit_cast<float>(words[i]); }
  static HF_DEVICE uint32_t word(const float* values) { return bit_cast<uint32_t>(values[0]); }
};

struct BFloat16 {
  using Bits = uint16_t;
  static HF_DEVICE float get(const uint32_t* words, int i) {
    return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
  static HF_DEVICE uint32_t word(const float* values) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(values[0], values[1]));
  }
};

struct Float16 {
  using Bits = uint16_t;
  static HF_DEVICE float get(const uint32_t* words, int i) {
    const __half2 pair = bit_cast<__half2>(words[i / 2]);
    return i % 2 ? __high2float(pair) : __low2float(pair);
  }
  static HF_DEVICE uint32_t word(const float* values) {
    return bit_cast<uint32_t>(__floats2half2_rn(values[0], values[1]));
  }
};

template <class T>
constexpr int kPerWord = 4 / sizeof(typename T::Bits);
template <class T>
constexpr int kPerVector = 4 * kPerWord<T>;

template <int N>
struct alignas(N < 4 ? 4 * N : 16) Floats {
  float value[N];
  HF_DEVICE float& operator[](int i) { return value[i]; }
  HF_DEVICE float operator[](int i) const { return value[i]; }
};

// N consecutive elements, which one instruction moves.
template <class T, int N>
struct alignas(N * sizeof(typename T::Bits)) Packed {
  static constexpr int kWords = (N + kPerWord<T> - 1) / kPerWord<T>;
  using Word = std::conditional_t<N == 1, typename T::Bits, uint32_t>;
  Word word[kWords];

  HF_DEVICE Floats<N> get() const {
    const Packed copy = *this;
    uint32_t words[kWords];
    Floats<N> values;
    HF_EACH(w, kWords) words[w] = copy.word[w];
    HF_EACH(i, N) values[i] = T::get(words, i);
    return values;
  }

  HF_DEVICE void set(const Floats<N>& values) {
    float padded[N + 1] = {};
    Packed packed;
    HF_EACH(i, N) padded[i] = values[i];
    HF_EACH(w, kWords) packed.word[w] = static_cast<Word>(T::word(padded + w * kPerWord<T>));
    *this = packed;
  }
};

}  // namespace haframe
