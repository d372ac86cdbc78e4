// The traversal for few channels: a tile with all of them goes through shared memory, in whole aligned packs.

// A tile is either `span` whole slabs in one run, or a run of `width` values from each channel of a slab. Those lie
// `pitch` apart in shared memory, which differs from `inner` by whole sectors, so every pack stays aligned.
//
// Writing part of a sector is slow. With a `halo`, a run starts that much early, and only whole sectors are written.
template <class T> struct Tile {
  static constexpr int N = PER_PACK<T>, SECTOR = 2 * N;
  Index origin, distribution;  // what the start of shared memory stands for, and the first distribution
  int lead, runs, length, distributions, pitch, gap;  // the gap is `inner` less `pitch`, in packs
  bool writes_start = true, writes_end = true;  // of its runs, in the sectors that they do not fill
  unsigned per_pitch;

  DEVICE Tile(const Arguments& given, Index number) : pitch(given.pitch), per_pitch(given.reciprocal) {
    Index start;
    gap = (given.inner - pitch) / N;
    if (given.strips == 1) {
      distribution = number * given.span * given.inner, start = distribution * given.channels;
      distributions = int(min(given.span, given.outer - number * given.span)) * pitch;
      runs = 1, length = distributions * int(given.channels);
    } else {
      const Index slab = quotient(number, given.strips), own = (number - slab * given.strips) * given.width;
      const Index first = own ? own - given.halo : 0, end = min(own + given.width, given.inner);
      distribution = slab * given.inner + first, start = slab * given.channels * given.inner + first;
      runs = given.channels, length = distributions = end - first;
      writes_start = first == own, writes_end = !given.halo || end == given.inner;
    }
    lead = start & (SECTOR - 1), origin = start - lead;
  }

  // Calls `visit(pack in shared memory, pack from the origin, wanted)`. A pack is wanted if a run touches it, or if
  // FILLED, fills its sector.
  template <bool FILLED, class Visit> DEVICE void for_packs(Visit visit) const {
    const int end = lead + (runs - 1) * pitch + length, packs = FILLED ? end / SECTOR * 2 : (end + N - 1) / N;
    if (runs == 1) {
      _Pragma("unroll 2") for (int pack = threadIdx.x + (FILLED && lead ? 2 : 0); pack < packs; pack += blockDim.x)
          visit(pack, Index(pack), true);
      return;
    }
    constexpr int UNIT = FILLED ? SECTOR : N;
    const unsigned limit = FILLED ? max(length - UNIT + 1, 0) : length + UNIT - 1;
    int last = (threadIdx.x * N | (UNIT - 1)) - lead;
    _Pragma("unroll 2") for (int pack = threadIdx.x; pack < packs; pack += blockDim.x, last += blockDim.x * N) {
      const int run = __umulhi(2 * max(last, 0), per_pitch);
      visit(pack, Index(run) * gap + pack, unsigned(last - run * pitch - FILLED * (UNIT - 1)) < limit);
    }
  }

  // Calls `visit(value in shared memory, value from the origin)` in the sectors that runs do not fill.
  template <class Visit> DEVICE void for_edges(Visit visit) const {
    if (!writes_start && !writes_end) return;
    for (unsigned edge = threadIdx.x; edge < runs * 2 * SECTOR; edge += blockDim.x) {
      const int run = edge / (2 * SECTOR), start = lead + run * pitch, bound = start + (edge & SECTOR ? length : 0);
      const int at = (bound & -SECTOR) + edge % SECTOR;
      if ((edge & SECTOR ? writes_end : writes_start) && bound % SECTOR && at >= start && at < start + length)
        visit(at, at + Index(run) * gap * N);
    }
  }
};

