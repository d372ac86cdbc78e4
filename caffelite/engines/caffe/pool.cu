// Planes are (outer, height, width, depth): depth is the channels if they are last, and otherwise 1.
// A thread takes N neighbours in depth. A small square kernel K and its stride S are constants; otherwise they are 0.
#include "teams.cuh"

struct Axis {
  int input, output, kernel, pad, stride;

  DEVICE int start(int out) const { return out * stride - pad; }
  // Caffe's divisor counts padding, but not what hangs over the padding's end.
  DEVICE int counted(int out) const { return max(1, min(kernel, input + pad - start(out))); }
};

struct Geometry {
  Axis down, across;
  int depth;

  template <int K, int S> DEVICE void fix() {
    if (K) down.kernel = across.kernel = K, down.stride = across.stride = S;
  }
};

struct Place {
  Index outer;
  int row, column, depth;
  DEVICE Place(Index pack, int height, int width, int depths, int n) {
    const Index pixel = quotient(pack, depths / n), line = quotient(pixel, width);
    outer = quotient(line, height), row = line - outer * height, column = pixel - line * width;
    depth = pack * n - pixel * depths;
  }
};

// Two 16-bit maxima in one instruction; a 3 x 3 window is otherwise bound by arithmetic.
#if __CUDA_ARCH__ >= 800
template <class T, int N> constexpr bool PAIRED = sizeof(T) == 2 && N % 2 == 0;
#else
template <class T, int N> constexpr bool PAIRED = false;
#endif
DEVICE void raise(unsigned& pair, unsigned other, Half) { asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other)); }
DEVICE void raise(unsigned& pair, unsigned other, BFloat16) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
}

template <class T, int N> union Pairs {
  Pack<T, N> pack;
  unsigned words[(N + 1) / 2];
};

enum Pooling { AVERAGE, MAX, MAX_WITH_WINNERS };

template <class T, int N, int K, int S, Pooling METHOD, class Winner>
__global__ void pool(Index packs, Geometry g, const T* x, T* y, Winner* winners) {
  using W = Wide<T>;
  g.fix<K, S>();
  FOR_EACH(pack, packs) {
    const Place out(pack, g.down.output, g.across.output, g.depth, N);
    const int top = g.down.start(out.row), left = g.across.start(out.column);
    const T* plane = x + out.outer * g.down.input * g.across.input * g.depth + out.depth;
    W result[N];
    int winner[N];
    UNROLL for (int k = 0; k < N; ++k) result[k] = METHOD == AVERAGE ? 0 : lowest<W>(), winner[k] = -1;
    Pairs<T, N> best;
    UNROLL for (int k = 0; k < N; ++k) best.pack.at[k] = T(lowest<W>());
    const T* corner = plane + (Index(top) * g.across.input + left) * g.depth;
    const auto take = [&](int down, int across) {
      const auto values = load<N>(corner + (down * g.across.input + across) * g.depth);
      if constexpr (METHOD == MAX && PAIRED<T, N>) {
        const Pairs<T, N> others = {values};
        UNROLL for (int k = 0; k < N / 2; ++k) raise(best.words[k], others.words[k], T());
        return;
      }
      UNROLL for (int k = 0; k < N; ++k) {
        const W value = values.at[k];
        if (METHOD == AVERAGE)
          result[k] += value;
        else if (value > result[k] || value != value)
          result[k] = value, winner[k] = down * g.across.kernel + across;
      }
    };
    if (K) {
      UNROLL for (int tap = 0; tap < K * K; ++tap) {
        const int down = tap / max(K, 1), across = tap % max(K, 1);
        if (METHOD == MAX)  // which a value taken twice leaves alone. With no branch, the loads overlap.
          take(max(min(down, g.down.input - 1 - top), -top), max(min(across, g.across.input - 1 - left), -left));
        else if (unsigned(top + down) < g.down.input && unsigned(left + across) < g.across.input)
          take(down, across);
      }
    } else {
      for (int down = max(-top, 0); down < min(g.down.kernel, g.down.input - top); ++down)
#pragma unroll 7
        for (int across = max(-left, 0); across < min(g.across.kernel, g.across.input - left); ++across)
          take(down, across);
    }
    const W area = W(g.down.counted(out.row)) * g.across.counted(out.column);
    Pack<T, N> pooled;
    Pack<Winner, N> taps;
    UNROLL for (int k = 0; k < N; ++k) pooled.at[k] = T(METHOD == AVERAGE ? result[k] / area : result[k]);
    UNROLL for (int k = 0; k < N; ++k) taps.at[k] = winner[k];
    store(y + pack * N, METHOD == MAX && PAIRED<T, N> ? best.pack : pooled);
    if (METHOD == MAX_WITH_WINNERS) store(winners + pack * N, taps);
  }
}

