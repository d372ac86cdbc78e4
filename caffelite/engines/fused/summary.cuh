// What a pass over part of a distribution finds, and how threads and blocks combine their findings.

// ex2.approx after one rounding of the argument: about 1e-6 relative at x = -20, and better towards 0.
DEVICE float exponential(float x) { return __expf(x); }
DEVICE double exponential(double x) { return exp(x); }

// With HAS_MAX the fields are, as far as COUNT goes: max(x), sum(exp(x - max)), sum(t) and sum(t * (x - max)).
// Nothing ever adds the maximum back, so a large common offset costs no accuracy. Otherwise they are plain sums.
template <class W, bool HAS_MAX, int COUNT> struct Summary {
  using Number = W;
  static constexpr bool MAX = HAS_MAX;
  static constexpr int FIELDS = COUNT;
  W field[COUNT ? COUNT : 1];

  // The lowest finite number, not -inf: a run of -inf masks must give exp(-inf - max) = 0, not NaN.
  static DEVICE Summary empty() {
    Summary summary = {};
    if constexpr (MAX) summary.field[0] = lowest<W>();
    return summary;
  }

  DEVICE void raise_max(W higher) {
    const W drop = field[0] - higher;
    field[0] = higher;
    field[1] *= exponential(drop);
    if constexpr (FIELDS > 3) field[3] += field[2] == 0 ? W(0) : field[2] * drop;
  }

  DEVICE void merge(Summary other) {
    if constexpr (MAX) {
      raise_max(fmax(field[0], other.field[0]));
      other.raise_max(field[0]);
    }
    UNROLL for (int f = MAX; f < FIELDS; ++f) field[f] += other.field[f];
  }

  // Over the lanes whose numbers differ in the bits from NEAREST up to, but not including, END.
  template <int NEAREST, int END> DEVICE void merge_lanes() {
    if constexpr (MAX && NEAREST < END) {
      W highest = field[0];
      UNROLL for (int d = NEAREST; d < END; d *= 2) highest = fmax(highest, __shfl_xor_sync(WHOLE_WARP, highest, d));
      raise_max(highest);
    }
    UNROLL for (int d = NEAREST; d < END; d *= 2) {
      UNROLL for (int f = MAX; f < FIELDS; ++f) field[f] += __shfl_xor_sync(WHOLE_WARP, field[f], d);
    }
  }

  // Over each run of GROUP threads. Every thread of the block must call it, and every one gets its group's result.
  template <int GROUP> DEVICE void merge_group() {
    merge_lanes<1, (GROUP < 32 ? GROUP : 32)>();
    if constexpr (GROUP > 32 && FIELDS > 0) {
      constexpr int WARPS = GROUP / 32;
      __shared__ Summary of_warp[32];
      __syncthreads();
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = *this;
      __syncthreads();
      *this = of_warp[threadIdx.x / GROUP * WARPS + threadIdx.x % WARPS];
      merge_lanes<1, WARPS>();
    }
  }
};

// From Hopper on, the blocks of a cluster can read each other's shared memory. All threads must make each call.
template <int BLOCKS> struct Cluster {
  // `own` is in shared memory, at the same place in every block. Call `leave` before reusing it, or ending.
  template <class S> static DEVICE S merge(const S* own, bool wanted) {
    S merged = S::empty();
    arrive(), leave();
    if (wanted) {
      UNROLL for (int block = 0; block < BLOCKS; ++block) merged.merge(*in_block(own, block));
    }
    arrive();
    return merged;
  }

  // The same for one summary of the whole block: lanes read the blocks side by side.
  template <class S> static DEVICE void merge_blocks(S& summary) {
    __shared__ S own;
    if (threadIdx.x == 0) own = summary;
    arrive(), leave();
    summary = *in_block(&own, threadIdx.x % BLOCKS);
    summary.template merge_lanes<1, BLOCKS>();
    arrive();
  }

  template <class S> static DEVICE const S* in_block(const S* own, int block) {
    asm volatile("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
    return own;
  }
  static DEVICE void arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
  static DEVICE void leave() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
};

// Blocks that share one row trade summaries through global memory. A cooperative launch keeps them all running.
//
// Each 8-byte word carries 4 bytes of a summary and the number of the round, so one store publishes it with no
// fence. Rounds alternate between two halves of a mailbox: a block can be at most one round ahead of its team.
// Round numbers go on from one launch to the next, so nothing has to be reset before a replay.
struct Team {
  static constexpr int HALF = 8, MAILBOX = 2 * HALF;  // words
  struct Header {
    unsigned first_round, blocks_done;
  };
  Header* header;  // in the place of the first mailbox
  volatile unsigned long long* mailboxes;
  int part, parts;
  unsigned round;

  DEVICE Team(unsigned long long* memory, int size)
      : header(reinterpret_cast<Header*>(memory)), part(blockIdx.x % size), parts(size) {
    mailboxes = memory + Index(1 + blockIdx.x - part) * MAILBOX;
    round = parts > 1 ? header->first_round : 0;
  }

  // The last block to leave moves the numbers past any that this launch may have used.
  DEVICE void leave(unsigned most_rounds) {
    __syncthreads();
    if (parts == 1 || threadIdx.x) return;
    if (atomicInc(&header->blocks_done, gridDim.x - 1) == gridDim.x - 1) header->first_round += most_rounds;
  }

  template <int BLOCK, class S> DEVICE void merge(S& summary) {
    constexpr int WORDS = sizeof(S) / 4;
    union {
      S whole;
      unsigned word[WORDS];
    } letter;
    if (parts == 1 || S::FIELDS == 0) return;
    volatile unsigned long long* half = mailboxes + ++round % 2 * HALF;
    if (threadIdx.x == 0) {
      letter.whole = summary;
      UNROLL for (int w = 0; w < WORDS; ++w) half[part * MAILBOX + w] =
          (unsigned long long)round << 32 | letter.word[w];
    }
    summary = S::empty();
    for (int sender = threadIdx.x; sender < parts; sender += BLOCK) {
      for (bool complete = false; !complete;) {
        complete = true;
        UNROLL for (int w = 0; w < WORDS; ++w) {
          const unsigned long long word = half[sender * MAILBOX + w];
          letter.word[w] = unsigned(word);
          complete &= unsigned(word >> 32) == round;
        }
      }
      summary.merge(letter.whole);
    }
    summary.template merge_group<BLOCK>();
  }
};
