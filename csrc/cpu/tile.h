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
  void load_signed(DType dtype, const void* matrix, int32_t begin, int32_t end, const Real* signs, V* out) const {
    load_columns(dtype, matrix, begin, end, signs, [=](int32_t column) HAFRAME_LAMBDA { return out + (column - begin); });
  }

  void store_signed(DType dtype, void* matrix, int32_t begin, int32_t end, const Real* signs, const V* in) const {
    store_columns(dtype, matrix, begin, end, signs, [=](int32_t column) HAFRAME_LAMBDA { return in + (column - begin); });
  }

  // out[positions[k]] = column k, for a matrix in class order.
  void load_classes(DType dtype, const void* matrix, int32_t begin, int32_t end, const int32_t* positions, V* out) const {
    load_columns(dtype, matrix, begin, end, nullptr, [=](int32_t label) HAFRAME_LAMBDA { return out + positions[label]; });
  }

  void store_classes(DType dtype, void* matrix, int32_t begin, int32_t end, const int32_t* positions, const V* in) const {
    store_columns(dtype, matrix, begin, end, nullptr, [=](int32_t label) HAFRAME_LAMBDA { return in + positions[label]; });
  }

 private:
  template <class Signs>
  static constexpr bool kSigned = !std::is_same_v<Signs, std::nullptr_t>;

  template <class Signs, class Place>
  void load_columns(DType dtype, const void* matrix, int32_t begin, int32_t end, Signs signs, Place place) const {
    with_stored_type<Real>(dtype, [&](auto* type) HAFRAME_LAMBDA {
      using Stored = std::remove_pointer_t<decltype(type)>;
      const Stored* row[L];
      for (int l = 0; l < L; ++l) row[l] = static_cast<const Stored*>(matrix) + rows_[l] * columns_;
      if (end - begin < L) {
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
      if (end - begin < L) {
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
        for (int l = 0; l < L; ++l) store<Real, L>(row[l] + column, kSigned<Signs> ? block[l] * sign : block[l]);
      }
    });
  }

  int64_t rows_[L];
  int64_t columns_;
};

// Shares a batch among threads: whole tiles each, or, where tiles are few and long, every tile's
// pieces. `Worker` sums in one order either way, so the result does not depend on the threads.
//
// A Worker is made as Worker(job, arena, helpers), and `run(tile)` may use that many threads.
template <class Worker, int L, class Job>
void for_each_tile(const Job& job, int64_t rows, int64_t columns, int threads) {
  const int64_t tiles = (rows + L - 1) / L;
  threads = useful_threads(threads, tiles * kLanes<float> * columns);
  const bool split_tiles = tiles < 4 * int64_t{threads} && tiles % threads != 0 && columns >= 4096 * int64_t{threads};
  const int helpers = split_tiles ? threads : 1;
  const int workers = split_tiles ? 1 : static_cast<int>(std::min<int64_t>(threads, tiles));

  Arena measure;
  Worker(job, measure, helpers);
  const size_t bytes = measure.used();
  const Scratch scratch(bytes * workers, threads);
  const auto run = [&](int64_t first, int64_t last, int thread) {
    Arena arena(scratch.data() + bytes * thread);
    Worker worker(job, arena, helpers);
    for (int64_t tile = first; tile < last; ++tile) worker.run(tile);
  };
  const int64_t step = split_tiles ? tiles : std::clamp<int64_t>(tiles / (4 * threads), 1, 1 + 1024 / columns);
  parallel_for((tiles + step - 1) / step, split_tiles ? 1 : threads,
               [&](int64_t task, int thread) { run(task * step, std::min(tiles, (task + 1) * step), thread); });
}

// Calls work(Real{}, lanes). A row or two would leave a vector nearly empty, so they go one by one.
template <class Work>
void with_tile_shape(DType dtype, int64_t rows, const Work& work) {
  const auto with_real = [&](auto real) {
    if (rows <= 1) {
      work(real, std::integral_constant<int, 1>());
    } else {
      work(real, std::integral_constant<int, kLanes<decltype(real)>>());
    }
  };
  dtype == DType::kFloat64 ? with_real(double{}) : with_real(float{});
}
