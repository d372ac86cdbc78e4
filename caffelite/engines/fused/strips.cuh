// The traversal for many channels and any inner size, in whole aligned packs.
//
// A strip is `width` neighbouring distributions. Its channels are cut into `parts`, a block to each. A thread's packs
// lie `step` channels apart, which is a whole number of packs, so each place in them keeps its distribution.

// A thread's share of a strip. Either `lanes` threads lie along each of `step` channels, or the strip is a whole slab,
// and its `lanes` threads lie end to end over `step` channels.
template <class Job, int DEPTH> struct Patch {
  using T = typename Job::T;
  static constexpr int N = sizeof(T) == 8 ? 2 : 4;
  Held<Job, N, DEPTH> held;
  Index start, distribution;  // of this thread's first pack, and the strip's first
  int columns, column[N], row[N];  // a column of -1 is another strip's; a row below 0 is another slab's
  bool idle;

  DEVICE Patch(const Arguments& given, Index strip) {
    const Index slab = quotient(strip, given.strips), first = (strip - slab * given.strips) * given.width;
    const unsigned lanes = given.lanes, down = threadIdx.x / lanes, lane = threadIdx.x - down * lanes;
    const bool whole = given.alignment > 0;
    columns = min(given.width, given.inner - first), distribution = slab * given.inner + first;
    start = (slab * given.channels + down) * given.inner + first;
    const int lead = start & (whole ? given.alignment - 1 : N - 1), place = lane * N - lead;
    start += place;
    idle = whole ? down > 0 : down >= given.step || place >= columns;
    const unsigned ahead = place + lanes * N;  // never negative, and a whole number of channels further on
    int across = whole ? ahead % columns : place, channel = whole ? ahead / columns - given.step : down;
    UNROLL for (int k = 0; k < N; ++k, ++across) {
      if (whole && across == columns) across = 0, ++channel;
      column[k] = !idle && across >= 0 && across < columns ? across : -1, row[k] = channel;
    }
  }

  DEVICE int channel(const Arguments& given, int tile, int d, int k) const {
    return row[k] + (tile * DEPTH + d) * int(given.step);
  }
  DEVICE bool has(const Arguments& given, int tile, int d, int k) const {
    return unsigned(channel(given, tile, d, k)) < unsigned(given.channels);
  }
  DEVICE bool is_inside(const Arguments& given, int tile) const {
    return has(given, tile, 0, 0) && has(given, tile, DEPTH - 1, N - 1);
  }
  DEVICE Index address(const Arguments& given, int tile) const {
    return start + Index(tile) * DEPTH * given.step * given.inner;
  }

  template <bool LAST_USE> DEVICE void fetch(const Arguments& given, int tile) {
    Index at = address(given, tile);
    const Index stride = given.step * given.inner;
    if (idle || is_inside(given, tile)) {
      UNROLL for (int d = 0; d < DEPTH; ++d, at += stride) held.template fetch<LAST_USE>(given, d, at, !idle);
      return;
    }
    UNROLL for (int d = 0; d < DEPTH; ++d, at += stride) {
      const bool touches = channel(given, tile, d, N - 1) >= 0 && channel(given, tile, d, 0) < int(given.channels);
      held.template fetch<LAST_USE>(given, d, at, touches);
    }
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      UNROLL for (int k = 0; k < N; ++k) if (!has(given, tile, d, k)) held.blank(d, k);
    }
  }

  DEVICE void begin(const Arguments& given, Job (&jobs)[N]) const {
    UNROLL for (int k = 0; k < N; ++k) jobs[k].begin(given, distribution + max(column[k], 0));
  }

  DEVICE void write(const Arguments& given, int tile, const Job (&jobs)[N]) const {
    if (idle) return;
    const bool all_ours = column[0] >= 0 && column[N - 1] >= 0, inside = is_inside(given, tile);
    T* to = static_cast<T*>(given.output) + address(given, tile);
    UNROLL for (int d = 0; d < DEPTH; ++d, to += given.step * given.inner) {
      Pack<T, N> result;
      UNROLL for (int k = 0; k < N; ++k) result.at[k] = T(jobs[k].output(held.item(d, k, channel(given, tile, d, k))));
      if (all_ours && (inside || (has(given, tile, d, 0) && has(given, tile, d, N - 1)))) {
        store<true>(to, result);
      } else {
        UNROLL for (int k = 0; k < N; ++k) if (column[k] >= 0 && has(given, tile, d, k)) to[k] = result.at[k];
      }
      asm volatile("" : "+l"(to));
    }
  }
};

// Leaves in a table's first row what all of its rows found.
template <int BLOCK, class Found> DEVICE void fold_rows(Found* table, int rows, int columns) {
  for (int kept; __syncthreads(), rows > 1; rows = kept) {
    kept = (rows + 1) / 2;
    for (int at = threadIdx.x; at < (rows - kept) * columns; at += BLOCK) table[at].merge(table[at + kept * columns]);
  }
}

// Leaves in the table's first row what this block finds in its tiles.
template <int BLOCK, class Job, int DEPTH>
DEVICE void summarise(const Arguments& given, Patch<Job, DEPTH>& patch, int part, typename Job::Found* table) {
  constexpr int N = Patch<Job, DEPTH>::N;
  Job jobs[N];
  typename Job::Found found[N];
  patch.begin(given, jobs);
  UNROLL for (int k = 0; k < N; ++k) found[k] = Job::Found::empty();
  const int tiles = given.tiles;
  int tile = part * tiles;
  do {
    patch.template fetch<false>(given, tile);
    UNROLL for (int k = 0; k < N; ++k) {
      absorb<DEPTH>(jobs[k], found[k], [&](int d) { return patch.held.item(d, k, patch.channel(given, tile, d, k)); });
    }
  } while (++tile < (part + 1) * tiles);
  UNROLL for (int k = 0; k < N; ++k) {
    const int row = patch.row[k] < 0 ? patch.row[k] + given.step : patch.row[k];
    if (patch.column[k] >= 0) table[row * patch.columns + patch.column[k]] = found[k];
  }
  fold_rows<BLOCK>(table, given.step, patch.columns);
}

