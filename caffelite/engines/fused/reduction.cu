// The ways to walk over distributions. Each reads a job's inputs into registers, reduces, and writes from those
// same registers, so memory is touched once. reduction.py picks the way and its sizes from the shape.
#include "../../devices/common.cuh"
#include "summary.cuh"
#include "jobs.cuh"

template <int COUNT, class Job, class Items> DEVICE void absorb(const Job& job, typename Job::Found& found, Items item) {
  if constexpr (Job::Found::MAX) {
    auto highest = found.field[0];
    UNROLL for (int i = 0; i < COUNT; ++i) highest = fmax(highest, item(i).first);
    found.raise_max(highest);
  }
  UNROLL for (int i = 0; i < COUNT; ++i) job.add(found, item(i));
}

// A loss is added up in a fixed order: by thread, by block, then by `finish_loss`. So it is repeatable.
struct LossTotal {
  double loss = 0;
  unsigned counted = 0;

  template <class Job> DEVICE void add(const Job& job) {
    if constexpr (!Job::WRITES) {
      loss += job.counted ? job.loss : 0;
      counted += job.counted;
    }
  }

  template <class Job, int BLOCK> DEVICE void publish(const Arguments& given) const {
    if constexpr (!Job::WRITES) {
      Summary<double, false, 2> total = {{loss, double(counted)}};
      total.merge_group<BLOCK>();
      if (threadIdx.x == 0) store(given.block_losses + 2 * blockIdx.x, Pack<double, 2>{{total.field[0], total.field[1]}});
    }
  }
};

// One block of 1024. A `fixed_divisor` of 0 stands for the number of counted labels.
template <class W> __global__ void finish_loss(const double* block_losses, Index blocks, double fixed_divisor, W* loss, W* divisor) {
  Summary<double, false, 2> total = {};
  for (Index block = threadIdx.x; block < blocks; block += 1024) {
    const auto pair = load<2>(block_losses + 2 * block);
    total.merge({{pair.at[0], pair.at[1]}});
  }
  total.merge_group<1024>();
  if (threadIdx.x) return;
  const double used = fixed_divisor ? fixed_divisor : fmax(total.field[1], 1.0);
  *loss = total.field[0] / used;
  *divisor = used;
}

// COUNT packs of N values from each of a job's inputs, in registers.
template <class Job, int N, int COUNT> struct Held {
  using T = typename Job::T;
  using W = typename Job::W;
  Pack<T, N> first[COUNT], second[COUNT];

  template <bool LAST_USE = false> DEVICE void fetch(const Arguments& given, int pack, Index at, bool inside) {
    UNROLL for (int k = 0; k < N; ++k) blank(pack, k);
    if (!inside) return;
    first[pack] = load<N, LAST_USE>(static_cast<const T*>(given.first) + at);
    if (Job::INPUTS > 1) second[pack] = load<N, LAST_USE>(static_cast<const T*>(given.second) + at);
  }
  DEVICE void blank(int pack, int k) { first[pack].at[k] = T(Job::padding()), second[pack].at[k] = T(W(0)); }
  DEVICE Item<W> item(int pack, int k, int channel) const { return {W(first[pack].at[k]), W(second[pack].at[k]), channel}; }
};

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
    absorb<PACKS * N>(job, found, [&](int i) { return held.item(i / N, i % N, channel(i / N) < end ? channel(i / N) + i % N : -1); });
  }

  template <bool LAST_USE = false> DEVICE void write(const Arguments& given, const Job& job) const {
    UNROLL for (int p = 0; p < PACKS; ++p) {
      if (!touches(p)) continue;
      T* to = static_cast<T*>(given.output) + row_start + channel(p);
      Pack<T, N> result;
      UNROLL for (int k = 0; k < N; ++k) result.at[k] = T(job.output(held.item(p, k, channel(p) + k)));
      if (ALIGNED || is_whole(p)) {
        store<LAST_USE>(to, result);
      } else {
        UNROLL for (int k = 0; k < N; ++k) if (has(p, k)) to[k] = result.at[k];
      }
    }
  }
};

