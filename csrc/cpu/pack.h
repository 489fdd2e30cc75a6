// A pack is L rows of a matrix, turned so that each vector holds one column and each lane one row.
// The tree is then walked once for all L rows, with no gathers and no horizontal sums.

// Interleaves the low or high halves of each run of R units, of U lanes each.
template <class T, int L, int R, int U, int High, size_t... I>
HAFRAME_INLINE Vec<T, L> zip(Vec<T, L> a, Vec<T, L> b, std::index_sequence<I...>) {
  constexpr auto source = [](int unit) {
    return unit % 2 * L + (unit / R * R + High * R / 2 + unit % R / 2) * U;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, (source(I / U) + I % U)...);
#else
  return __builtin_shuffle(a, b, Vec<IntLike<T>, L>{IntLike<T>(source(I / U) + I % U)...});
#endif
}

// Transposes each square of R x R such units in R vectors.
template <class T, int L, int R, int U = 1>
HAFRAME_INLINE void transpose_squares(Vec<T, L>* v) {
  if constexpr (R > 1) {
    unrolled<R / 2>([&](int) {  // log2(R) rounds, as R is 2 or 4
      Vec<T, L> next[R];
      unrolled<R / 2>([&](int i) {
        next[2 * i] = zip<T, L, R, U, 0>(v[i], v[i + R / 2], std::make_index_sequence<L>());
        next[2 * i + 1] = zip<T, L, R, U, 1>(v[i], v[i + R / 2], std::make_index_sequence<L>());
      });
      unrolled<R>([&](int i) { v[i] = next[i]; });
    });
  }
}

// A few columns of L rows. Each row moves 128 bits at a time, so no shuffle crosses such a run.
template <class Real, int L, class Stored>
struct Block {
  using V = Vec<Real, L>;
  using Word = std::conditional_t<std::is_same_v<Stored, double>, double, float>;
  using Words = Vec<Word, L>;
  using Bits = Vec<uint32_t, L>;
  static constexpr int R = std::min<int>(L, 16 / sizeof(Word));
  static constexpr bool kPairs = std::is_same_v<Stored, BFloat16> && L > 1;  // two columns move as one word
  static constexpr int kColumns = kPairs ? 2 * R : R;

  template <class Visit>
  static HAFRAME_INLINE void read_at(const Stored* const* rows, int64_t column, const Visit& visit) {
    Words words[R];
    unrolled<R>([&](int i) {
      words[i] = from_runs<Word, L, R>([&](int first) {
        const Stored* source = rows[first + i] + column;
        return kPairs ? read<Vec<Word, R>>(source) : load<Word, R>(source);
      });
    });
    transpose_squares<Word, L, R>(words);
    unrolled<R>([&](int i) {
      if constexpr (kPairs) {
        visit(column + 2 * i, convert<V>(bits<Words>(bits<Bits>(words[i]) << 16)));
        visit(column + 2 * i + 1, convert<V>(bits<Words>(bits<Bits>(words[i]) & 0xffff0000)));
      } else {
        visit(column + i, convert<V>(words[i]));
      }
    });
  }

  // Writes consecutive blocks from column 0. It holds them until each row has a whole vector, since
  // short stores that take turns among L lines of the cache nearly double the time of a product.
  class Writer {
   public:
    template <class Value>
    HAFRAME_INLINE void add(Stored* const* rows, int64_t column, const Value& value) {
      Words words[R];
      unrolled<R>([&](int i) {
        if constexpr (kPairs) {
          words[i] = bits<Words>(rounded(value(column + 2 * i)) >> 16 | rounded(value(column + 2 * i + 1)));
        } else {
          words[i] = convert<Words>(value(column + i));
        }
      });
      transpose_squares<Word, L, R>(words);
      if (const size_t block = size_t(column) / kColumns % kBlocks; block < kBlocks - 1)
        return unrolled<R>([&](int i) { held_[block][i] = words[i]; });
      unrolled<R>([&](int i) {
        Words whole[kBlocks];
        unrolled<kBlocks>(
            [&](int block) { whole[block] = block < kBlocks - 1 ? held_[block][i] : words[i]; });
        transpose_squares<Word, L, kBlocks, R>(whole);
        unrolled<kBlocks>(
            [&](int run) { put<L>(rows[run * R + i] + column - (kBlocks - 1) * kColumns, whole[run]); });
      });
    }

    // Writes the blocks still held, which end at the column `end`.
    HAFRAME_INLINE void finish(Stored* const* rows, int64_t end) const {
      for (int64_t column = end & -(kBlocks * kColumns), block = 0; column < end; column += kColumns, ++block)
        unrolled<L>(
            [&](int l) { put<R>(rows[l] + column, run_of<Word, R>(held_[block][l % R], l / R * R)); });
    }

   private:
    static constexpr int kBlocks = L / R;

    template <int N>
    static HAFRAME_INLINE void put(Stored* target, Vec<Word, N> words) {
      kPairs ? write(target, words) : store<Word, N>(target, words);
    }

    Words held_[kBlocks][R];
  };

  // To the nearest bfloat16, by the rounding of a sum 2^16 times as large. Above 5e33 that is not finite.
  static HAFRAME_INLINE Bits rounded(V value) {
    const auto single = convert<Vec<float, L>>(value);
    return bits<Bits>((single * 0x1p16f + single) - single * 0x1p16f);
  }
};

template <class Real, int L>
class Pack {
 public:
  using V = Vec<Real, L>;

  // Past the last row, lanes repeat it. They compute and write the same values, so nothing is masked.
  Pack(int64_t first_row, int64_t rows, int64_t columns) : columns_(columns) {
    for (int l = 0; l < L; ++l) rows_[l] = std::min(first_row + l, rows - 1);
  }

