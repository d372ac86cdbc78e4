// The traversal for distributions whose values lie `inner` apart.

// Merges each of N neighbouring distributions over the threads that share it: every LANES-th of the block.
template <int BLOCK, int BLOCKS, int LANES, int N, class Found> DEVICE void merge_columns(Found (&found)[N]) {
  constexpr int WIDTH = LANES < 32 ? 32 : LANES, SLICES = BLOCK / WIDTH;
  UNROLL for (int k = 0; k < N; ++k) found[k].template merge_lanes<LANES, 32>();
  if constexpr (SLICES > 1) {
    static_assert(N * LANES <= BLOCK);
    __shared__ Found of_slice[SLICES][N * LANES], merged[N * LANES];
    const int lane = threadIdx.x % LANES;
    const bool merges = threadIdx.x < N * LANES;
    UNROLL for (int k = 0; k < N; ++k) if (threadIdx.x % WIDTH < LANES)
        of_slice[threadIdx.x / WIDTH][k * LANES + lane] = found[k];
    __syncthreads();
    Found all;
    if (merges) {
      all = of_slice[0][threadIdx.x];
      UNROLL for (int slice = 1; slice < SLICES; ++slice) all.merge(of_slice[slice][threadIdx.x]);
    }
    if constexpr (BLOCKS > 1) {
      if (merges) of_slice[0][threadIdx.x] = all;
      all = Cluster<BLOCKS>::merge(of_slice[0] + threadIdx.x, merges);
    }
    if (merges) merged[threadIdx.x] = all;
    __syncthreads();
    UNROLL for (int k = 0; k < N; ++k) found[k] = merged[k * LANES + lane];
  }
}

// With an odd inner size every channel starts at another offset in its cache line, and stores that cover part of a
// sector are slow. So the block trades results, and each warp stores an aligned run. `start` is the block's first.
template <int BLOCK, int CHANNELS, class T, class Result>
DEVICE void write_realigned(const Arguments& given, Index start, Result result) {
  __shared__ T staged[CHANNELS][BLOCK];
  __syncthreads();
  UNROLL for (int c = 0; c < CHANNELS; ++c) staged[c][threadIdx.x] = result(c);
  __syncthreads();
  UNROLL for (int c = 0; c < CHANNELS; ++c, start += given.inner) {
    const unsigned column = (threadIdx.x - unsigned(start)) % BLOCK;
    static_cast<T*>(given.output)[start + column] = staged[c][column];
  }
}

// Spatial layouts. LANES threads lie along the inner axis with N neighbouring distributions each, and the rest of
// the block along the channels with DEPTH each. A loss may be TILED over more channels than that.
template <class Job, int BLOCK, int BLOCKS, int LANES, int N, int DEPTH, bool TILED, bool REALIGN>
DEVICE void walk_columns(const Arguments& given) {
  using T = typename Job::T;
  static_assert(!(TILED && Job::WRITES));
  constexpr int DOWN = BLOCKS * BLOCK / LANES;
  const int place = DOWN > 1 ? (blockIdx.x % BLOCKS * BLOCK + threadIdx.x) / LANES : 0;
  const Index count = given.outer * given.inner;
  const int channels = given.channels, last = TILED ? given.tiles - 1 : 0;
  LossTotal total;
  for (Index first = Index(blockIdx.x / BLOCKS) * LANES * N; first < count;
       first += Index(gridDim.x / BLOCKS) * LANES * N) {
    const Index wanted = first + threadIdx.x % LANES * N;
    const bool real = wanted < count;
    const Index distribution = real ? wanted : first;
    const Index start = distribution + distribution / given.inner * (channels - 1) * given.inner;
    auto channel = [&](int tile, int d) { return (tile * DEPTH + d) * DOWN + place; };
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
        if (tile == 0) jobs[k].prepare(given), jobs[k].turn_to(given, distribution + k), found[k] = Job::Found::empty();
        if constexpr (Job::PICKS && DOWN == 1 && !TILED) {
          UNROLL for (int d = 0; d < DEPTH; ++d) {
            const auto value = held.item(d, k, d).first;  // under a test for equality it would go to local memory
            jobs[k].picked = d == 0 || d <= jobs[k].label ? value : jobs[k].picked;
          }
        } else if (tile == 0 && threadIdx.x < LANES) {
          jobs[k].pick(given, distribution + k);
        }
        absorb<DEPTH>(jobs[k], found[k], [&](int d) { return held.item(d, k, channel(tile, d)); });
      }
    }
    if constexpr (Job::Found::FIELDS > 0) merge_columns<BLOCK, BLOCKS, LANES>(found);
    UNROLL for (int k = 0; k < N; ++k) {
      jobs[k].finish(found[k]);
      if (real && threadIdx.x < LANES) total.add(given, jobs[k], distribution + k);
    }
    if constexpr (REALIGN) {
      if (first % given.inner + BLOCK <= given.inner) {
        write_realigned<BLOCK, DEPTH, T>(given, start - threadIdx.x,
                                         [&](int d) { return T(jobs[0].output(held.item(d, 0, d))); });
        continue;
      }
    }
    if (Job::WRITES && real) {
      // Stepping a pointer stops the compiler from keeping every load's 64-bit offset in registers for its store.
      T* to = static_cast<T*>(given.output) + start + channel(0, 0) * given.inner;
      UNROLL for (int d = 0; d < DEPTH; ++d, to += DOWN * given.inner) {
        if (!inside(0, d)) continue;
        store_whole(to, packed<T, N>([&](int k) { return jobs[k].output(held.item(d, k, channel(0, d))); }));
        asm volatile("" : "+l"(to));
      }
    }
    if constexpr (BLOCKS > 1 && Job::Found::FIELDS > 0) Cluster<BLOCKS>::leave();
  }
  total.publish<Job>(given);
}

template <class Job, int BLOCK, int PER_MULTIPROCESSOR, int LANES, int N, int DEPTH, bool TILED, bool REALIGN>
__global__ void __launch_bounds__(BLOCK, PER_MULTIPROCESSOR) columns(const Arguments given) {
  walk_columns<Job, BLOCK, 1, LANES, N, DEPTH, TILED, REALIGN>(given);
}

#if __CUDA_ARCH__ >= 900
// A cluster shares the channels, so that each block can take a longer run of neighbours. Only for jobs that write.
template <class Job, int BLOCK, int PER_MULTIPROCESSOR, int BLOCKS, int LANES, int N, int DEPTH>
__global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(BLOCK, PER_MULTIPROCESSOR)
    cluster_columns(const Arguments given) {
  walk_columns<Job, BLOCK, BLOCKS, LANES, N, DEPTH, false, false>(given);
}
#endif