// `lanes` neighbouring threads share a distribution. Each has from LEAST to MOST of its values. Each input takes
// `slots` packs of shared memory, and `reciprocal` is 2^31 / `pitch`.
template <class Job, int LEAST, int MOST> __global__ void __launch_bounds__(256) tiles(const Arguments given) {
  using T = typename Job::T;
  using W = typename Job::W;
  using Found = typename Job::Found;
  constexpr int N = PER_PACK<T>;
  T *firsts = reinterpret_cast<T*>(dynamic_shared()), *seconds = firsts + int(given.slots) * N;
  W* labels = reinterpret_cast<W*>(firsts + Job::INPUTS * int(given.slots) * N);
  const int lanes = MOST > 8 ? given.lanes : 1, shift = 31 - __clz(lanes), lane = threadIdx.x & (lanes - 1);
  const int mine = (int(given.channels) - lane + lanes - 1) >> shift, stride = int(given.pitch) << shift;
  const int between_slabs = given.strips == 1 ? (given.channels - 1) * given.inner : 0;
  LossTotal total;
  for (Index number = blockIdx.x; number < given.tiles; number += gridDim.x) {
    const Tile<T> tile(given, number);
    if constexpr (Job::READS) {
      const T* first = static_cast<const T*>(given.first) + tile.origin;
      const T* second = static_cast<const T*>(given.second) + tile.origin;
      tile.template for_packs<false>([&](int pack, Index from, bool wanted) {
        stage(firsts + pack * N, first + from * N, wanted);
        if (Job::INPUTS > 1) stage(seconds + pack * N, second + from * N, wanted);
      });
    }
    int label_lead = 0;
    if constexpr (Job::LABELLED) {
      const W* from = static_cast<const W*>(given.labels) + tile.distribution;
      label_lead = reinterpret_cast<Index>(from) % 16 / sizeof(W);
      for (int at = threadIdx.x * PER_PACK<W>; at < label_lead + tile.distributions; at += blockDim.x * PER_PACK<W>)
        stage(labels + at, from - label_lead + at);
    }
    end_batch();
    Job job;
    job.prepare(given);
    await_batches<0>(0);
    __syncthreads();
    W loss = 0;  // of a few distributions
    // Whole warps take each turn, for the shuffles.
    for (int turn = threadIdx.x; (turn & -32) >> shift < tile.distributions; turn += blockDim.x) {
      const bool real = turn >> shift < tile.distributions;
      if (!real && lanes == 1) break;
      const int own = min(turn >> shift, tile.distributions - 1);
      const int top = tile.lead + own + __umulhi(2 * own, unsigned(given.reciprocal)) * between_slabs;
      const int at = top + lane * tile.pitch;
      Item<W> items[MOST];
      UNROLL for (int e = 0; e < MOST; ++e) {
        items[e] = {Job::padding(), W(0), e < LEAST || e < mine ? (e << shift) + lane : -1};
        if (!Job::READS || (e >= LEAST && e >= mine)) continue;
        items[e].first = firsts[at + e * stride];
        if (Job::INPUTS > 1) items[e].second = seconds[at + e * stride];
      }
      if constexpr (Job::LABELLED) job.take_label(labels[label_lead + own]);
      if constexpr (Job::PICKS && Job::READS) job.picked = firsts[top + job.label * tile.pitch];
      if constexpr (!Job::READS) job.pick(given, tile.distribution + own);
      Found found = Found::empty();
      if constexpr (Found::MAX) {
        W& highest = found.field[0];
        UNROLL for (int e = 0; e < MOST; ++e) highest = fmax(highest, items[e].first);
        for (int d = 1; d < lanes; d *= 2) highest = fmax(highest, __shfl_xor_sync(WHOLE_WARP, highest, d));
      }
      UNROLL for (int e = 0; e < MOST; ++e) job.add(found, items[e]);
      for (int d = 1; d < lanes; d *= 2) {
        UNROLL for (int f = Found::MAX; f < Found::FIELDS; ++f)
            found.field[f] += __shfl_xor_sync(WHOLE_WARP, found.field[f], d);
      }
      job.finish(found);
      if constexpr (!Job::WRITES) {
        if (real && lane == 0 && job.counted) loss += job.loss, ++total.counted;
      }
      if (Job::WRITES && lanes > 1) __syncwarp();
      UNROLL for (int e = 0; e < MOST * Job::WRITES; ++e) {
        if (real && (e < LEAST || e < mine)) firsts[at + e * stride] = narrowed<T>(job.output(items[e]));
      }
    }
    __syncthreads();
    if constexpr (Job::WRITES) {
      T* output = static_cast<T*>(given.output) + tile.origin;
      tile.template for_packs<true>([&](int pack, Index to, bool wanted) {
        const auto values = load<N>(firsts + pack * N);
        if (wanted) store_whole(output + to * N, values);
      });
      tile.for_edges([&](int at, Index to) { output[to] = firsts[at]; });
      if (number + gridDim.x < given.tiles) __syncthreads();
    } else {
      total.loss += loss;
      if (job.bad_label != 0) report(given.fault, job.bad_label);
    }
  }
  total.publish<Job>(given);
}
