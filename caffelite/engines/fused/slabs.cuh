// The traversal for small slabs, each of `channels` x `inner` values: they move whole, through shared memory.

// A block takes `span` slabs at a time, and GROUP threads share a distribution, with EACH of its values apiece.
template <class Job, int BLOCK, int PACKS, int GROUP, int EACH>
__global__ void __launch_bounds__(BLOCK) slabs(const Arguments given) {
  using T = typename Job::T;
  using W = typename Job::W;
  constexpr int N = PER_PACK<T>;
  __shared__ Pack<T, N> staged[Job::INPUTS][PACKS * BLOCK];
  T *firsts = staged[0]->at, *seconds = staged[Job::INPUTS - 1]->at;
  const int channels = given.channels, inner = given.inner, size = channels * inner;
  LossTotal total;
  for (Index first = blockIdx.x * given.span; first < given.outer; first += gridDim.x * given.span) {
    const int count = min(given.span, given.outer - first), lead = first * size & (N - 1), end = lead + count * size;
    const Index start = first * size - lead;
    auto place = [&](int pack) { return (pack * BLOCK + int(threadIdx.x)) * N; };
    Held<Job, N, PACKS> held;
    UNROLL for (int p = 0; p < PACKS; ++p) held.fetch(given, p, start + place(p), place(p) < end);
    UNROLL for (int p = 0; p < PACKS; ++p) {
      store(firsts + place(p), held.first[p]);
      if (Job::INPUTS > 1) store(seconds + place(p), held.second[p]);
    }
    __syncthreads();
    for (int turn = 0; turn < count * inner; turn += BLOCK / GROUP) {
      const unsigned wanted = turn + threadIdx.x / GROUP;
      const bool real = wanted < count * inner;  // the other threads must still take part in shuffles
      const int lane = threadIdx.x % GROUP, at = lead + wanted + wanted / inner * (size - inner) + lane * inner;
      auto has = [&](int e) { return real && (e < EACH - 1 || e * GROUP + lane < channels); };
      Item<W> items[EACH];
      UNROLL for (int e = 0; e < EACH; ++e) {
        items[e] = {Job::padding(), W(0), e * GROUP + lane};
        if (has(e)) items[e].first = firsts[at + e * GROUP * inner];
        if (has(e) && Job::INPUTS > 1) items[e].second = seconds[at + e * GROUP * inner];
      }
      Job job;
      job.begin(given, first * inner + (real ? wanted : 0));
      auto found = Job::Found::empty();
      absorb<EACH>(job, found, [&](int e) { return items[e]; });
      found.template merge_group<GROUP>();
      job.finish(found);
      if (real && lane == 0) total.add(job);
      UNROLL for (int e = 0; e < EACH * Job::WRITES; ++e) {
        if (has(e)) firsts[at + e * GROUP * inner] = T(job.output(items[e]));
      }
    }
    __syncthreads();
    UNROLL for (int p = 0; p < PACKS * Job::WRITES; ++p) {
      T* to = static_cast<T*>(given.output) + start + place(p);
      if (place(p) >= lead && place(p) + N <= end) {
        store(to, load<N>(firsts + place(p)));
      } else if (place(p) < end) {
        UNROLL for (int k = 0; k < N; ++k) if (place(p) + k >= lead && place(p) + k < end) to[k] = firsts[place(p) + k];
      }
    }
  }
  total.publish<Job, BLOCK>(given);
}
