// Moves a tile of R rows between device memory and shared memory.
//
// In shared memory the rows are interleaved, so that one access gives a column of all R. A pack's
// rows are aligned alike, and its columns are skewed to match: an aligned vector of a row is then
// aligned in shared memory too, whatever the number of classes. Signs are applied on the way.
#pragma once

#include "arguments.cuh"
#include "reductions.cuh"

namespace haframe {

// The rows that a block handles together: `period` apart, counted from the launch's first row.
template <int R>
struct Pack {
  const Arguments& args;
  int first;

  HF_DEVICE Pack(const Arguments& args, int index) : args(args) {
    const int within = index & (args.period - 1);
    first = (index - within) * R + within;
  }
  HF_DEVICE bool has(int r) const { return first + r * args.period < args.rows; }
  // A row past the end repeats the first. It is computed, and not stored.
  HF_DEVICE int row(int r) const { return r == 0 || has(r) ? first + r * args.period : first; }
  HF_DEVICE int64_t offset(int r) const { return int64_t{args.first_row + row(r)} * args.tables.classes; }
};

template <class T, int R, bool Streamed>
struct Transfers {
  using Bits = typename T::Bits;
  static constexpr int V = kPerVector<T>;
  static constexpr Bits kSignBit = Bits(1) << (8 * sizeof(Bits) - 1);

  const Tables& tables;
  const Tile tile;
  const Pack<R> pack;
  Vector* buffer;
  int skew;  // column j lies at place j + skew of the buffer

  // Columns by which the tile starts past a 16-byte boundary of `rows`.
  static HF_DEVICE int skew_of(const void* rows, const Tile& tile, const Pack<R>& pack) {
    return (reinterpret_cast<uintptr_t>(rows) / sizeof(Bits) + pack.offset(0) + tile.begin) % V;
  }

  HF_DEVICE void load_features(const void* rows) const {
    const Bits* from[R];
    HF_EACH_ROW(r) from[r] = static_cast<const Bits*>(rows) + pack.offset(r) + tile.begin;
    constexpr int kAhead = R > 2 ? 2 : 3;  // vectors of each row in flight
    const int end = vectors_end();
#pragma unroll 1
    for (int first = (skew > 0) + thread(); first < end; first += kAhead * threads()) {
      Vector loaded[kAhead][R] = {};
      uint32_t minus[kAhead] = {};
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int vector = first + i * threads();
        if (vector >= end) continue;
        HF_EACH_ROW(r) loaded[i][r] = load_once(reinterpret_cast<const Vector*>(from[r] - skew) + vector);
        minus[i] = sign_word(vector * V - skew);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int vector = first + i * threads();
        if (vector >= end) continue;
        flip(loaded[i], signs_in(minus[i], vector * V - skew));
        HF_EACH_ROW(r) buffer[vector * R + r] = rearrange<true>(loaded[i], r);
      }
    }
    each_loose_column(true, [&](int j, Bits sign) {
      HF_EACH_ROW(r) element(j, r) = from[r][j] ^ sign;
    });
  }

  // Rows whose bit in `kept` is clear get zeros.
  HF_DEVICE void store_features(void* rows, unsigned kept) const {
    Bits* to[R];
    HF_EACH_ROW(r) to[r] = static_cast<Bits*>(rows) + pack.offset(r) + tile.begin;
    unsigned stored = 0;
    HF_EACH_ROW(r) {
      if (!pack.has(r)) continue;
      stored |= kept & 1u << r;
      if (!(kept & 1u << r)) clear(to[r]);
    }
    const bool aligned = skew_of(rows, tile, pack) == skew;
    const int end = aligned ? vectors_end() : 0;
#pragma unroll 1
    for (int vector = (skew > 0) + thread(); vector < end; vector += threads()) {
      const int j = vector * V - skew;
      Vector mixed[R], apart[R];
      HF_EACH_ROW(r) mixed[r] = buffer[vector * R + r];
      HF_EACH_ROW(r) apart[r] = rearrange<false>(mixed, r);
      flip(apart, signs_from(j));
      HF_EACH_ROW(r) {
        if (stored & 1u << r) reinterpret_cast<Vector*>(to[r] - skew)[vector] = apart[r];
      }
    }
    each_loose_column(aligned, [&](int j, Bits sign) {
      HF_EACH_ROW(r) {
        if (stored & 1u << r) to[r][j] = element(j, r) ^ sign;
      }
    });
  }