// Rows that fit the registers of GROUP threads: part of a warp, a warp, or up to a block.
template <class Job, int BLOCK, int GROUP, int PACKS, bool ALIGNED>
__global__ void __launch_bounds__(BLOCK) rows(const Arguments given) {
  LossTotal total;
  for (Index first = Index(blockIdx.x) * (BLOCK / GROUP); first < given.outer; first += Index(gridDim.x) * (BLOCK / GROUP)) {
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
    if (real && threadIdx.x % GROUP == 0) total.add(job);
  }
  total.publish<Job, BLOCK>(given);
}

// Asks L2 for a stretch, so that memory stays busy while a team waits for its slowest block.
template <class Job> DEVICE void prefetch(const Arguments& given, Index row, int number) {
#if __CUDA_ARCH__ >= 900
  using T = typename Job::T;
  const Index from = (row * given.channels & -given.alignment) + number * given.span;
  const Index count = min(given.span, (row + 1) * given.channels - from) & -Index(PER_PACK<T>);
  if (threadIdx.x >= Job::INPUTS || row >= given.outer || count <= 0) return;
  const T* address = static_cast<const T*>(threadIdx.x ? given.second : given.first) + from;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(unsigned(count * sizeof(T))));
#endif
}

// Rows too long for a block. A team of `parts` blocks holds one, which may be the whole GPU. If even that is too
// small, each block takes several `tiles`, keeps the last, and reads the others again, newest first, from L2.
template <class Job, int BLOCK, int PER_MULTIPROCESSOR, int PACKS, bool ALIGNED, bool HINT>
__global__ void __launch_bounds__(BLOCK, PER_MULTIPROCESSOR) long_rows(const Arguments given) {
  const int parts = given.parts, last = given.tiles - 1, span = given.span, teams = gridDim.x / parts;
  Team team(given.mailboxes, parts);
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
    stretch.template fetch<HINT>(given, row, last * parts + team.part, span);
    stretch.add_to(job, found);
    if (given.prefetch) prefetch<Job>(given, row + teams, team.part);
    found.template merge_group<BLOCK>();
    team.merge<BLOCK>(found);
    job.finish(found);
    if (threadIdx.x == 0 && team.part == 0) total.add(job);
    if (!Job::WRITES) continue;
    stretch.template write<HINT>(given, job);
    for (int tile = last - 1; tile >= 0; --tile) {
      stretch.template fetch<HINT>(given, row, tile * parts + team.part, span);
      stretch.template write<HINT>(given, job);
    }
  }
  team.leave(given.outer / teams + 1);
  total.publish<Job, BLOCK>(given);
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
    UNROLL for (int r = 0; r < EACH; ++r) jobs[r].begin(given, first + min(r * BLOCK + int(threadIdx.x), real_rows - 1));
    UNROLL for (int p = 0; p < PACKS; ++p) {
      store(staged[0][p * BLOCK + threadIdx.x].at, held.first[p]);
      if (Job::INPUTS > 1) store(staged[Job::INPUTS - 1][p * BLOCK + threadIdx.x].at, held.second[p]);
    }
    __syncthreads();
    UNROLL for (int r = 0; r < EACH; ++r) {
      const int row = r * BLOCK + threadIdx.x;
      if (row >= real_rows) continue;
      Item<W> items[CHANNELS];
      UNROLL for (int c = 0; c < CHANNELS; ++c) items[c] = {W(firsts[row * CHANNELS + c]), W(seconds[row * CHANNELS + c]), c};
      auto found = Job::Found::empty();
      absorb<CHANNELS>(jobs[r], found, [&](int c) { return items[c]; });
      jobs[r].finish(found);
      total.add(jobs[r]);
      UNROLL for (int c = 0; c < CHANNELS * Job::WRITES; ++c) firsts[row * CHANNELS + c] = T(jobs[r].output(items[c]));
    }
    __syncthreads();
    UNROLL for (int p = 0; p < PACKS * Job::WRITES; ++p) {
      if (inside(p)) store(static_cast<T*>(given.output) + start + p * BLOCK * N, load<N>(staged[0][p * BLOCK + threadIdx.x].at));
    }
  }
  total.publish<Job, BLOCK>(given);
}