  int64_t row(int l) const { return rows_[l]; }

  // visit(j, column begin + j) for j below `count`, in order, with a call of pause() every 16 columns.
  template <class Visit, class Pause>
  HAFRAME_INLINE void read_columns(DType dtype, const void* matrix, int64_t begin, int64_t count,
                                   const Visit& visit, const Pause& pause) const {
    with_stored_type<Real>(dtype, [&](auto* type) {
      using Stored = std::remove_pointer_t<decltype(type)>;
      using Step = Block<Real, L, Stored>;
      const Stored* rows[L];
      unrolled<L>([&](int l) { rows[l] = static_cast<const Stored*>(matrix) + rows_[l] * columns_ + begin; });
      int64_t j = 0;
      for (const int64_t whole = count & -Step::kColumns; j < whole; pause()) {
        fetch_ahead(rows, j);
        for (const int64_t end = std::min(whole, j + 16); j < end; j += Step::kColumns)
          Step::read_at(rows, j, visit);
      }
      for (; L > 1 && j < count; ++j)
        visit(j, from_runs<Real, L, 1>([&](int l) { return load<Real, 1>(rows[l] + j); }));
    });
  }

  template <class Visit>
  HAFRAME_INLINE void read_columns(DType dtype, const void* matrix, int64_t begin, int64_t count,
                                   const Visit& visit) const {
    read_columns(dtype, matrix, begin, count, visit, [] {});
  }

  // Row l's column begin + at[l].
  HAFRAME_INLINE V read_one_each(DType dtype, const void* matrix, int64_t begin,
                                 const IntLike<Real>* at) const {
    V found{};
    with_stored_type<Real>(dtype, [&](auto* type) {
      const auto* first = static_cast<const std::remove_pointer_t<decltype(type)>*>(matrix) + begin;
      found =
          from_runs<Real, L, 1>([&](int l) { return load<Real, 1>(first + rows_[l] * columns_ + at[l]); });
    });
    return found;
  }

  // The reverse, for the rows whose `at` is not negative.
  HAFRAME_INLINE void write_one_each(DType dtype, void* matrix, int64_t begin, Vec<IntLike<Real>, L> at,
                                     V values) const {
    with_stored_type<Real>(dtype, [&](auto* type) {
      auto* first = static_cast<decltype(type)>(matrix) + begin;
      for (int l = 0; l < L; ++l) {
        if (lane(at, l) >= 0) store<Real, 1>(first + rows_[l] * columns_ + lane(at, l), lane(values, l));
      }
    });
  }

  // Copies columns through change(j, those from begin + j on, their number). The matrices may be one.
  template <class Change>
  HAFRAME_INLINE void change_columns(DType dtype, const void* source, void* target, int64_t begin,
                                     int64_t count, const Change& change) const {
    with_stored_type<Real>(dtype, [&](auto* type) {
      using Stored = std::remove_pointer_t<decltype(type)>;
      using Step = Block<Real, L, Stored>;
      constexpr int kCount = kExpsAtOnce<Real, L>, N = std::max(Step::kColumns, kCount);
      const Stored* from[L];
      Stored* to[L];
      unrolled<L>([&](int l) {
        from[l] = static_cast<const Stored*>(source) + rows_[l] * columns_ + begin;
        to[l] = static_cast<Stored*>(target) + rows_[l] * columns_ + begin;
      });
      typename Step::Writer writer;
      int64_t j = 0;
      for (; j + N <= count; j += N) {
        if (j % (64 / sizeof(Stored)) == 0) {
          fetch_ahead(to, j);
          if (source != target) fetch_ahead(from, j);
        }
        V x[N];
        unrolled<N / Step::kColumns>([&](int i) {
          Step::read_at(from, j + i * Step::kColumns, [&](int64_t at, V value) { x[at - j] = value; });
        });
        unrolled<N / kCount>(
            [&](int i) { change(j + i * kCount, x + i * kCount, std::integral_constant<int, kCount>()); });
        unrolled<N / Step::kColumns>(
            [&](int i) { writer.add(to, j + i * Step::kColumns, [&](int64_t at) { return x[at - j]; }); });
      }
      writer.finish(to, j);
      for (; j < count; ++j) {
        V x = from_runs<Real, L, 1>([&](int l) { return load<Real, 1>(from[l] + j); });
        change(j, &x, std::integral_constant<int, 1>());
        unrolled<L>([&](int l) { store<Real, 1>(to[l] + j, lane(x, l)); });
      }
    });
  }

  // Column begin + j becomes value(j). The compiler drops the reads, since nothing uses them.
  template <class Value>
  HAFRAME_INLINE void write_columns(DType dtype, void* matrix, int64_t begin, int64_t count,
                                    const Value& value) const {
    change_columns(dtype, matrix, matrix, begin, count, [&](int64_t j, V* columns, auto number) {
      unrolled<number>([&](int i) { columns[i] = value(j + i); });
    });
  }

  // The columns `span` of a matrix in class order, from values by position.
  void write_classes(DType dtype, void* matrix, const Piece& span, const int32_t* positions,
                     const V* values) const {
    positions += span.begin;
    write_columns(dtype, matrix, span.begin, span.end - span.begin,
                  [=](int64_t j) { return values[positions[j]]; });
  }

 private:
  // L rows at once are more streams than the hardware keeps ahead of. A prefetch past the end is harmless.
  template <class Stored>
  static HAFRAME_INLINE void fetch_ahead(Stored* const* rows, int64_t j) {
    if constexpr (L > 1)
      unrolled<L>([&](int l) {
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(rows[l] + j) + 256));
      });
  }

  int64_t rows_[L];
  int64_t columns_;
};