// A strip's parts merge in a tree of `span` nodes in global memory. The last block to reach a node merges its children,
// always in the same order. The counters start at 0; the first, whose node is a leaf, tells that the root is ready.
template <class Found> struct Tree {
  static constexpr int CHILDREN = 32;
  Found* nodes;
  unsigned* counters;
  int width;

  DEVICE Tree(const Arguments& given, Index strip)
      : nodes(static_cast<Found*>(given.nodes) + strip * given.span * given.width),
        counters(given.counters + strip * given.span), width(given.width) {}

  DEVICE Found read(int node, int column) const {
    Found found;
    UNROLL for (int f = 0; f < Found::FIELDS; ++f) found.field[f] = __ldcg(nodes[Index(node) * width + column].field + f);
    return found;
  }

  DEVICE void put(int node, int columns, const Found* table) const {
    if (threadIdx.x < columns) nodes[Index(node) * width + threadIdx.x] = table[threadIdx.x], __threadfence();
    __syncthreads();
  }

  // True in the one block whose table then holds what the whole strip found.
  template <int BLOCK> DEVICE bool climb(int at, int count, int columns, Found* table) const {
    for (int level = 0; count > 1; level += count, count = (count + CHILDREN - 1) / CHILDREN, at /= CHILDREN) {
      const int first = at - at % CHILDREN, children = min(CHILDREN, count - first);
      put(level + at, columns, table);
      unsigned* counter = counters + level + count + at / CHILDREN;
      if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(counter, 1) == children - 1)) return false;
      __threadfence();
      const int rows = min(BLOCK / columns, children), row = threadIdx.x / columns;
      if (row < rows) {
        Found all = Found::empty();
        _Pragma("unroll 8") for (int child = row; child < children; child += rows)
            all.merge(read(level + first + child, threadIdx.x - row * columns));
        table[threadIdx.x] = all;
      }
      fold_rows<BLOCK>(table, rows, columns);
    }
    return true;
  }

  DEVICE void announce(int root, int columns, const Found* table) const {
    put(root, columns, table);
    if (threadIdx.x == 0) atomicExch(counters, 1);
  }

  DEVICE void wait() const {
    if (threadIdx.x == 0) {
      while (!*static_cast<volatile unsigned*>(counters)) continue;
      __threadfence();
    }
    __syncthreads();
  }
};

// A loss goes in the place of its strip's first part, whichever block finds it, so that the sum is repeatable.
template <class Job, int BLOCK, int DEPTH> DEVICE void sum_strips(const Arguments& given, typename Job::Found* table) {
  const unsigned parts = given.parts;
  LossTotal total;
  if (blockIdx.x % parts) total.publish<Job, BLOCK>(given);
  for (Index item = blockIdx.x; item < given.outer * given.strips * parts; item += gridDim.x) {
    const Index strip = quotient(item, parts), part = item - strip * parts;
    Patch<Job, DEPTH> patch(given, strip);
    summarise<BLOCK>(given, patch, part, table);
    if (!Tree<typename Job::Found>(given, strip).template climb<BLOCK>(part, parts, patch.columns, table)) return;
    if (threadIdx.x < patch.columns) {
      Job job;
      job.begin(given, patch.distribution + threadIdx.x);
      job.finish(table[threadIdx.x]);
      total.add(job);
    }
    __syncthreads();
  }
  total.publish<Job, BLOCK>(given, blockIdx.x - blockIdx.x % parts);
}

// Each block summarises one part, and then writes the part that is `lag` before it, which it reads again: from L2, if
// the strip is small enough. It waits only for blocks before it, and those have started.
template <class Job, int BLOCK, int PER_MULTIPROCESSOR, int DEPTH>
__global__ void __launch_bounds__(BLOCK, PER_MULTIPROCESSOR) strips(const Arguments given) {
  using Found = typename Job::Found;
  constexpr int N = Patch<Job, DEPTH>::N;
  __shared__ Found table[BLOCK * N];
  const unsigned parts = given.parts;
  if constexpr (!Job::WRITES) {
    sum_strips<Job, BLOCK, DEPTH>(given, table);
  } else {
    if (blockIdx.x < given.outer * given.strips * parts) {
      Patch<Job, DEPTH> patch(given, blockIdx.x / parts);
      const Tree<Found> tree(given, blockIdx.x / parts);
      summarise<BLOCK>(given, patch, blockIdx.x % parts, table);
      if (tree.template climb<BLOCK>(blockIdx.x % parts, parts, patch.columns, table))
        tree.announce(given.span - 1, patch.columns, table);
    }
    if (blockIdx.x < given.lag) return;
    const unsigned item = blockIdx.x - given.lag;
    Patch<Job, DEPTH> patch(given, item / parts);
    const Tree<Found> tree(given, item / parts);
    Job jobs[N];
    int first = item % parts * given.tiles, tile = first + given.tiles - 1;  // the newest first
    patch.template fetch<true>(given, tile);
    patch.begin(given, jobs);
    tree.wait();
    UNROLL for (int k = 0; k < N; ++k) jobs[k].finish(tree.read(given.span - 1, max(patch.column[k], 0)));
    while (patch.write(given, tile, jobs), --tile >= first) patch.template fetch<true>(given, tile);
  }
}
