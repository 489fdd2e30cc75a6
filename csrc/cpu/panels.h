// The matrix products of the drawn gradient.
//
// The right factor comes in panels of `kPanel` columns, which lie in the lanes. The left factor's values
// are broadcast, so it needs no other layout than its rows.

// A strip of 6 rows by one panel leaves just enough registers for the operands.
constexpr int kStrip = 6;
constexpr int kPanelVectors = HAFRAME_VECTOR_BYTES == 64 ? 4 : 2;
constexpr int kPanelBytes = kPanelVectors * HAFRAME_VECTOR_BYTES;
template <class Real>
constexpr int kPanel = kPanelBytes / sizeof(Real);
constexpr int kTileRows = 8 * kStrip;
constexpr int kDepthAtOnce = 144;  // so much of a panel stays in the first cache level

// Values from one row of a copied `Affine` to the next. An odd number of cache lines spreads over all sets.
template <class Real>
constexpr int64_t row_pitch(int64_t values) {
  constexpr int64_t line = 64 / sizeof(Real);
  return ((values + line - 1) / line | 1) * line;
}

// A matrix in memory: its value at (i, j) is data[i * down + j * across].
template <class Real>
struct Strided {
  Real* data;
  int64_t down, across = 1;
};

// out (+)= left @ right, of kStrip x depth and depth x kPanel values.
template <class Real, bool kAdd>
HAFRAME_INLINE void multiply_strip(Strided<Real> out, Strided<const Real> left, Strided<const Real> right,
                                   int64_t depth) {
  constexpr int L = kLanes<Real>;
  using V = Vec<Real, L>;
  V sums[kStrip][kPanelVectors];
  const auto each_sum = [&](const auto& visit) {
    unrolled<kStrip>([&](int i) {
      unrolled<kPanelVectors>([&](int v) { visit(sums[i][v], out.data + i * out.down + v * L); });
    });
  };
  each_sum([](V& sum, const Real* place) { sum = kAdd ? read<V>(place) : V{}; });
#pragma GCC unroll 2
  for (int64_t j = 0; j < depth; ++j) {
    V columns[kPanelVectors];
    unrolled<kPanelVectors>([&](int v) { columns[v] = read<V>(right.data + j * right.down + v * L); });
    unrolled<kStrip>([&](int i) {
      const V value = splat<V>(left.data[i * left.down + j * left.across]);
      unrolled<kPanelVectors>([&](int v) { sums[i][v] += value * columns[v]; });
    });
  }
  each_sum([](V& sum, Real* place) { write(place, sum); });
}

// A run of rows of an `Affine`, copied side by side into the cache.
template <class Real>
class TileRows {
 public:
  static int64_t size(int64_t width) { return kTileRows * row_pitch<Real>(width + 1); }

  TileRows(Real* scratch, int64_t width)
      : data_(scratch), depth_(width + 1), pitch_(row_pitch<Real>(depth_)) {}

  // Takes the rows first, first + step, ...
  void copy(const Affine& source, int64_t first, int64_t step, int count) {
    count_ = count;
    for (int i = 0; i < count; ++i) Row<Real>(source, first + i * step).copy_to(data_ + i * pitch_);
    std::fill(data_ + count * pitch_, data_ + round_up(count, kStrip) * pitch_, Real(0));
  }

  const Real* row(int i) const { return data_ + i * pitch_; }

  // tile[kTileRows][kPanel] = these rows @ panel[width + 1][kPanel]
  HAFRAME_WHOLE void multiply(const Real* panel, Real* tile) const {
    constexpr int P = kPanel<Real>;
    const int64_t parts = (depth_ + kDepthAtOnce - 1) / kDepthAtOnce;
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t begin = depth_ * part / parts, depth = depth_ * (part + 1) / parts - begin;
      for (int i = 0; i < count_; i += kStrip) {
        const Strided<Real> out{tile + i * P, P};
        const Strided<const Real> left{row(i) + begin, pitch_}, right{panel + begin * P, P};
        if (part == 0) {
          multiply_strip<Real, false>(out, left, right, depth);
        } else {
          multiply_strip<Real, true>(out, left, right, depth);
        }
      }
    }
  }

 private:
  Real* data_;
  int64_t depth_, pitch_;
  int count_ = 0;
};

