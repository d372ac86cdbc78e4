// The recurrent product of a kernel that walks all the steps of a sequence.
//
// A team of blocks takes some streams. Each block has some units, and keeps their recurrent weights in its registers.
// A warp has one gate's, for a slice of the depth: the rows of that gate's matrix, or in the backward pass its columns.
// At each step the blocks post their units' values in a mailbox, and each warp reads its slice of the team's.
// A mailbox starts as all ones, which no posted value is, so a value is its own flag and no fence is needed.

constexpr int TEAM_WARPS = 8, TEAM_THREADS = 32 * TEAM_WARPS;

enum Mail {
  OWN,     // a team of one block keeps it in shared memory
  DIRECT,  // each warp waits for its slice
  STAGED,  // the block first brings it all to shared memory, where several gates' warps need the same slice
};

struct Sizes {
  int steps, streams, width, per_team, team_blocks;
  int pitch;  // of a vector in the mailbox, which is (steps, streams, vectors, pitch)
};

struct Spot {
  int stream, depth;
};

template <class T> union Words {
  uint4 all;
  unsigned at[4];
  T values[PER_PACK<T>];

  DEVICE void fill(unsigned word) { all = make_uint4(word, word, word, word); }

  DEVICE void poll(const T* from) {
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3])
                 : "l"(from)
                 : "memory");
  }

  DEVICE bool incomplete() const {
    if (sizeof(T) == 4) return max(max(at[0], at[1]), max(at[2], at[3])) == ~0u;
    unsigned borrows = 0;  // only a half of all ones has its top bit set both here and in the word
    UNROLL for (int i = 0; i < 4; ++i) borrows |= (~at[i] - 0x00010001u) & at[i];
    return borrows & 0x80008000u;
  }
};

// d += a b on the tensor cores, for 16 units and 8 streams. A lane gives two words of a unit, of the unit 8 below, and
// of a stream. The depth may be in any order, so long as it is the same in all three.
#if __CUDA_ARCH__ >= 800
#define TILE_OPERANDS "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
DEVICE void add_tile(float, float (&d)[4], const unsigned* a, const unsigned* below, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 " TILE_OPERANDS
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(below[0]), "r"(a[1]), "r"(below[1]), "r"(b[0]), "r"(b[1]));
}
DEVICE void add_tile(Half, float (&d)[4], const unsigned* a, const unsigned* below, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 " TILE_OPERANDS
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(below[0]), "r"(a[1]), "r"(below[1]), "r"(b[0]), "r"(b[1]));
}
DEVICE void add_tile(BFloat16, float (&d)[4], const unsigned* a, const unsigned* below, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 " TILE_OPERANDS
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(below[0]), "r"(a[1]), "r"(below[1]), "r"(b[0]), "r"(b[1]));
}
#else
template <class T> DEVICE void add_tile(T, float (&)[4], const unsigned*, const unsigned*, const unsigned*) {
  __trap();
}
#endif

// Tensor cores would truncate a float.
template <bool TENSOR, class T> DEVICE T rounded(T value) {
  if constexpr (TENSOR && sizeof(T) == 4)
    return __uint_as_float(value == value ? (__float_as_uint(value) + 0x1000) & ~0x1fffu : ~0u >> 1);
  else
    return value;
}

// ACROSS lanes share ROWS units, each with PACKS packs of the depth. With TENSOR, ACROSS is 4.
template <class Element, int GATES_, bool TENSOR, int ROWS, int ACROSS, int PACKS, int STREAMS, Mail MAIL>
struct Layout {
  using T = Element;
  static constexpr int GATES = GATES_, UNITS = ROWS * 32 / ACROSS;
  static constexpr int ITEMS = (STREAMS * UNITS + TEAM_THREADS - 1) / TEAM_THREADS;  // units of streams, for a thread

