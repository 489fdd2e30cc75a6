// Weighted sums of the rows of an `Affine`: the gather and the scatter of the drawn gradient.

// One row of an `Affine`, which is computed in Real whatever its matrix holds.
template <class Real>
class Row {
 public:
  Row(const Affine& owner, int64_t row)
      : dtype_(owner.dtype),
        width_(owner.width),
        values_(static_cast<char*>(owner.matrix) + row * owner.width * size_of(owner.dtype)),
        bias_(static_cast<Real*>(owner.bias) + row) {}

  // Writes width + 1 values, the bias last.
  HAFRAME_INLINE void copy_to(Real* target) const {
    each_vector([&](auto* values, int64_t at, auto lanes) { write(target + at, load<Real, lanes>(values)); });
    target[width_] = *bias_;
  }

  HAFRAME_INLINE void copy_from(const Real* source) const {
    each_vector([&](auto* values, int64_t at, auto lanes) {
      store<Real, lanes>(values, read<Vec<Real, lanes>>(source + at));
    });
    *bias_ = source[width_];
  }

  HAFRAME_INLINE void add_to(Real* target, Real& target_bias, Real factor) const {
    each_vector([&](auto* values, int64_t at, auto lanes) {
      write(target + at, read<Vec<Real, lanes>>(target + at) + factor * load<Real, lanes>(values));
    });
    target_bias += factor * *bias_;
  }

  HAFRAME_INLINE void prefetch() const {
    for (size_t byte = 0; byte < width_ * size_of(dtype_); byte += 64) __builtin_prefetch(values_ + byte);
    __builtin_prefetch(bias_);
  }

 private:
  template <class Visit>
  HAFRAME_INLINE void each_vector(const Visit& visit) const {
    with_stored_type<Real>(dtype_, [&](auto* type) {
      const auto values = reinterpret_cast<decltype(type)>(values_);
      for_each_vector<Real>(width_, [&](int64_t at, auto lanes) { visit(values + at, at, lanes); });
    });
  }

  DType dtype_;
  int64_t width_;
  char* values_;
  Real* bias_;
};

constexpr int kPrefetchAhead = 4;  // entries of an index

void gather(const GatherCall& call) {
  constexpr int64_t kRowsATask = 256;
  const Affine& out = call.out;
  const int64_t width = out.width, each = call.links.each, entries = out.rows * each;
  const int threads = useful_threads(call.threads, entries * width / 8);
  expect_writes(out.matrix, out.rows * width * size_of(out.dtype));
  with_real_type(out.dtype, [&](auto real) {
    using Real = decltype(real);
    const int64_t* index = call.links.index;
    const Real* factors = static_cast<const Real*>(call.links.factors);
    const Real* own_factors = static_cast<const Real*>(call.own_factors);
    const auto work = [&](int64_t task, Real* sum) {
      for (int64_t row = task * kRowsATask; row < std::min(out.rows, (task + 1) * kRowsATask); ++row) {
        std::fill_n(sum, width + 1, Real(0));
        if (own_factors) Row<Real>(call.own, row).add_to(sum, sum[width], own_factors[row]);
        for (int64_t at = row * each; at < (row + 1) * each; ++at) {
          const int64_t ahead = index[std::min(at + kPrefetchAhead, entries - 1)];
          if (ahead != index[at]) Row<Real>(call.table, ahead).prefetch();
          Row<Real>(call.table, index[at]).add_to(sum, sum[width], factors[at]);
        }
        Row<Real>(out, row).copy_from(sum);
      }
    };
    parallel_with_scratch<Real>((out.rows + kRowsATask - 1) / kRowsATask, threads, width + 1, work);
  });
}

// Each task reads the whole index and serves its own rows of the total. So every sum has one order.
void scatter(const ScatterCall& call) {
  constexpr int kMostTasks = 16;  // more would only wait for memory
  constexpr int kRunBits = 6;     // a task's rows come in runs of 64, which share no cache line with others
  const Affine& total = call.total;
  const int64_t width = total.width, each = call.links.each, entries = call.rows.rows * each;
  const int tasks = std::min(kMostTasks, useful_threads(call.threads, entries * width / 8));
  with_real_type(total.dtype, [&](auto real) {
    using Real = decltype(real);
    const int64_t* index = call.links.index;
    const Real* factors = static_cast<const Real*>(call.links.factors);
    Real *matrix = static_cast<Real*>(total.matrix), *bias = static_cast<Real*>(total.bias);
    parallel_for(tasks, tasks == 1 ? 1 : call.threads, [&](int64_t task, int) HAFRAME_WHOLE {
      const auto is_own = [&](int64_t target) { return uint32_t(target >> kRunBits) % tasks == task; };
      for (int64_t row = 0, at = 0; row < call.rows.rows; ++row) {
        for (const int64_t end = at + each; at < end; ++at) {
          const int64_t target = index[at], ahead = index[std::min(at + 2 * kPrefetchAhead, entries - 1)];
          if (ahead != target && is_own(ahead)) Row<Real>(total, ahead).prefetch();
          if (is_own(target))
            Row<Real>(call.rows, row).add_to(matrix + target * width, bias[target], factors[at]);
        }
      }
    });
  });
}
