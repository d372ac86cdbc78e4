// Traversals for distributions whose values are neighbours in memory.

// A stretch of one row, dealt pack by pack to GROUP threads. If a row may start or end inside a pack (not ALIGNED),
// whole aligned packs are still loaded and the neighbours' values are blanked.
template <class Job, int GROUP, int PACKS, bool ALIGNED> struct Stretch {
  using T = typename Job::T;
  static constexpr int N = PER_PACK<T>;
  Held<Job, N, PACKS> held;
  Index row_start;
  int start, end;  // channels; `start` is this thread's first, and is negative before an unaligned row

  DEVICE int channel(int pack) const { return start + pack * GROUP * N; }
  DEVICE bool touches(int pack) const { return channel(pack) < end && (ALIGNED || channel(pack) + N > 0); }
  DEVICE bool is_whole(int pack) const { return channel(pack) >= 0 && channel(pack) + N <= end; }
  DEVICE bool has(int pack, int k) const { return channel(pack) + k >= 0 && channel(pack) + k < end; }

  // The `number`th stretch of `span` values, counted from the aligned address at or before the row's start.
  template <bool LAST_USE = false> DEVICE void fetch(const Arguments& given, Index row, int number, int span) {
    row_start = row * given.channels;
    const int from = number * span - (ALIGNED ? 0 : int(row_start & (given.alignment - 1)));
    start = from + threadIdx.x % GROUP * N;
    end = min(from + span, int(given.channels));
    UNROLL for (int p = 0; p < PACKS; ++p) held.template fetch<LAST_USE>(given, p, row_start + channel(p), touches(p));
    UNROLL for (int p = 0; p < PACKS; ++p) {
      if (ALIGNED || is_whole(p)) continue;
      UNROLL for (int k = 0; k < N; ++k) if (!has(p, k)) held.blank(p, k);
    }
  }

  DEVICE void add_to(const Job& job, typename Job::Found& found) const {
    // A blanked item may belong to the next stretch; no label may match it.
    absorb<PACKS * N>(
        job, found, [&](int i) { return held.item(i / N, i % N, channel(i / N) < end ? channel(i / N) + i % N : -1); });
  }

  template <bool LAST_USE = false> DEVICE void write(const Arguments& given, const Job& job) const {
    UNROLL for (int p = 0; p < PACKS; ++p) {
      if (!touches(p)) continue;
      T* to = static_cast<T*>(given.output) + row_start + channel(p);
      const auto result = packed<T, N>([&](int k) { return job.output(held.item(p, k, channel(p) + k)); });
      if (ALIGNED || is_whole(p)) {
        store_whole<LAST_USE>(to, result);
      } else {
        UNROLL for (int k = 0; k < N; ++k) if (has(p, k)) to[k] = result.at[k];
      }
    }
  }
};

// Rows that fit the registers of GROUP threads: part of a warp, a warp, or up to a block.
template <class Job, int BLOCK, int GROUP, int PACKS, bool ALIGNED>
__global__ void __launch_bounds__(BLOCK) rows(const Arguments given) {
  if (Job::is_done(given)) return;
  LossTotal total;
  for (Index first = Index(blockIdx.x) * (BLOCK / GROUP); first < given.outer;
       first += Index(gridDim.x) * (BLOCK / GROUP)) {
    const Index row = first + threadIdx.x / GROUP;
    const bool real = row < given.outer;  // the other threads must still take part in shuffles and barriers
    Stretch<Job, GROUP, PACKS, ALIGNED> stretch;
    stretch.fetch(given, real ? row : first, 0, GROUP * PACKS * stretch.N);
    Job job;
    job.begin(given, real ? row : first);
    auto found = Job::Found::empty();
    stretch.add_to(job, found);
    found.template merge_group<GROUP>();
    job.finish(found);
    if (Job::WRITES && real) stretch.write(given, job);
    if (real && threadIdx.x % GROUP == 0) total.add(given, job, row);
  }
  total.publish<Job>(given);
}

#if __CUDA_ARCH__ >= 900
// Rows that fit the registers of a cluster of blocks. Only for jobs that write.
template <class Job, int BLOCK, int BLOCKS, int PACKS, bool ALIGNED>
__global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(BLOCK, 1024 / BLOCK)
    cluster_rows(const Arguments given) {
  Stretch<Job, BLOCK, PACKS, ALIGNED> stretch;
  stretch.fetch(given, blockIdx.x / BLOCKS, blockIdx.x % BLOCKS, given.span);
  Job job;
  job.begin(given, blockIdx.x / BLOCKS);
  auto found = Job::Found::empty();
  stretch.add_to(job, found);
  found.template merge_group<BLOCK>();
  Cluster<BLOCKS>::merge_blocks(found);
  job.finish(found);
  stretch.write(given, job);
  Cluster<BLOCKS>::leave();
}
#endif

// Asks L2 for the first `prefetch` values of a stretch, so that memory stays busy while a team waits for its slowest
// block.
template <class Job> DEVICE void prefetch(const Arguments& given, Index row, int number) {
  using T = typename Job::T;
  const Index from = (row * given.channels & -given.alignment) + number * given.span;
  const Index count = min(given.prefetch, (row + 1) * given.channels - from) & -Index(PER_PACK<T>);
  if (threadIdx.x >= Job::INPUTS || row >= given.outer || count <= 0) return;
  const T* address = static_cast<const T*>(threadIdx.x ? given.second : given.first) + from;
  prefetch_to_l2(address, count * sizeof(T));
}

