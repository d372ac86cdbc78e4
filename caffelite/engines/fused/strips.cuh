// The traversal for many channels and any inner size, in whole aligned packs.
//
// A strip is `width` neighbouring distributions, and a team of `parts` blocks shares its channels. A thread's packs
// lie `step` channels apart, which is a whole number of packs, so each place in them keeps its distribution. They wait
// in the thread's own slots of shared memory, and so need no barrier. What does not fit there is read twice.

// A thread's share of a strip. Either `lanes` threads lie along each of `step` channels, or the strip is a whole slab,
// and the team's `lanes` threads lie end to end over `step` channels.
//
// Writing part of a sector is slow. So a strip also sums the `halo` distributions before it, and moves both its edges
// back to where a sector starts in each channel.
template <class T> struct Patch {
  static constexpr int N = PER_PACK<T>;
  Index start, distribution;  // of this thread's first pack, and the strip's first
  int columns, row, column, wrap;  // `row` and `column` are the first value's; they may lie before the strip
  int packs, whole_from, whole_to;  // the packs outside this range hold some of another slab
  int written_from, written_to;  // places in a pack
  int entry;  // the first value's, in the block's table

  DEVICE Patch(const Arguments& given, Index strip, int part) {
    const unsigned step = given.step, lanes = given.lanes;
    const int channels = given.channels;
    int rows_in_pack = 0;
    bool idle;
    if (given.strips == 1) {
      wrap = columns = given.inner, distribution = strip * given.inner, start = distribution * given.channels;
      const unsigned lane = part * blockDim.x + threadIdx.x, lead = start & (given.alignment - 1);
      const unsigned ahead = lane * N + unsigned(given.alignment) * columns - lead;  // never negative
      row = ahead / columns, column = ahead - row * columns, row -= int(given.alignment);
      rows_in_pack = unsigned(column + N - 1) / columns;
      entry = (ahead - threadIdx.x * N) % columns + threadIdx.x * N;
      start += Index(lane) * N - lead, idle = lane >= lanes, written_from = 0, written_to = N;
    } else {
      const Index slab = quotient(strip, given.strips), first = (strip - slab * given.strips) * given.width;
      const int halo = given.halo, before = first ? halo : 0, down = threadIdx.x / lanes;
      const bool last = first + given.width >= given.inner;
      wrap = 1 << 30, columns = before + int(last ? given.inner - first : given.width);
      distribution = slab * given.inner + first - before;
      row = part * int(given.rows) + down, start = (slab * channels + row) * given.inner + first - before;
      column = down < given.rows ? (threadIdx.x - down * lanes) * N - int(start & (given.alignment - 1)) : columns;
      entry = down * columns + column;
      written_from = before - (int(start + before) & before) - column;
      written_to = columns - (last ? 0 : int(start + columns) & halo) - column;
      start += column, idle = row >= int(step) || column >= columns || column + N <= 0;
    }
    packs = idle ? 0 : (max(channels - row, 0) + step - 1) / step;
    whole_from = row < 0, whole_to = packs - (packs && row + rows_in_pack + (packs - 1) * int(step) >= channels);
  }

  // Calls `visit(place, row, column)` for each place in the first pack.
  template <class Visit> DEVICE void for_places(Visit visit) const {
    int down = row, across = column;
    UNROLL for (int k = 0; k < N; ++k) {
      visit(k, down, across);
      if (++across == wrap) across = 0, ++down;
    }
  }
  DEVICE bool is_whole(int pack) const { return pack >= whole_from && pack < whole_to; }
};