// For few outputs with large windows. A block has `lanes` teams, each of which shares a window. In depth neighbouring
// threads are in different teams, and in a plain plane they are in the same one.
template <class T, int N, int AT_ONCE>
__global__ void __launch_bounds__(256, 2)
    average_in_teams(Index packs, const Geometry g, Index lanes, const T* x, T* y) {
  using W = Wide<T>;
  const int size = 256 / int(lanes), lane = g.depth > 1 ? threadIdx.x % int(lanes) : threadIdx.x / size;
  const int member = g.depth > 1 ? threadIdx.x / int(lanes) : threadIdx.x % size;
  const Index pack = blockIdx.x * lanes + lane;
  const Place out(pack, g.down.output, g.across.output, g.depth, N);
  const int top = max(g.down.start(out.row), 0), left = max(g.across.start(out.column), 0);
  const int height = max(min(g.down.start(out.row) + g.down.kernel, g.down.input) - top, 0);
  const int width = max(min(g.across.start(out.column) + g.across.kernel, g.across.input) - left, 0);
  const T* corner = x + ((out.outer * g.down.input + top) * g.across.input + left) * g.depth + out.depth;
  const int rows_a_step = size / max(width, 1), columns_a_step = size - rows_a_step * width;
  int row = pack < packs && width ? member / width : height, column = member - row * width;
  W sums[N] = {};
  while (row < height) {
    Pack<T, N> values[AT_ONCE] = {};
    UNROLL for (int at = 0; at < AT_ONCE; ++at) {
      if (row < height) values[at] = load<N>(corner + (row * g.across.input + column) * g.depth);
      const bool wraps = column + columns_a_step >= width;
      row += rows_a_step + wraps, column += columns_a_step - wraps * width;
    }
    UNROLL for (int at = 0; at < AT_ONCE; ++at) UNROLL for (int k = 0; k < N; ++k) sums[k] += W(values[at].at[k]);
  }
  team_sum<N>(sums, g.depth > 1 ? 256 - int(lanes) : size - 1);
  const W area = W(g.down.counted(out.row)) * g.across.counted(out.column);
  Pack<T, N> pooled;
  UNROLL for (int k = 0; k < N; ++k) pooled.at[k] = T(sums[k] / area);
  if (member == 0 && pack < packs) store(y + pack * N, pooled);
}

template <class W, class Winner>
__global__ void plane_positions(Index count, const Geometry g, const Winner* winners, W* mask) {
  FOR_EACH(at, count) {
    const Place out(at, g.down.output, g.across.output, g.depth, 1);
    const int tap = winners[at], row = g.down.start(out.row) + tap / g.across.kernel;
    mask[at] = tap < 0 ? -1 : Index(row) * g.across.input + g.across.start(out.column) + tap % g.across.kernel;
  }
}

// Each input gathers from the windows that hold it, so no two threads write one value.
template <class T, int N, int K, int S, Pooling METHOD, class Winner>
__global__ void pool_backward(Index packs, Geometry g, const T* dy, const Winner* winners, T* dx) {
  using W = Wide<T>;
  g.fix<K, S>();
  FOR_EACH(pack, packs) {
    const Place in(pack, g.down.input, g.across.input, g.depth, N);
    const int last_row = (in.row + g.down.pad) / g.down.stride,
              last_column = (in.column + g.across.pad) / g.across.stride;
    W sums[N] = {};
    const auto take = [&](int row, int column) {
      const int down = in.row - g.down.start(row), across = in.column - g.across.start(column);
      if (unsigned(row) >= g.down.output || unsigned(column) >= g.across.output) return;
      if (down >= g.down.kernel || across >= g.across.kernel) return;
      const Index at = ((in.outer * g.down.output + row) * g.across.output + column) * g.depth + in.depth;
      const auto diffs = load<N>(dy + at);
      if (METHOD == AVERAGE) {
        const W share = 1 / (W(g.down.counted(row)) * g.across.counted(column));
        UNROLL for (int k = 0; k < N; ++k) sums[k] += W(diffs.at[k]) * share;
      } else {
        const auto taps = load<N>(winners + at);
        const Winner tap = down * g.across.kernel + across;
        UNROLL for (int k = 0; k < N; ++k) sums[k] += taps.at[k] == tap ? W(diffs.at[k]) : W(0);
      }
    };
    if (K) {
      constexpr int WINDOWS = K ? (K + S - 1) / (S ? S : 1) : 1;
      UNROLL for (int at = 0; at < WINDOWS * WINDOWS; ++at) take(last_row - at / WINDOWS, last_column - at % WINDOWS);
    } else {
      for (int row = min(last_row, g.down.output - 1); row >= 0 && in.row - g.down.start(row) < g.down.kernel; --row)
        for (int column = min(last_column, g.across.output - 1);
             column >= 0 && in.column - g.across.start(column) < g.across.kernel; --column)
          take(row, column);
    }
    Pack<T, N> result;
    UNROLL for (int k = 0; k < N; ++k) result.at[k] = T(sums[k]);
    store(dx + pack * N, result);
  }
}
