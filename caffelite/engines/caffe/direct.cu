// Convolutions and products too small to fill the GPU, where latency is all. A warp multiplies 16 * TILES pixels by
// 32 filters on the tensor cores, straight from global memory into registers. The sum over a window and its channels
// is shared among the warps of a block, and then among the blocks of a cluster.
#include "direct.cuh"

struct Axis {
  int input, output, kernel, pad, stride, dilation;
};

// `depth` and `filters` are a group's. The `per_` fields are 2^31 divided by those sizes, rounded up.
struct Geometry {
  Axis down, across;
  int pixels, depth, filters, groups;
  int x_image, x_pixel, x_channel, y_pixel;  // strides
  int warps;                                 // that share a tile; a power of two
  unsigned per_depth, per_kernel_width;
};

constexpr int WARPS = 8, STEP = 32, FILTERS = 32;

// Part `part` of eight neighbours along the sum, or zeros for a negative offset. The tensor cores would have a thread's
// values scattered, but any order serves if both sides agree. Anything but whole words makes each load wait for the
// last.
template <class T, int N, class From> DEVICE void fetch(unsigned (&words)[4], int part, const From* from, int offset) {
  if constexpr (N == 8) {
    const uint4 four = offset < 0 ? uint4{} : *reinterpret_cast<const uint4*>(from + offset);
    words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
  } else if constexpr (N == 4) {
    const uint2 two = offset < 0 ? uint2{} : *reinterpret_cast<const uint2*>(from + offset);
    words[2 * part] = two.x, words[2 * part + 1] = two.y;
  } else if constexpr (N == 2) {
    words[part] = offset < 0 ? 0 : *reinterpret_cast<const unsigned*>(from + offset);
  } else {
    unsigned bits;
    if constexpr (sizeof(From) == sizeof(T))
      bits = offset < 0 ? 0 : from[offset].bits;
    else
      bits = T(offset < 0 ? 0 : from[offset]).bits;
    words[part / 2] = part % 2 ? words[part / 2] | bits << 16 : bits;
  }
}

// A strip is 8 pixels by 32 filters, of which a thread has 8 filters.
using Strip = float4[2][32];
struct Sums {
  float at[8];
  DEVICE void put(Strip& to, int lane) const {
    UNROLL for (int h = 0; h < 2; ++h) to[h][lane] = {at[4 * h], at[4 * h + 1], at[4 * h + 2], at[4 * h + 3]};
  }
  DEVICE void add(const Strip& from, int lane) {
    UNROLL for (int h = 0; h < 2; ++h) {
      const float4 more = from[h][lane];
      at[4 * h] += more.x, at[4 * h + 1] += more.y, at[4 * h + 2] += more.z, at[4 * h + 3] += more.w;
    }
  }
};

// Where the other blocks of a cluster leave strips. It counts their bytes, which is quicker than a barrier's fence.
template <int STRIPS, int BLOCKS> struct Inbox {
  Strip strips[(STRIPS + BLOCKS - 1) / BLOCKS][BLOCKS];
  unsigned long long counter;

  static DEVICE unsigned address(const void* own) { return __cvta_generic_to_shared(own); }
  static DEVICE unsigned in_block(const void* own, int block) {
    unsigned there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address(own)), "r"(block));
    return there;
  }
  DEVICE void open(int rank) {
    const int bytes = (STRIPS + BLOCKS - 1 - rank) / BLOCKS * BLOCKS * sizeof(Strip);
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(&counter)) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(&counter)), "r"(bytes) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  // Strip s goes to block s % BLOCKS.
  DEVICE void send(const Sums& sums, int s, int rank, int lane) {
    UNROLL for (int h = 0; h < 2; ++h) {
      const float* four = sums.at + 4 * h;
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
                       in_block(&strips[s / BLOCKS][rank][h][lane], s % BLOCKS)),
                   "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(in_block(&counter, s % BLOCKS))
                   : "memory");
    }
  }
  DEVICE Sums receive(int s, int lane) {
    for (unsigned full = 0; !full;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                   : "=r"(full)
                   : "r"(address(&counter))
                   : "memory");
    Sums total = {};
    UNROLL for (int other = 0; other < BLOCKS; ++other) total.add(strips[s / BLOCKS][other], lane);
    return total;
  }
};