// A thread's `slots` in shared memory, which are used in turn. Each holds a chunk of DEPTH packs from every input.
template <class Job> struct Ring {
  using T = typename Job::T;
  static constexpr int N = PER_PACK<T>, DEPTH = 4 / Job::INPUTS;
  static constexpr int WARP_BYTES = 32 * 16, SLOT_BYTES = 4 * WARP_BYTES;
  const Arguments& given;
  char* own;
  int slot = 0;
  Index stride;

  DEVICE Ring(const Arguments& given) : given(given), stride(given.step * given.inner) {
    own = dynamic_shared() + threadIdx.x / 32 * int(given.slots) * SLOT_BYTES + threadIdx.x % 32 * 16;
  }
  DEVICE char* end() const { return dynamic_shared() + blockDim.x / 32 * int(given.slots) * SLOT_BYTES; }
  DEVICE T* pack(int d, int back = 0) const {
    return reinterpret_cast<T*>(own + (slot - back + (slot < back) * int(given.slots)) * SLOT_BYTES + d * WARP_BYTES);
  }
  DEVICE void advance() { slot = slot + 1 == int(given.slots) ? 0 : slot + 1; }

  DEVICE void request(Index start, int packs, int chunk, bool to_write) const {
    if (Job::READS && chunk * DEPTH < packs) {
      const T* first = static_cast<const T*>(given.first) + start + chunk * DEPTH * stride;
      const T* second = static_cast<const T*>(given.second) + start + chunk * DEPTH * stride;
      UNROLL for (int d = 0; d < DEPTH; ++d, first += stride, second += stride) {
        const bool wanted = d < packs - chunk * DEPTH;
        stage(pack(d), first, wanted && (to_write || Job::SUMS_FIRST));
        if (Job::INPUTS > 1) stage(pack(DEPTH + d), second, wanted);
      }
    }
    end_batch();
  }

  DEVICE Held<Job, N, DEPTH> take(int back = 0) const {
    Held<Job, N, DEPTH> held;
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      held.first[d] = load<N>(pack(d, back));
      if (Job::INPUTS > 1) held.second[d] = load<N>(pack(DEPTH + d, back));
    }
    return held;
  }
};

// Adds the chunk that lies `back` slots before the ring's current one.
template <class Job, class T, int N>
DEVICE void add_chunk(const Arguments& given, const Ring<Job>& ring, int back, const Patch<T>& patch, int chunk,
                      const Job (&jobs)[N], typename Job::Found (&found)[N]) {
  constexpr int DEPTH = Ring<Job>::DEPTH;
  const int first = chunk * DEPTH, step = given.step;
  if (first >= patch.packs) return;
  auto held = ring.take(back);
  if (!patch.is_whole(first) || !patch.is_whole(first + DEPTH - 1)) {
    UNROLL for (int d = 0; d < DEPTH; ++d) {
      if (first + d >= patch.packs) {
        UNROLL for (int k = 0; k < N; ++k) held.blank(d, k);
      } else if (!patch.is_whole(first + d)) {
        patch.for_places([&](int k, int row, int) {
          if (unsigned(row + (first + d) * step) >= unsigned(given.channels)) held.blank(d, k);
        });
      }
    }
  }
  patch.for_places([&](int k, int row, int) {
    absorb<DEPTH>(jobs[k], found[k],
                  [&](int d) { return held.item(d, k, first + d < patch.packs ? row + (first + d) * step : -1); });
  });
}