  template <bool BACK> class Block {
    using Bits = typename WordsOf<sizeof(T)>::Type;
    static constexpr int PACK = PER_PACK<T>, DEPTH = PACKS * ACROSS * PACK, SLICES = TEAM_WARPS / GATES;
    static constexpr int VECTORS = BACK ? GATES : 1;
    static constexpr int SPREAD = ACROSS < ROWS ? ACROSS : ROWS, KEPT = ROWS / SPREAD;
    static constexpr int OWN_ROW = VECTORS * SLICES * DEPTH + 4 * PACK;  // this and the next 4 spread the banks
    using Sums = float[TEAM_WARPS][STREAMS][UNITS + 4];

    const Sizes sizes;
    T* const mailbox;
    // The shuffle keeps it in a register. Reading it anew, as the compiler would in every step, is slow.
    const int thread = __shfl_sync(WHOLE_WARP, threadIdx.x, threadIdx.x % 32);
    const int lane = thread & 31, warp = thread >> 5, along = lane % ACROSS, gate = warp / SLICES;
    const int depth = warp % SLICES * DEPTH + along * PACK;  // of this lane's first pack
    const int width = sizes.width, first_unit = blockIdx.x % sizes.team_blocks * UNITS;
    const int first_stream = blockIdx.x / sizes.team_blocks * sizes.per_team;
    const int streams = min(sizes.per_team, sizes.streams - first_stream);
    Words<T> weights[ROWS][PACKS];

    // With two, a warp may write the next step's while another still reads this one's.
    static DEVICE Sums& sums_of(int step) {
      __shared__ Sums sums[MAIL == DIRECT ? 2 : 1];
      return sums[MAIL == DIRECT ? step & 1 : 0];
    }

    template <bool SHARED> DEVICE T* mail(int step, int stream, int vector) const {
      if constexpr (SHARED) {
        __shared__ uint4 own[STREAMS * OWN_ROW / PACK];
        return reinterpret_cast<T*>(own) + stream * OWN_ROW + vector * SLICES * DEPTH;
      } else {
        T* const first = mailbox + Index(step) * (sizes.streams * VECTORS * sizes.pitch);
        return first + ((first_stream + stream) * VECTORS + vector) * sizes.pitch;
      }
    }

    // Without tensor cores the lanes hold their rows in different orders, so that each keeps the first half of its sums
    // and trades the second.
    DEVICE int row(int i) const {
      return TENSOR ? lane / 4 + 8 * i : lane / ACROSS * ROWS + (i / KEPT ^ along % SPREAD) * KEPT + i % KEPT;
    }

    // Each pack from the stream and the depth that `place` gives for it. Those past the team's are zeros.
    template <bool SHARED, int COUNT, class Where>
    DEVICE void read(int step, Words<T> (&packs)[COUNT], const Where& place) const {
      auto from = [&](int at) { return mail<SHARED>(step, place(at).stream, BACK ? gate : 0) + place(at).depth; };
      UNROLL for (int at = 0; at < COUNT; ++at) {
        packs[at].fill(0);
        if (place(at).stream >= streams || place(at).depth >= width) continue;
        if (SHARED)
          packs[at].all = *reinterpret_cast<const uint4*>(from(at));
        else
          packs[at].poll(from(at));
      }
      for (bool waiting = !SHARED; waiting;) {
        bool late[COUNT];
        waiting = false;
        UNROLL for (int at = 0; at < COUNT; ++at) waiting |= late[at] = packs[at].incomplete();
        UNROLL for (int at = 0; at < COUNT; ++at) {
          if (late[at]) packs[at].poll(from(at));
        }
      }
      __syncwarp();
    }

    DEVICE void stage(int step) const {
      constexpr int ROW = SLICES * DEPTH / PACK, COUNT = (STREAMS * ROW + TEAM_THREADS - 1) / TEAM_THREADS;
      auto place = [&](int at) {
        const unsigned pack = thread + at * TEAM_THREADS;
        return Spot{int(pack / ROW), int(pack % ROW * PACK)};
      };
      Words<T> packs[COUNT];
      read<false>(step, packs, place);
      UNROLL for (int at = 0; at < COUNT; ++at) {
        const Spot own = place(at);
        if (own.stream < STREAMS)
          *reinterpret_cast<uint4*>(mail<true>(step, own.stream, 0) + own.depth) = packs[at].all;
      }
    }

    // This lane's packs of COUNT streams.
    template <int COUNT> DEVICE void receive(int step, int first, Words<T> (&packs)[COUNT * PACKS]) const {
      auto place = [&](int at) { return Spot{first + at / PACKS, depth + at % PACKS * ACROSS * PACK}; };
      read<MAIL != DIRECT>(step, packs, place);
    }

    DEVICE void multiply_on_tensor_cores(int step, float (&sums)[STREAMS][UNITS + 4]) const {
      for (int first = 0; first < (STREAMS > 8 ? streams : 1); first += 8) {
        Words<T> packs[PACKS];
        receive<1>(step, first + lane / 4, packs);
        float tiles[ROWS / 2][2][4] = {};  // if they are few, each has two chains of sums, which overlap
        UNROLL for (int pair = 0; pair < 2 * PACKS; ++pair) {
          const int p = pair / 2, at = pair % 2 * 2;
          UNROLL for (int i = 0; i < ROWS; i += 2) {
            auto& tile = tiles[i / 2][ROWS > 4 ? 0 : pair % 2];
            add_tile(T(), tile, weights[i][p].at + at, weights[i + 1][p].at + at, packs[p].at + at);
          }
        }
        UNROLL for (int odd = 0; odd < 2 && odd < STREAMS; ++odd) {
          const int stream = first + 2 * along + odd;
          if (stream >= STREAMS) continue;
          UNROLL for (int i = 0; i < ROWS; ++i) {
            const int at = i % 2 * 2 + odd;
            sums[stream][row(i)] = ROWS > 4 ? tiles[i / 2][0][at] : tiles[i / 2][0][at] + tiles[i / 2][1][at];
          }
        }
      }
    }

    DEVICE void multiply_plainly(int step, float (&sums)[STREAMS][UNITS + 4]) const {
      constexpr int COUNT = STREAMS < 4 ? STREAMS : 4;
      for (int first = 0; first < (STREAMS > 4 ? streams : 1); first += COUNT) {
        Words<T> packs[COUNT * PACKS];
        receive<COUNT>(step, first, packs);
        UNROLL for (int s = 0; s < COUNT; ++s) {
          float own[ROWS] = {};
          UNROLL for (int k = 0; k < PACKS * PACK; ++k) {
            const float value = packs[s * PACKS + k / PACK].values[k % PACK];
            UNROLL for (int i = 0; i < ROWS; ++i) own[i] += weights[i][k / PACK].values[k % PACK] * value;
          }
          UNROLL for (int distance = SPREAD / 2; distance; distance /= 2) {
            UNROLL for (int i = 0; i < ROWS / 2; ++i) {
              if (i < distance * KEPT) own[i] += __shfl_xor_sync(WHOLE_WARP, own[i + distance * KEPT], distance);
            }
          }
          UNROLL for (int distance = SPREAD; distance < ACROSS; distance *= 2) {
            own[0] += __shfl_xor_sync(WHOLE_WARP, own[0], distance);
          }
          UNROLL for (int i = 0; i < KEPT; ++i) if (along < SPREAD) sums[first + s][row(i)] = own[i];
        }
      }
    }

    DEVICE int stream_of(int item) const { return unsigned(thread + item * TEAM_THREADS) / UNITS; }
    DEVICE int unit_of(int item) const { return unsigned(thread + item * TEAM_THREADS) % UNITS; }

   public:
    // `matrices` come from team_weights.
    DEVICE Block(const Sizes& sizes, const T* matrices, T* mailbox) : sizes(sizes), mailbox(mailbox) {
      const T* own = matrices + (gate * sizes.team_blocks * UNITS + first_unit) * SLICES * DEPTH + depth;
      UNROLL for (int i = 0; i < ROWS; ++i) {
        UNROLL for (int p = 0; p < PACKS; ++p) {
          weights[i][p].all = *reinterpret_cast<const uint4*>(own + row(i) * SLICES * DEPTH + p * ACROSS * PACK);
        }
      }
    }

    DEVICE int stream(int item) const { return first_stream + stream_of(item); }
    DEVICE int unit(int item) const { return first_unit + unit_of(item); }
    DEVICE bool has(int item) const { return stream_of(item) < streams && unit(item) < width; }

    DEVICE Index state_at(int step, int item) const {
      return Index(step) * (sizes.streams * width) + (stream(item) * width + unit(item));
    }
    DEVICE Index gate_at(int step, int item, int gate) const {
      return (Index(step) * (sizes.streams * GATES * width) + gate * width) +
             (stream(item) * GATES * width + unit(item));
    }

    // Every thread posts all its items: those past the width fill the last pack with zeros.
    DEVICE void post(int step, int item, int vector, float value) const {
      if (stream_of(item) >= streams || unit(item) / PACK * PACK >= width) return;
      PackBits<T, 1> posted;
      posted.pack.at[0] = rounded<TENSOR>(T(has(item) ? value : 0.f));
      Bits* to = reinterpret_cast<Bits*>(mail<MAIL == OWN>(step, stream_of(item), vector) + unit(item));
      if (MAIL == OWN)
        *to = posted.words;
      else
        *const_cast<volatile Bits*>(to) = posted.words == Bits(~0u) ? Bits(~0u) >> 1 : posted.words;
    }

    // All threads call this together. It waits for what the team has posted for the step.
    DEVICE void multiply(int step) const {
      if constexpr (MAIL == STAGED) stage(step);
      if (MAIL != DIRECT) __syncthreads();
      if constexpr (TENSOR)
        multiply_on_tensor_cores(step, sums_of(step)[warp]);
      else
        multiply_plainly(step, sums_of(step)[warp]);
      __syncthreads();
    }

    // The result for one gate. The backward pass has one for all of them.
    DEVICE float product(int step, int item, int gate = 0) const {
      float sum = 0;
      UNROLL for (int slice = 0; slice < SLICES * VECTORS; ++slice) sum +=
          sums_of(step)[gate * SLICES + slice][stream_of(item)][unit_of(item)];
      return sum;
    }
  };
};
