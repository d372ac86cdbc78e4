// Depthwise convolution, channels-last. A thread takes N channels of R rows in one column, so it loads each row of
// the source once, and it keeps its channels, and so their weights, from strip to strip.
#include "channels.cuh"

struct Plane {
  int height, width;
};

struct Geometry {
  Plane source, target;
  int channels;
};

template <int R> struct Strip {
  Index image;
  int row, column;
  DEVICE Strip(Index at, Plane plane) {
    const Index line = quotient(at, plane.width), strips = (plane.height + R - 1) / R;
    image = quotient(line, strips), row = (line - image * strips) * R, column = at - line * plane.width;
  }
};

// Keeps a value in its register. Otherwise the compiler works each address out again from its terms.
DEVICE void hold(int& value) { asm("" : "+r"(value)); }
DEVICE void hold(float& value) { asm("" : "+f"(value)); }
DEVICE void hold(double&) {}

// Some channels of one image, in which offsets fit 32 bits.
template <class T> struct View {
  T* first;
  Plane plane;
  int channels;
  DEVICE View(T* all, Index image, int channel, Plane plane, int channels)
      : first(all + image * (plane.height * plane.width * channels) + channel), plane(plane), channels(channels) {}
  DEVICE T* at(int row, int column) const {
    T* top = first + column * channels;
    int down = row * (plane.width * channels);
    asm("" : "+l"(top));
    __builtin_assume(__isGlobal(top));
    hold(down);
    return top + down;
  }
  // Zeros outside the plane.
  template <int N, class W> DEVICE void fetch(W (&to)[N], int row, int column) const {
    load_wide(to, at(row, column), unsigned(row) < unsigned(plane.height) & unsigned(column) < unsigned(plane.width));
  }
};

// With BACK the source is dy and the target dx, and R is a multiple of the stride S.
template <class T, int N, int K, int S, int PAD, int R, bool BACK, Rectifier ACT>
__global__ void __launch_bounds__(256, 2)
    depthwise(Index strips, const Geometry g, const Coefficients<Wide<T>> coefficients, double slope, const T* source,
              const T* weights, T* target, Index size, Index share) {
  using W = Wide<T>;
  constexpr int FIRST = BACK ? -((K - 1 - PAD) / S) : -PAD, LAST = BACK ? (R - 1 + PAD) / S : (R - 1) * S + K - 1 - PAD;
  const unsigned across_channels = g.channels / N, thread = blockIdx.x * 256 + threadIdx.x;
  const int channel = thread % across_channels * N, step = gridDim.x * 256 / across_channels;
  W w[N * K * K];
  UNROLL for (int pack = 0; pack < K * K; ++pack) {
    W loaded[N];
    load_wide(loaded, weights + channel * K * K + pack * N, true);
    UNROLL for (int k = 0; k < N; ++k) w[pack * N + k] = loaded[k];
  }
  UNROLL for (int k = 0; k < N * K * K; ++k) hold(w[k]);
  W own_slope = slope;
  hold(own_slope);
  const Epilogue<W, N, true, ACT> after(coefficients, channel, own_slope);
  Index place = thread / across_channels < step ? thread / across_channels : strips;
  Strip<R> next(place, g.target);
  Index ahead = blockIdx.x * share;
  await_earlier_kernels();
  for (; place < strips; place += step) {
    const Strip<R> strip = next;
    if (place + step < strips) next = Strip<R>(place + step, g.target);
    const View<const T> from(source, strip.image, channel, g.source, g.channels);
    const View<T> to(target, strip.image, channel, g.target, g.channels);
#if __CUDA_ARCH__ >= 900
    // The grid moves through the source at a steady pace, so each block fetches a share of the next turn's to the L2
    // cache.
    if (ahead += gridDim.x* share; threadIdx.x == 0 && share && ahead + share <= size)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source + ahead), "r"(int(share * sizeof(T))));
#endif
    W sums[R][N];
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int k = 0; k < N; ++k) sums[r][k] = after.bias[k];
    UNROLL for (int across = 0; across < K; ++across) {
      const int shifted = strip.column + PAD - across;
      if (BACK && shifted % S) continue;
      const int column = BACK ? shifted / S : strip.column * S - PAD + across;
      UNROLL for (int row = FIRST; row <= LAST; ++row) {
        W values[N];
        from.fetch(values, (BACK ? strip.row / S : strip.row * S) + row, column);
        UNROLL for (int r = 0; r < R; ++r) {
          const int down = BACK ? r + PAD - row * S : row + PAD - r * S;
          UNROLL for (int k = 0; k < N; ++k) if (down >= 0 && down < K) sums[r][k] +=
              values[k] * w[(k * K + down) * K + across];
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) if (strip.row + r < g.target.height) {
      Pack<T, N> result;
      UNROLL for (int k = 0; k < N; ++k) result.at[k] = T(after.activate(sums[r][k], k));
      store(to.at(strip.row + r, strip.column), result);
    }
  }
}

// Block (split, tile) covers `lanes` packs of channels, and writes its share of their gradient to partials[split].
template <class T, int N, int K, int S, int PAD, int R>
__global__ void __launch_bounds__(256, 2) depthwise_weights(Index strips, const Geometry g, Index lanes, Index splits,
                                                            const T* x, const T* dy, Wide<T>* partials) {
  using W = Wide<T>;
  const int down = 256 / int(lanes), line = threadIdx.x / int(lanes), tiles = gridDim.x / int(splits);
  const int split = blockIdx.x / tiles, first = blockIdx.x % tiles * lanes * N;
  const int channel = first + threadIdx.x % int(lanes) * N;
  W sums[K][K][N] = {};
  for (Index at = split * down + line; at < strips && line < down && channel < g.channels; at += splits * down) {
    const Strip<R> strip(at, g.target);
    const View<const T> below(x, strip.image, channel, g.source, g.channels);
    const View<const T> above(dy, strip.image, channel, g.target, g.channels);
    W diffs[R][N];
    UNROLL for (int r = 0; r < R; ++r) above.fetch(diffs[r], strip.row + r, strip.column);
    UNROLL for (int across = 0; across < K; ++across) UNROLL for (int row = 0; row < (R - 1) * S + K; ++row) {
      W values[N];
      below.fetch(values, strip.row * S - PAD + row, strip.column * S - PAD + across);
      UNROLL for (int r = 0; r < R; ++r) UNROLL for (int k = 0; k < N; ++k) if (row >= r * S && row < r * S + K)
          sums[row - r * S][across][k] += values[k] * diffs[r][k];
    }
  }
  UNROLL for (int row = 0; row < K; ++row) sum_lanes<K * N>(sums[row][0], lanes, [&](int lane, int k, W sum) {
    const Index c = first + lane * N + k % N;
    if (c < g.channels) partials[((split * Index(g.channels) + c) * K + row) * K + k / N] = sum;
  });
}

// Eight threads to a value.
template <class W> __global__ void add_splits(Index threads, Index count, Index splits, const W* partials, W* totals) {
  FOR_EACH(thread, threads) {
    W sum = 0;
#pragma unroll 8
    for (Index split = thread % 8; split < splits && thread / 8 < count; split += 8)
      sum += partials[split * count + thread / 8];
    UNROLL for (int distance = 4; distance; distance /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    if (thread % 8 == 0 && thread / 8 < count) totals[thread / 8] += sum;
  }
}