// A patch has `tiles` chunks, and a block has `rows` of the team's `step`. Slots that come free take the next strip's.
template <class Job> __global__ void __launch_bounds__(512, 1) strips(const Arguments given) {
  using T = typename Job::T;
  using W = typename Job::W;
  using Found = typename Job::Found;
  constexpr int N = PER_PACK<T>, DEPTH = Ring<Job>::DEPTH, LAG = 2;  // chunks between a request and its use
  constexpr bool SUMS = Found::FIELDS > 0;
  const int step = given.step, channels = given.channels, slots = given.slots, chunks = given.tiles;
  const int again = chunks - slots;  // the chunks that are read twice
  const int teams = gridDim.x / int(given.parts);
  if (Job::is_done(given)) return;
  Ring<Job> ring(given);
  const Table<Found> table{reinterpret_cast<Found*>(ring.end())};
  Team team(given.mailboxes, given.parts, SUMS ? given.width + given.halo : 0);
  LossTotal total;
  Patch<T> next(given, blockIdx.x / team.parts, team.part);
  for (int chunk = 0; chunk < slots; ++chunk, ring.advance())
    ring.request(next.start, next.packs, chunk, chunk >= again);
  Found found[N];
  UNROLL for (int k = 0; k < N; ++k) found[k] = Found::empty();
  int summed = 0;  // chunks of the next patch

  for (Index strip = blockIdx.x / team.parts; strip < given.outer * given.strips; strip += teams) {
    const Patch<T> patch = next;
    if (strip + teams < given.outer * given.strips)
      next = Patch<T>(given, strip + teams, team.part);
    else
      next.packs = 0;
    auto request = [&](bool own, int chunk, bool second_time) {
      const bool to_write = second_time || chunk >= again;
      ring.request(own ? patch.start : next.start, own ? patch.packs : next.packs, chunk, to_write);
    };
    Job jobs[N];
    int rows[N];
    jobs[0].prepare(given);
    patch.for_places([&](int k, int row, int column) {
      rows[k] = row, jobs[k] = jobs[0];
      jobs[k].turn_to(given, patch.distribution + min(max(column, 0), patch.columns - 1));
    });
    auto has = [&](int pack, int k) { return unsigned(rows[k] + pack * step) < unsigned(channels); };

    if constexpr (SUMS) {
      for (int chunk = 0; chunk < chunks; ++chunk, ring.advance()) {
        const int kept = chunk - again;
        if (chunk >= summed) {
          await_batches(Job::WRITES ? min(slots, chunks - chunk) - 1 : slots - 1);
          add_chunk(given, ring, 0, patch, chunk, jobs, found);
        }
        if (kept < 0 || !Job::WRITES) request(kept < 0, kept < 0 ? chunk + slots : kept, false);
      }
      __syncthreads();
      const int entries = int(given.rows) * patch.columns;
      if (given.strips == 1) {  // the block's values start at any column, and go round the table
        auto place = [&](int at) -> Found& { return table[at < entries ? at : at - entries]; };
        UNROLL for (int k = 0; k < N; ++k) place(patch.entry + k) = found[k];
        for (int at = blockDim.x * N + threadIdx.x; at < entries; at += blockDim.x)
          place(patch.entry - threadIdx.x * N + at) = Found::empty();
      } else {
        UNROLL for (int k = 0; k < N; ++k) {
          if (unsigned(patch.column + k) < patch.columns) table[patch.entry + k] = found[k];
        }
      }
      UNROLL for (int k = 0; k < N; ++k) found[k] = Found::empty();
      summed = 0;
      table.fold(given.rows, patch.columns);
      team.merge(table, patch.columns);
    }

    if constexpr (Job::WRITES) {
      patch.for_places([&](int k, int, int column) {
        jobs[k].finish(SUMS ? table[min(max(column, 0), patch.columns - 1)] : Found::empty());
      });
      auto is_ours = [&](int k) { return k >= patch.written_from && k < patch.written_to; };
      const bool all_ours = is_ours(0) && is_ours(N - 1);
      const int packs = patch.written_from < N && patch.written_to > 0 ? patch.packs : 0;
      // First what is on the chip, then the rest from the newest, which L2 may still have.
      for (int turn = 0; turn < chunks; ++turn, ring.advance()) {
        const int first = (!SUMS ? turn : turn < slots ? again + turn : chunks - 1 - turn) * DEPTH;
        if (!SUMS || turn >= slots) await_batches(slots - 1);
        if (first < packs) {
          const auto held = ring.take();
          Pack<T, N> results[DEPTH];
          UNROLL for (int d = 0; d < DEPTH; ++d) results[d] =
              packed<T, N>([&](int k) { return jobs[k].output(held.item(d, k, rows[k] + (first + d) * step)); });
          T* to = static_cast<T*>(given.output) + patch.start + first * ring.stride;
          if (all_ours && first >= patch.whole_from && (first + DEPTH <= patch.whole_to || patch.whole_to == packs)) {
            UNROLL for (int d = 0; d < DEPTH; ++d, to += ring.stride) {
              if (first + d < packs) store_whole(to, results[d]);
            }
          } else {
            UNROLL for (int d = 0; d < DEPTH; ++d, to += ring.stride) {
              if (patch.is_whole(first + d)) {
                UNROLL for (int k = 0; k < N; ++k) if (is_ours(k)) to[k] = results[d].at[k];
              } else if (first + d < packs) {
                UNROLL for (int k = 0; k < N; ++k) if (is_ours(k) && has(first + d, k)) to[k] = results[d].at[k];
              }
            }
          }
        }
        const bool own = turn < again;
        request(own, !own ? turn - again : SUMS ? again - 1 - turn : turn + slots, own);
        // Summing the next patch as it arrives shortens the time in which the block asks nothing of the memory.
        if (SUMS && !Job::LABELLED && turn >= again + LAG && next.packs) {
          await_batches(LAG);
          add_chunk(given, ring, LAG, next, summed++, jobs, found);
        }
      }
    } else if (team.part == 0) {
      for (int column = threadIdx.x; column < patch.columns; column += blockDim.x) {
        Job job;
        job.begin(given, patch.distribution + column);
        job.finish(SUMS ? table[column] : Found::empty());
        total.add(given, job, patch.distribution + column);
      }
    }
  }
  team.leave(given.outer * given.strips / teams + 1);
  total.publish<Job>(given);
}
