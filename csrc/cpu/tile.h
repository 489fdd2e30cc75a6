// A tile is L rows of a matrix, turned so that each vector holds one column and each lane one row.
// The tree is then walked once for all L rows, with no gathers and no horizontal sums.

template <class Real, int L>
class Tile {
 public:
  using V = Vec<Real, L>;

  // Past the last row, lanes repeat it. They compute and write the same values, so nothing is masked.
  Tile(int64_t first_row, int64_t rows, int64_t columns) : columns_(columns) {
    for (int l = 0; l < L; ++l) rows_[l] = std::min(first_row + l, rows - 1);
  }

  int64_t row(int l) const { return rows_[l]; }

  // out[j] = signs[begin + j] * column (begin + j)
  void load_signed(DType dtype, const void* matrix, int32_t begin, int32_t end, const Real* signs,
                   V* out) const {
    load_columns(dtype, matrix, begin, end, signs,
                 [=](int32_t column) HAFRAME_LAMBDA { return out + (column - begin); });
  }

  void store_signed(DType dtype, void* matrix, int32_t begin, int32_t end, const Real* signs,
                    const V* in) const {
    store_columns(dtype, matrix, begin, end, signs,
                  [=](int32_t column) HAFRAME_LAMBDA { return in + (column - begin); });
  }

  // out[positions[k]] = column k, for a matrix in class order.
  void load_classes(DType dtype, const void* matrix, int32_t begin, int32_t end, const int32_t* positions,
                    V* out) const {
    load_columns(dtype, matrix, begin, end, nullptr,
                 [=](int32_t label) HAFRAME_LAMBDA { return out + positions[label]; });
  }

  void store_classes(DType dtype, void* matrix, int32_t begin, int32_t end, const int32_t* positions,
                     const V* in) const {
    store_columns(dtype, matrix, begin, end, nullptr,
                  [=](int32_t label) HAFRAME_LAMBDA { return in + positions[label]; });
  }

 private:
  static constexpr int kAlong = kLanes<Real>;
  template <class Signs>
  static constexpr bool kSigned = !std::is_same_v<Signs, std::nullptr_t>;

  // L rows at once are more streams than the hardware keeps ahead of. A prefetch past the end is harmless.
  static HAFRAME_INLINE void fetch_ahead(const void* address) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 256));
  }

  template <class Signs, class Place>
  void load_columns(DType dtype, const void* matrix, int32_t begin, int32_t end, Signs signs,
                    Place place) const {
    with_stored_type<Real>(dtype, [&](auto* type) HAFRAME_LAMBDA {
      using Stored = std::remove_pointer_t<decltype(type)>;
      const Stored* row[L];
      for (int l = 0; l < L; ++l) row[l] = static_cast<const Stored*>(matrix) + rows_[l] * columns_;
      if constexpr (L == 1 && kSigned<Signs>) {  // nothing to turn, so vectors can run along the row
        for (; begin + kAlong <= end; begin += kAlong) {
          write(place(begin), load<Real, kAlong>(row[0] + begin) * load<Real, kAlong>(signs + begin));
        }
      }
      if (L == 1 || end - begin < L) {
        for (int32_t column = begin; column < end; ++column) {
          V value;
          for (int l = 0; l < L; ++l) set_lane(value, l, load<Real, 1>(row[l] + column));
          if constexpr (kSigned<Signs>) value *= signs[column];
          *place(column) = value;
        }
        return;
      }
      for (int32_t next = begin; next < end; next += L) {
        const int32_t column = std::min(next, end - L);  // the last block overlaps the one before
        V block[L];
#pragma GCC unroll 16
        for (int l = 0; l < L; ++l) {
          block[l] = load<Real, L>(row[l] + column);
          fetch_ahead(row[l] + column);
          if constexpr (kSigned<Signs>) block[l] *= load<Real, L>(signs + column);
        }
        transpose<Real, L>(block);
#pragma GCC unroll 16
        for (int j = 0; j < L; ++j) *place(column + j) = block[j];
      }
    });
  }

  template <class Signs, class Place>
  void store_columns(DType dtype, void* matrix, int32_t begin, int32_t end, Signs signs, Place place) const {
    with_stored_type<Real>(dtype, [&](auto* type) HAFRAME_LAMBDA {
      using Stored = std::remove_pointer_t<decltype(type)>;
      Stored* row[L];
      for (int l = 0; l < L; ++l) row[l] = static_cast<Stored*>(matrix) + rows_[l] * columns_;
      if constexpr (L == 1 && kSigned<Signs>) {
        for (; begin + kAlong <= end; begin += kAlong) {
          store<Real, kAlong>(row[0] + begin,
                              load<Real, kAlong>(place(begin)) * load<Real, kAlong>(signs + begin));
        }
      }
      if (L == 1 || end - begin < L) {
        for (int32_t column = begin; column < end; ++column) {
          V value = *place(column);
          if constexpr (kSigned<Signs>) value *= signs[column];
          for (int l = 0; l < L; ++l) store<Real, 1>(row[l] + column, lane(value, l));
        }
        return;
      }
      for (int32_t next = begin; next < end; next += L) {
        const int32_t column = std::min(next, end - L);
        V block[L];
#pragma GCC unroll 16
        for (int j = 0; j < L; ++j) block[j] = *place(column + j);
        transpose<Real, L>(block);
        V sign = splat<V>(Real(1));
        if constexpr (kSigned<Signs>) sign = load<Real, L>(signs + column);
#pragma GCC unroll 16
        for (int l = 0; l < L; ++l) {
          fetch_ahead(row[l] + column);
          store<Real, L>(row[l] + column, kSigned<Signs> ? block[l] * sign : block[l]);
        }
      }
    });
  }

  int64_t rows_[L];
  int64_t columns_;
};