  // Calls visit(label, column) in ascending order of labels, so that device memory is read or
  // written in order and the shuffling happens in shared memory.
  template <class Visit>
  HF_DEVICE void each_class(Visit visit) const {
    const unsigned end = tile.begin + tile.columns;
#pragma unroll 4
    for (unsigned i = tile.begin + thread(); i < end; i += threads()) {
      visit(Streamed ? __ldg(tables.sorted_labels + i) : i, __ldg(tables.sorted_columns + i));
    }
  }

  HF_DEVICE void load_classes(const void* rows) const {
    const Bits* from[R];
    HF_EACH_ROW(r) from[r] = static_cast<const Bits*>(rows) + pack.offset(r);
    each_class([&](unsigned label, int j) {
      BitColumn column;
      HF_EACH_ROW(r) column.bits[r] = __ldg(from[r] + label);
      bit_column(j) = column;
    });
  }

  HF_DEVICE void store_classes(void* rows) const {
    Bits* to[R];
    HF_EACH_ROW(r) to[r] = static_cast<Bits*>(rows) + pack.offset(r);
    each_class([&](unsigned label, int j) {
      const BitColumn column = bit_column(j);
      HF_EACH_ROW(r) {
        if (pack.has(r)) to[r][label] = column.bits[r];
      }
    });
  }

  // Has device memory deliver the block's next rows while it computes on these.
  HF_DEVICE void prefetch(const void* rows, const Pack<R>& next) const {
    if (warp() > 0 || !next.has(0)) return;
    const int head = -skew_of(rows, tile, next) & (V - 1);
    if (head >= tile.columns) return;
#pragma unroll 1
    for (int r = 0; r < R && next.has(r); ++r) {
      const Bits* from = static_cast<const Bits*>(rows) + next.offset(r) + tile.begin + head;
      prefetch_to_l2(reinterpret_cast<const Vector*>(from), (tile.columns - head) / V);
    }
  }

 private:
  struct alignas(R * sizeof(Bits)) BitColumn {
    Bits bits[R];
  };
  HF_DEVICE BitColumn& bit_column(int j) const { return reinterpret_cast<BitColumn*>(buffer)[j + skew]; }
  HF_DEVICE Bits& element(int j, int r) const { return bit_column(j).bits[r]; }

  HF_DEVICE int vectors_end() const { return static_cast<unsigned>(tile.columns + skew) / V; }

  HF_DEVICE void clear(Bits* row) const {
#pragma unroll 1
    for (int j = thread(); j < tile.columns; j += threads()) row[j] = 0;
  }

  // Bit i is set where column j + i has a minus, for i < 8. The load is apart so that it can go early.
  HF_DEVICE uint32_t signs_from(int j) const { return signs_in(sign_word(j), j); }
  HF_DEVICE uint32_t sign_word(unsigned j) const { return __ldg(tables.signs + (tile.begin + j) / 8); }
  HF_DEVICE uint32_t signs_in(uint32_t word, unsigned j) const {
    return word >> (tile.begin + j) % 8 & 0xffu;
  }

  static HF_DEVICE void flip(Vector (&rows)[R], uint32_t minus) {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      // The product holds a second copy of the bits, 15 places up, for the word's upper element.
      const uint32_t mask =
          kPerWord<T> == 1 ? minus << (31 - w) & 0x80000000u : minus * 0x8001u << (15 - 2 * w) & 0x80008000u;
      HF_EACH_ROW(r) rows[r].word[w] ^= mask;
    }
  }

  // Vector `part` of the transpose: from R rows of V elements to V columns of R, or back.
  template <bool Interleave>
  static HF_DEVICE Vector rearrange(const Vector (&from)[R], int part) {
    const auto source = [](int i) { return Interleave ? i % R * V + i / R : i % V * R + i / V; };
    const auto word = [&](int i) { return from[i / V].word[i % V / kPerWord<T>]; };
    Vector to;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int low = source(part * V + w * kPerWord<T>);
      if constexpr (kPerWord<T> == 1 || R == 1) {
        to.word[w] = word(low);
      } else {
        const int high = source(part * V + 2 * w + 1);
        to.word[w] =
            __byte_perm(word(low), word(high), (low % 2 ? 0x32 : 0x10) | (high % 2 ? 0x7600 : 0x5400));
      }
    }
    return to;
  }

  // The columns before the first whole vector and after the last; all of them without `vectors`.
  template <class Visit>
  HF_DEVICE void each_loose_column(bool vectors, Visit visit) const {
    const int head = min(-skew & (V - 1), tile.columns);
    const int skipped = vectors ? (tile.columns - head) & -V : 0;
#pragma unroll 1
    for (int i = thread(); i < tile.columns - skipped; i += threads()) {
      const int j = i < head ? i : i + skipped;
      visit(j, signs_from(j) & 1 ? kSignBit : Bits(0));
    }
  }
};

}  // namespace haframe
