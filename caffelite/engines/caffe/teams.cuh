// Walking over sets of values, such as a plane or a pixel's channels, with a team of a block's 256 threads on each.
// Memory is (images, repeats, width, inner), and a set is all the values of one image and one place in the width.
// In COLUMNS inner is 1, and a pack holds one value each of N sets. Otherwise there is one image, and a pack lies in
// one set.
#include "channels.cuh"

template <class W> DEVICE W sign(W x) { return x > 0 ? W(1) : x < 0 ? W(-1) : x; }

// Every thread gets the totals of its team: the threads whose numbers differ from its own only in the bits `members`.
template <int COUNT, class W> DEVICE void team_sum(W* values, int members) {
  UNROLL for (int distance = 16; distance; distance /= 2) if (members & distance) {
    UNROLL for (int k = 0; k < COUNT; ++k) values[k] += __shfl_xor_sync(WHOLE_WARP, values[k], distance);
  }
  if (members < 32) return;
  __shared__ W of_thread[COUNT][256];
  UNROLL for (int k = 0; k < COUNT; ++k) of_thread[k][threadIdx.x] = values[k], values[k] = 0;
  __syncthreads();
  for (int thread = threadIdx.x % 32; thread < 256; thread += 32) {
    if ((thread ^ threadIdx.x) & ~members) continue;
    UNROLL for (int k = 0; k < COUNT; ++k) values[k] += of_thread[k][thread];
  }
}

// A block has `lanes` teams. `splits` blocks share a set.
struct Walk {
  Index images, repeats, width, inner, lanes, splits;
};

// A kernel that sums and then writes is launched once as WHOLE, when it finds its values again in the caches. If
// blocks share sets it is launched as SUM and then as FINISH. MAP needs no sums.
enum Phase { MAP, WHOLE, SUM, FINISH };

template <int N, bool COLUMNS> struct Team {
  static constexpr int SETS = COLUMNS ? N : 1;
  const Walk w;
  int size, member, split;
  Index unit, set, first, steps;
  bool present;

  DEVICE Team(const Walk& walk) : w(walk) {
    const int lanes = w.lanes, tiles = gridDim.x / int(w.splits);
    size = 256 / lanes, member = COLUMNS ? threadIdx.x / lanes : threadIdx.x % size, split = blockIdx.x / tiles;
    unit = Index(blockIdx.x % tiles) * lanes + (COLUMNS ? threadIdx.x % lanes : threadIdx.x / size);
    present = unit * SETS < w.images * w.width;
    set = present ? unit * SETS : 0;
    first = COLUMNS ? set + quotient(set, w.width) * (w.repeats - 1) * w.width : set * w.inner;
    steps = COLUMNS ? w.repeats : w.repeats * (w.inner / N);
  }

  // One thread of those on each set.
  DEVICE bool leads() const { return present && member == 0 && split == 0; }

  DEVICE Index position(Index step) const {
    if (COLUMNS) return first + step * w.width;
    return first + step * N + (w.repeats == 1 ? 0 : quotient(step * N, w.inner) * (w.width - 1) * w.inner);
  }

  // body(position) for each of this thread's packs.
  template <class Body> DEVICE void each(Body body) const {
    if (!present) return;
    const Index stride = w.splits * size;
    Index step = split * size + member;
    for (; step + 3 * stride < steps; step += 4 * stride) {  // with no branch between them, four loads overlap
      const Index places[] = {position(step), position(step + stride), position(step + 2 * stride),
                              position(step + 3 * stride)};
      UNROLL for (int k = 0; k < 4; ++k) body(places[k]);
    }
    for (; step < steps; step += stride) body(position(step));
  }

  // terms(position) adds a pack's to `sums`, which end as the whole sets', except in the phase SUM.
  template <Phase PHASE, int COUNT, class W, class Terms>
  DEVICE void total(W (&sums)[SETS][COUNT], W* partials, Terms terms) const {
    constexpr int ALL = SETS * COUNT;
    W* flat = &sums[0][0];
    if (PHASE == MAP) return;
    if (PHASE != FINISH) each(terms);
    for (Index part = member; PHASE == FINISH && present && part < w.splits; part += size) {
      UNROLL for (int k = 0; k < ALL; ++k) flat[k] += partials[(unit * ALL + k) * w.splits + part];
    }
    team_sum<ALL>(flat, COLUMNS ? 256 - int(w.lanes) : size - 1);
    if (PHASE == SUM && present && member == 0) {
      UNROLL for (int k = 0; k < ALL; ++k) partials[(unit * ALL + k) * w.splits + split] = flat[k];
    }
  }
};
