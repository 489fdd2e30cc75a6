// Sharing a batch among threads.

// parallel_for, which also hands each task `count` values of scratch memory.
template <class Real, class Work>
void parallel_with_scratch(int64_t tasks, int threads, int64_t count, const Work& work) {
  Arena measure;
  measure.take<Real>(count);
  const Scratch scratch(measure.used() * std::min<int64_t>(threads, tasks), threads);
  parallel_for(tasks, threads, [&](int64_t task, int thread) HAFRAME_WHOLE {
    work(task, reinterpret_cast<Real*>(scratch.data() + measure.used() * thread));
  });
}

// visit(piece, its index, thread)
template <class Visit>
HAFRAME_INLINE void for_each_piece(const Plan& plan, int threads, const Visit& visit) {
  const auto work = [&](int64_t at, int thread) HAFRAME_WHOLE { visit(plan.pieces[at], at, thread); };
  if (threads > 1) return parallel_for(plan.pieces.size(), threads, work);
  for (size_t at = 0; at < plan.pieces.size(); ++at) work(at, 0);
}

// Each thread takes whole packs, or, where packs are few and long, every pack's
// pieces. `Worker` sums in one order either way, so the result does not depend on the threads.
//
// A Worker is made as Worker(job, arena, helpers), and `run(pack)` may use that many threads.
template <class Worker, int L, class Job>
void for_each_pack(const Job& job, int64_t rows, int64_t columns, int threads) {
  const int64_t packs = (rows + L - 1) / L;
  threads = useful_threads(threads, packs * kLanes<float> * columns);
  const bool split_packs =
      packs < 4 * int64_t{threads} && packs % threads != 0 && columns >= 4096 * int64_t{threads};
  const int helpers = split_packs ? threads : 1;
  const int workers = split_packs ? 1 : static_cast<int>(std::min<int64_t>(threads, packs));

  Arena measure;
  Worker(job, measure, helpers);
  const size_t bytes = measure.used();
  const Scratch scratch(bytes * workers, threads);
  const int64_t step =
      split_packs ? packs : std::clamp<int64_t>(packs / (4 * threads), 1, 1 + 1024 / columns);
  parallel_for((packs + step - 1) / step, split_packs ? 1 : threads, [&](int64_t task, int thread) {
    Arena arena(scratch.data() + bytes * thread);
    Worker worker(job, arena, helpers);
    for (int64_t pack = task * step; pack < std::min(packs, (task + 1) * step); ++pack) worker.run(pack);
  });
}

// Calls work(Real{}, lanes). A row or two would leave a vector nearly empty, so they go one by one.
template <class Work>
void with_pack_shape(int32_t depth, DType dtype, int64_t rows, const Work& work) {
  // Rounding errors add up along a path: at 5,000 levels, float32 was 2e-5 off in the gradient.
  with_real_type(depth > 64 ? DType::kFloat64 : dtype, [&](auto real) {
    if (rows <= 2) {
      work(real, std::integral_constant<int, 1>());
    } else {
      work(real, std::integral_constant<int, kLanes<decltype(real)>>());
    }
  });
}
