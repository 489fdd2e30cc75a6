// Backward: the stored gradient times the upstream factor, rounded once.

template <class Real, class Stored>
void scale_range(const ScaleCall& call, int64_t begin, int64_t end) {
  constexpr int L = kLanes<Real>;
  const Stored* input = static_cast<const Stored*>(call.input);
  Stored* output = static_cast<Stored*>(call.output);
  for (int64_t row = call.per_row ? begin / call.dim : 0; begin < end; ++row) {
    const Real factor = static_cast<const Real*>(call.factors)[row];
    const int64_t stop = call.per_row ? std::min(end, (row + 1) * call.dim) : end;
    for (; begin + L <= stop; begin += L)
      store<Real, L>(output + begin, load<Real, L>(input + begin) * factor);
    for (; begin < stop; ++begin) store<Real, 1>(output + begin, load<Real, 1>(input + begin) * factor);
  }
}

void scale_rows(const ScaleCall& call) {
  constexpr int64_t step = 1 << 15;
  const int64_t elements = call.rows * call.dim;
  if (call.output != call.input) expect_writes(call.output, elements * size_of(call.dtype));
  parallel_for((elements + step - 1) / step, useful_threads(call.threads, elements / 4),
               [&](int64_t task, int) {
                 with_stored_type<double>(call.dtype, [&](auto* type) {
                   using Stored = std::remove_pointer_t<decltype(type)>;
                   using Real = std::conditional_t<sizeof(Stored) == 8, double, float>;
                   scale_range<Real, Stored>(call, task * step, std::min(elements, (task + 1) * step));
                 });
               });
}