// Merges each of N neighbouring distributions over the threads that share it: every LANES-th of the block.
template <int BLOCK, int LANES, int N, class Found> DEVICE void merge_columns(Found (&found)[N]) {
  constexpr int WIDTH = LANES < 32 ? 32 : LANES, SLICES = BLOCK / WIDTH;
  UNROLL for (int k = 0; k < N; ++k) found[k].template merge_lanes<LANES, 32>();
  if constexpr (SLICES > 1 && Found::FIELDS > 0) {
    __shared__ Found of_slice[SLICES][N * LANES], merged[N * LANES];
    const int lane = threadIdx.x % LANES;
    UNROLL for (int k = 0; k < N; ++k) if (threadIdx.x % WIDTH < LANES) of_slice[threadIdx.x / WIDTH][k * LANES + lane] = found[k];
    __syncthreads();
    for (int column = threadIdx.x; column < N * LANES; column += BLOCK) {
      Found all = of_slice[0][column];
      UNROLL for (int slice = 1; slice < SLICES; ++slice) all.merge(of_slice[slice][column]);
      merged[column] = all;
    }
    __syncthreads();
    UNROLL for (int k = 0; k < N; ++k) found[k] = merged[k * LANES + lane];
  }
}

// Spatial layouts. LANES threads lie along the inner axis with N neighbouring distributions each, and the rest of
// the block along the channels with DEPTH each. With more channels than that it is TILED, as long_rows is.
template <class Job, int BLOCK, int PER_MULTIPROCESSOR, int LANES, int N, int DEPTH, bool TILED>
__global__ void __launch_bounds__(BLOCK, PER_MULTIPROCESSOR) columns(const Arguments given) {
  using T = typename Job::T;
  constexpr int DOWN = BLOCK / LANES;
  const Index count = given.outer * given.inner;
  const int channels = given.channels, last = TILED ? given.tiles - 1 : 0;
  LossTotal total;
  for (Index first = Index(blockIdx.x) * LANES * N; first < count; first += Index(gridDim.x) * LANES * N) {
    const Index wanted = first + threadIdx.x % LANES * N;
    const bool real = wanted < count;
    const Index distribution = real ? wanted : first;
    const Index start = distribution + distribution / given.inner * (channels - 1) * given.inner;
    auto channel = [&](int tile, int d) { return (tile * DEPTH + d) * DOWN + (DOWN > 1 ? int(threadIdx.x / LANES) : 0); };
    auto inside = [&](int tile, int d) { return (!TILED && d < DEPTH - 1) || channel(tile, d) < channels; };
    Held<Job, N, DEPTH> held;
    auto fetch = [&](int tile) {
      Index at = start + channel(tile, 0) * given.inner;
      UNROLL for (int d = 0; d < DEPTH; ++d, at += DOWN * given.inner) held.fetch(given, d, at, inside(tile, d));
    };
    Job jobs[N];
    typename Job::Found found[N];
    for (int tile = 0; tile <= last; ++tile) {
      fetch(tile);
      UNROLL for (int k = 0; k < N; ++k) {
        if (tile == 0) jobs[k].begin(given, distribution + k), found[k] = Job::Found::empty();
        absorb<DEPTH>(jobs[k], found[k], [&](int d) { return held.item(d, k, channel(tile, d)); });
      }
    }
    merge_columns<BLOCK, LANES>(found);
    UNROLL for (int k = 0; k < N; ++k) {
      jobs[k].finish(found[k]);
      if (real && threadIdx.x < LANES) total.add(jobs[k]);
    }
    for (int tile = last; Job::WRITES && real && tile >= 0; --tile) {
      if (tile < last) fetch(tile);
      // Stepping a pointer stops the compiler from keeping every load's 64-bit offset in registers for its store.
      T* to = static_cast<T*>(given.output) + start + channel(tile, 0) * given.inner;
      UNROLL for (int d = 0; d < DEPTH; ++d, to += DOWN * given.inner) {
        if (!inside(tile, d)) continue;
        Pack<T, N> result;
        UNROLL for (int k = 0; k < N; ++k) result.at[k] = T(jobs[k].output(held.item(d, k, channel(tile, d))));
        store(to, result);
        asm volatile("" : "+l"(to));
      }
    }
  }
  total.publish<Job, BLOCK>(given);
}