// Asks for share `part` of `parts` of the rows that `TileRows::copy` will take next.
template <class Real>
HAFRAME_INLINE void prefetch_tile(const Affine& source, int64_t first, int64_t step, int64_t part,
                                  int64_t parts) {
  for (int64_t i = kTileRows * part / parts; i < kTileRows * (part + 1) / parts; ++i) {
    if (first + i * step < source.rows) Row<Real>(source, first + i * step).prefetch();
  }
}

void add_product(const AddProductCall& call) {
  using Real = float;
  constexpr int P = kPanel<Real>;
  constexpr int64_t kRowsATask = 8 * kTileRows;
  const Affine& total = call.total;
  const int64_t width = total.width, panels = (width + P - 1) / P;
  Real *matrix = static_cast<Real*>(total.matrix), *bias = static_cast<Real*>(total.bias);

  const auto work = [&](int64_t task, Real* scratch) {
    Real* tile = scratch;
    TileRows<Real> rows(scratch + kTileRows * P, width);
    const int64_t end = std::min(total.rows, (task + 1) * kRowsATask);
    for (int64_t first = task * kRowsATask; first < end; first += kTileRows) {
      const int count = std::min<int64_t>(kTileRows, end - first);
      rows.copy(call.values, first, 1, count);
      for (int64_t panel = 0; panel < panels; ++panel) {
        prefetch_tile<Real>(call.values, first + kTileRows, 1, panel, panels);
        prefetch_tile<Real>(total, first + kTileRows, 1, panel, panels);
        rows.multiply(call.panels + panel * (width + 1) * P, tile);
        for (int i = 0; i < count; ++i) {
          Real* target = matrix + (first + i) * width + panel * P;
          for_each_vector<Real>(std::min<int64_t>(P, width - panel * P), [&](int64_t at, auto lanes) {
            write(target + at, load<Real, lanes>(target + at) + load<Real, lanes>(tile + i * P + at));
          });
        }
      }
      for (int i = 0; i < count; ++i) {
        Vec<Real, kLanes<Real>> sums{};
        Real sum = 0;
        for_each_vector<Real>(width + 1, [&](int64_t at, auto lanes) {
          const auto product = load<Real, lanes>(rows.row(i) + at) * load<Real, lanes>(call.last_column + at);
          if constexpr (lanes == 1) {
            sum += product;
          } else {
            sums += product;
          }
        });
        unrolled<kLanes<Real>>([&](int l) { sum += sums[l]; });
        bias[first + i] += sum;
      }
    }
  };
  parallel_with_scratch<Real>((total.rows + kRowsATask - 1) / kRowsATask,
                              useful_threads(call.threads, total.rows * width),
                              kTileRows * P + TileRows<Real>::size(width), work);
}

// Each slice of the rows has a sum of its own. Where slices are few, threads share one's panels.
void gram(const GramCall& call) {
  using Real = float;
  constexpr int P = kPanel<Real>;
  constexpr int64_t kRowsAtOnce = 128;
  const Affine& values = call.values;
  const int64_t width = values.width, columns = round_up(width, P), pitch = row_pitch<Real>(columns + kStrip);
  const int threads = useful_threads(call.threads, values.rows * width);
  const int64_t shares = std::min((threads + call.slices - 1) / call.slices, columns / P);

  const auto work = [&](int64_t task, Real* block) {
    const int64_t slice = task / shares, end = values.rows * (slice + 1) / call.slices;
    Real* sums = call.sums + slice * (width + kStrip) * columns;
    std::fill_n(block, kRowsAtOnce * pitch, Real(0));
    for (int64_t first = values.rows * slice / call.slices; first < end; first += kRowsAtOnce) {
      const int64_t count = std::min(kRowsAtOnce, end - first);
      for (int64_t i = 0; i < count; ++i) Row<Real>(values, first + i).copy_to(block + i * pitch);
      int64_t fetched = first + count;
      for (int64_t column = task % shares * P; column < width; column += shares * P) {
        for (int64_t i = column; i <= width; i += kStrip) {
          for (int twice = 0; twice < 2 && fetched < std::min(end, first + 2 * kRowsAtOnce); ++twice)
            Row<Real>(values, fetched++).prefetch();
          multiply_strip<Real, true>({sums + i * columns + column, columns}, {block + i, 1, pitch},
                                     {block + column, pitch}, count);
        }
      }
    }
  };
  parallel_with_scratch<Real>(call.slices * shares, threads, kRowsAtOnce * pitch, work);
}
