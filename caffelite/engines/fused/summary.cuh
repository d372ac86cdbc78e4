// What a pass over part of a distribution finds, and how threads and blocks combine their findings.

// ex2.approx after one rounding of the argument: about 1e-6 relative at x = -20, and better towards 0.
DEVICE float exponential(float x) { return __expf(x); }
DEVICE double exponential(double x) { return exp(x); }
// Within 4e-7 near 1, and 3 units in the last place elsewhere.
DEVICE float logarithm(float x) { return __logf(x); }
DEVICE double logarithm(double x) { return log(x); }
// Between 0 and 1, even for NaN.
DEVICE float saturated(float x) { return __saturatef(x); }
DEVICE double saturated(double x) { return fmin(x, 1.0); }
DEVICE float ratio(float a, float b) { return __fdividef(a, b); }
DEVICE double ratio(double a, double b) { return a / b; }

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

  template <int MANY> static DEVICE Summary merged(Summary (&some)[MANY]) {
    Summary all = some[0];
    if constexpr (MAX && MANY > 1) {
      W highest = all.field[0];
      UNROLL for (int i = 1; i < MANY; ++i) highest = fmax(highest, some[i].field[0]);
      all.raise_max(highest);
      UNROLL for (int i = 1; i < MANY; ++i) some[i].raise_max(highest);
    }
    UNROLL for (int i = 1; i < MANY; ++i) {
      UNROLL for (int f = MAX; f < FIELDS; ++f) all.field[f] += some[i].field[f];
    }
    return all;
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