// Rows too long for a block. A team of `parts` blocks holds one, which may be the whole GPU. If even that is too
// small, each block takes several `tiles`, keeps the last, and reads the others again, newest first, from L2.
// Working AHEAD prefetches the next row, and marks this one's lines as done with to make room for it.
template <class Job, int BLOCK, int PER_MULTIPROCESSOR, int PACKS, bool ALIGNED, bool AHEAD>
__global__ void __launch_bounds__(BLOCK, PER_MULTIPROCESSOR) long_rows(const Arguments given) {
  const int parts = given.parts, last = given.tiles - 1, span = given.span, teams = gridDim.x / parts;
  if (Job::is_done(given)) return;
  Team team(given.mailboxes, parts, Job::Found::FIELDS > 0);
  LossTotal total;
  for (Index row = blockIdx.x / parts; row < given.outer; row += teams) {
    Stretch<Job, BLOCK, PACKS, ALIGNED> stretch;
    Job job;
    job.begin(given, row);
    auto found = Job::Found::empty();
    for (int tile = 0; tile < last; ++tile) {
      stretch.fetch(given, row, tile * parts + team.part, span);
      stretch.add_to(job, found);
    }
    stretch.template fetch<AHEAD>(given, row, last * parts + team.part, span);
    stretch.add_to(job, found);
    if (given.prefetch) prefetch<Job>(given, row + teams, team.part);
    found.template merge_group<BLOCK>();
    team.merge<BLOCK>(found);
    job.finish(found);
    if (threadIdx.x == 0 && team.part == 0) total.add(given, job, row);
    if (!Job::WRITES) continue;
    stretch.template write<AHEAD>(given, job);
    for (int tile = last - 1; tile >= 0; --tile) {
      stretch.template fetch<AHEAD>(given, row, tile * parts + team.part, span);
      stretch.template write<AHEAD>(given, job);
    }
  }
  team.leave(given.outer / teams + 1);
  total.publish<Job>(given);
}

// Rows of a few values. Whole packs move through shared memory, and each thread then has EACH rows to itself.
template <class Job, int BLOCK, int CHANNELS, int EACH>
__global__ void __launch_bounds__(BLOCK) tiny_rows(const Arguments given) {
  using T = typename Job::T;
  using W = typename Job::W;
  constexpr int N = PER_PACK<T>, ROWS = BLOCK * EACH, PACKS = (CHANNELS * EACH + N - 1) / N;
  __shared__ Pack<T, N> staged[Job::INPUTS][PACKS * BLOCK];
  T *firsts = staged[0]->at, *seconds = staged[Job::INPUTS - 1]->at;
  LossTotal total;
  for (Index first = Index(blockIdx.x) * ROWS; first < given.outer; first += Index(gridDim.x) * ROWS) {
    const int real_rows = min(Index(ROWS), given.outer - first);
    const Index start = first * CHANNELS + threadIdx.x * N;
    auto inside = [&](int pack) { return (pack * BLOCK + threadIdx.x) * N < real_rows * CHANNELS; };
    Held<Job, N, PACKS> held;
    UNROLL for (int p = 0; p < PACKS; ++p) held.fetch(given, p, start + p * BLOCK * N, inside(p));
    Job jobs[EACH];
    UNROLL for (int r = 0; r < EACH; ++r) {
      jobs[r].prepare(given);
      jobs[r].turn_to(given, first + min(r * BLOCK + int(threadIdx.x), real_rows - 1));
    }
    UNROLL for (int p = 0; p < PACKS; ++p) {
      store(staged[0][p * BLOCK + threadIdx.x].at, held.first[p]);
      if (Job::INPUTS > 1) store(staged[Job::INPUTS - 1][p * BLOCK + threadIdx.x].at, held.second[p]);
    }
    __syncthreads();
    UNROLL for (int r = 0; r < EACH; ++r) {
      const int row = r * BLOCK + threadIdx.x;
      if (row >= real_rows) continue;
      Item<W> items[CHANNELS];
      UNROLL for (int c = 0; c < CHANNELS; ++c)
          items[c] = {W(firsts[row * CHANNELS + c]), W(seconds[row * CHANNELS + c]), c};
      auto found = Job::Found::empty();
      absorb<CHANNELS>(jobs[r], found, [&](int c) { return items[c]; });
      if constexpr (Job::PICKS) jobs[r].picked = firsts[row * CHANNELS + jobs[r].label];
      jobs[r].finish(found);
      total.add(given, jobs[r], first + row);
      UNROLL for (int c = 0; c < CHANNELS * Job::WRITES; ++c)
          firsts[row * CHANNELS + c] = narrowed<T>(jobs[r].output(items[c]));
    }
    __syncthreads();
    UNROLL for (int p = 0; p < PACKS * Job::WRITES; ++p) {
      T* to = static_cast<T*>(given.output) + start + p * BLOCK * N;
      if (inside(p)) store_whole(to, load<N>(staged[0][p * BLOCK + threadIdx.x].at));
    }
  }
  total.publish<Job>(given);
}