// N values along the sum move in one load, and the loads of AHEAD steps are in flight together.
template <class T, class From, int N, int TILES, int BLOCKS>
DEVICE void convolve(const Geometry& g, const From* x, const Arguments<T>& given) {
  constexpr int STRIPS = 2 * TILES, PARTS = 8 / N, AHEAD = N < 4 ? 1 : TILES == 1 ? 3 : 2;
  __shared__ Strip of_warp[WARPS][STRIPS];
  __shared__ Inbox<STRIPS, BLOCKS> inbox;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = lane / 4, quad = lane % 4;
  const int warps = BLOCKS > 1 ? WARPS : g.warps, own = warp & (warps - 1), rank = blockIdx.x % BLOCKS;
  const unsigned tile = (blockIdx.x / BLOCKS * WARPS + warp) >> (__ffs(warps) - 1), share = rank * warps + own;
  const unsigned columns = (g.filters + FILTERS - 1) / FILTERS, line = tile / columns, band = line / g.groups;
  const int group = line - band * g.groups, first = (tile - line * columns) * FILTERS, pixel = band * 8 * STRIPS + row;
  const int length = g.down.kernel * g.across.kernel * g.depth, stride = STEP * BLOCKS * warps;
  const int filter = group * g.filters + first, left = g.filters - first;  // the tile's first, and how many follow
  if constexpr (BLOCKS > 1) {
    if (threadIdx.x == 0) inbox.open(rank);
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;");
  }

  unsigned a[AHEAD][STRIPS][4], b[AHEAD][4][4];
  const T* weights = given.weights + Index(filter) * length;
  const auto fetch_weights = [&](int start) {
    UNROLL for (int ahead = 0; ahead < AHEAD; ++ahead) UNROLL for (int part = 0; part < PARTS; ++part) {
      const int k = start + ahead * stride + quad * 8 + part * N;
      UNROLL for (int j = 0; j < 4; ++j) fetch<T, N>(
          b[ahead][j], part, weights, filter_at(j, row) < left && k < length ? filter_at(j, row) * length + k : -1);
    }
  };
  int start = share * STEP;
  fetch_weights(start);
  if (band == 0 && lane < left)
    for (int k = start + AHEAD * stride; k < min(length, 16 * stride); k += stride)
      prefetch(weights + (lane * length + k));
  const float bias = given.bias && lane < left && !share ? given.bias[filter + lane] : 0;
  const float slope = given.slopes && lane < left ? given.slopes[filter + lane] : given.slope;

  int tops[STRIPS], lefts[STRIPS], corners[STRIPS], offsets[AHEAD][STRIPS][PARTS];
  UNROLL for (int s = 0; s < STRIPS; ++s) {
    const unsigned at = pixel + 8 * s, above = at / g.across.output, image = above / g.down.output;
    tops[s] = (above - image * g.down.output) * g.down.stride - g.down.pad;
    lefts[s] = (at - above * g.across.output) * g.across.stride - g.across.pad;
    corners[s] = image * g.x_image + (tops[s] * g.across.input + lefts[s]) * g.x_pixel + group * g.depth * g.x_channel;
    if (at >= g.pixels) tops[s] = g.down.input;
  }
  const auto locate_inputs = [&](int start) {
    UNROLL for (int ahead = 0; ahead < AHEAD; ++ahead) UNROLL for (int part = 0; part < PARTS; ++part) {
      const int k = start + ahead * stride + quad * 8 + part * N, tap = __umulhi(2 * k, g.per_depth);
      const int tap_row = __umulhi(2 * tap, g.per_kernel_width), down = tap_row * g.down.dilation;
      const int across = (tap - tap_row * g.across.kernel) * g.across.dilation;
      const int offset = (down * g.across.input + across) * g.x_pixel + (k - tap * g.depth) * g.x_channel;
      UNROLL for (int s = 0; s < STRIPS; ++s) {
        const bool inside = unsigned(tops[s] + down) < g.down.input & unsigned(lefts[s] + across) < g.across.input;
        offsets[ahead][s][part] = inside & k < length ? corners[s] + offset : -1;
      }
    }
  };
  const auto fetch_inputs = [&] {
    UNROLL for (int ahead = 0; ahead < AHEAD; ++ahead) UNROLL for (int part = 0; part < PARTS; ++part)
        UNROLL for (int s = 0; s < STRIPS; ++s) fetch<T, N>(a[ahead][s], part, x, offsets[ahead][s][part]);
  };
  locate_inputs(start);
  int least = 0;
  UNROLL for (int at = 0; at < AHEAD * STRIPS * PARTS; ++at) least =
      min(least, offsets[at / PARTS / STRIPS][at / PARTS % STRIPS][at % PARTS]);
  if (least < -1) __trap();  // never, but otherwise the compiler puts that work off until after the wait
  if constexpr (BLOCKS > 1) asm volatile("barrier.cluster.wait;");  // so that every inbox is open
  await_earlier_kernels();
  fetch_inputs();

  const bool packed = g.filters % 8 == 0;
  const int mine = left - quad * 8, z_pixel = g.groups * g.filters;
  Sums sums[STRIPS];
  UNROLL for (int k = 0; k < 8; ++k) {
    const float value = __shfl_sync(WHOLE_WARP, bias, quad * 8 + k);
    UNROLL for (int s = 0; s < STRIPS; ++s) sums[s].at[k] = value;
  }
  if (given.addend && packed && !share) {
    unsigned more[STRIPS][4];
    UNROLL for (int s = 0; s < STRIPS; ++s)
        fetch<T, 8>(more[s], 0, given.addend,
                    mine > 0 && pixel + 8 * s < g.pixels ? (pixel + 8 * s) * z_pixel + filter + quad * 8 : -1);
    UNROLL for (int s = 0; s < STRIPS; ++s) UNROLL for (int k = 0; k < 8; ++k) {
      T value;
      value.bits = more[s][k / 2] >> k % 2 * 16;
      sums[s].at[k] += value;
    }
  }
  while (true) {
    UNROLL for (int ahead = 0; ahead < AHEAD; ++ahead) if (ahead == 0 || start + ahead * stride < length)
        UNROLL for (int h = 0; h < 4; h += 2) UNROLL for (int s = 0; s < STRIPS; s += 2)
            UNROLL for (int j = 0; j < 4; ++j) multiply(sums[s].at + 2 * j, sums[s + 1].at + 2 * j, a[ahead][s] + h,
                                                        a[ahead][s + 1] + h, b[ahead][j] + h, T());
    if ((start += AHEAD * stride) >= length) break;
    fetch_weights(start), locate_inputs(start), fetch_inputs();
  }

  const auto finish = [&](Sums total, int s) {
    const int at = pixel + 8 * s, count = at < g.pixels ? mine : 0;
    T* to = given.y + (at * g.y_pixel + filter + quad * 8);
    if (given.addend && !packed)
      UNROLL for (int k = 0; k < 8; ++k) if (k < count) total.at[k] +=
          given.addend[at * z_pixel + filter + quad * 8 + k];
    const uint4 result =
        activated(total.at, given, [&](int k) { return __shfl_sync(WHOLE_WARP, slope, quad * 8 + k); });
    if (packed && count > 0) *reinterpret_cast<uint4*>(to) = result;
    const unsigned words[] = {result.x, result.y, result.z, result.w};
    if (!packed) UNROLL for (int k = 0; k < 8; ++k) if (k < count) to[k].bits = words[k / 2] >> k % 2 * 16;
  };
  UNROLL for (int s = 0; s < STRIPS; ++s) sums[s].put(of_warp[warp][s], lane);
  if (warps > 1) __syncthreads();
#pragma unroll 1
  for (int s = own; s < STRIPS; s += warps) {
    Sums total = {};
    if (warps == WARPS) {
      UNROLL for (int other = 0; other < WARPS; ++other) total.add(of_warp[other][s], lane);
    } else {
#pragma unroll 1
      for (int other = 0; other < warps; ++other) total.add(of_warp[warp - own + other][s], lane);
    }
    if constexpr (BLOCKS > 1) {
      inbox.send(total, s, rank, lane);
      if (s % BLOCKS != rank) return;
      total = inbox.receive(s, lane);
    }
    finish(total, s);
  }
}

// Half of a multiprocessor's registers stay free, so that the next layer can fetch its weights meanwhile.
template <class T, class From, int N, int TILES>
__global__ void __launch_bounds__(32 * WARPS, 2) direct(const Geometry g, const From* x, const Arguments<T> given) {
  convolve<T, From, N, TILES, 1>(g, x, given);  // which calls await_earlier_kernels()
}

#if __CUDA_ARCH__ >= 900
template <class T, class From, int N, int TILES, int BLOCKS>
__global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(32 * WARPS, 2)
    cluster_direct(const Geometry g, const From* x, const Arguments<T> given) {
  convolve<T, From, N, TILES, BLOCKS>(g, x, given);  // which calls await_earlier_kernels()
}
#endif
