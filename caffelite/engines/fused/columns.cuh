// The traversal for distributions whose values lie `inner` apart.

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

// With an odd inner size every channel starts at another offset in its cache line, and stores that cover part of a
// sector are slow. So the block trades results, and each warp stores an aligned run. `start` is the block's first.
template <int BLOCK, int CHANNELS, class T, class Result> DEVICE void write_realigned(const Arguments& given, Index start, Result result) {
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
// the block along the channels with DEPTH each. With more channels than that it is TILED, as long_rows is.
template <class Job, int BLOCK, int PER_MULTIPROCESSOR, int LANES, int N, int DEPTH, bool TILED, bool REALIGN>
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
    auto start_of = [&](Index number) { return number + number / given.inner * (channels - 1) * given.inner; };
    const Index start = start_of(distribution);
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
    // A block that has its multiprocessor to itself keeps memory busy by fetching for the one that will follow it.
    if (PER_MULTIPROCESSOR == 1 && DOWN > 1 && given.prefetch && wanted + given.prefetch < count) {
      Index at = start_of(wanted + given.prefetch) + channel(0, 0) * given.inner;
      UNROLL for (int d = 0; d < DEPTH; ++d, at += DOWN * given.inner) {
        UNROLL for (int input = 0; input < Job::INPUTS * inside(0, d); ++input)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const T*>(input ? given.second : given.first) + at));
      }
    }
    merge_columns<BLOCK, LANES>(found);
    UNROLL for (int k = 0; k < N; ++k) {
      jobs[k].finish(found[k]);
      if (real && threadIdx.x < LANES) total.add(jobs[k]);
    }
    if constexpr (REALIGN) {
      if (first % given.inner + BLOCK <= given.inner) {
        write_realigned<BLOCK, DEPTH, T>(given, start - threadIdx.x, [&](int d) { return T(jobs[0].output(held.item(d, 0, d))); });
        continue;
      }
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
