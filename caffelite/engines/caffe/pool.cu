// Planes are (outer, height, width, depth): depth is the channels if they are last, and otherwise 1.
// A thread takes N neighbours in depth.
#include "../../devices/common.cuh"

struct Axis {
  int input, output, kernel, pad, stride;

  DEVICE int start(int out) const { return out * stride - pad; }
  // Caffe's divisor counts padding, but not what hangs over the padding's end.
  DEVICE int counted(int out) const { return max(1, min(kernel, input + pad - start(out))); }
  DEVICE int first_window(int in) const { return in + pad < kernel ? 0 : (in + pad - kernel) / stride + 1; }
  DEVICE int windows_end(int in) const { return min((in + pad) / stride + 1, output); }
};

struct Geometry {
  Axis down, across;
  int depth;
};

struct Place {
  Index outer;
  int row, column, depth;
  DEVICE Place(Index at, int height, int width, int depths)
      : outer(at / depths / width / height),
        row(at / depths / width % height),
        column(at / depths % width),
        depth(at % depths) {}
};

// `winners` may be null.
template <class T, int N, bool MAX>
__global__ void pool(Index packs, const Geometry g, const T* x, T* y, Wide<T>* winners) {
  using W = Wide<T>;
  FOR_EACH(pack, packs) {
    const Place out(pack * N, g.down.output, g.across.output, g.depth);
    const int top = g.down.start(out.row), left = g.across.start(out.column);
    W result[N];
    Pack<W, N> winner;
    UNROLL for (int k = 0; k < N; ++k) result[k] = MAX ? lowest<W>() : 0, winner.at[k] = -1;
    for (int row = max(top, 0); row < min(top + g.down.kernel, g.down.input); ++row) {
      for (int column = max(left, 0); column < min(left + g.across.kernel, g.across.input); ++column) {
        const auto values =
            load<N>(x + ((out.outer * g.down.input + row) * g.across.input + column) * g.depth + out.depth);
        UNROLL for (int k = 0; k < N; ++k) {
          const W value = values.at[k];
          if (!MAX)
            result[k] += value;
          else if (value > result[k] || value != value)
            result[k] = value, winner.at[k] = (row - top) * g.across.kernel + column - left;
        }
      }
    }
    Pack<T, N> pooled;
    UNROLL for (int k = 0; k < N; ++k) pooled.at[k] =
        T(MAX ? result[k] : result[k] / (W(g.down.counted(out.row)) * g.across.counted(out.column)));
    store(y + pack * N, pooled);
    if (MAX && winners) store(winners + pack * N, winner);
  }
}

// Each input gathers from the windows that hold it, so no two threads write one value.
template <class T, int N, bool MAX>
__global__ void pool_backward(Index packs, const Geometry g, const T* dy, const Wide<T>* winners, T* dx) {
  using W = Wide<T>;
  FOR_EACH(pack, packs) {
    const Place in(pack * N, g.down.input, g.across.input, g.depth);
    W sums[N] = {};
    for (int row = g.down.first_window(in.row); row < g.down.windows_end(in.row); ++row) {
      for (int column = g.across.first_window(in.column); column < g.across.windows_end(in.column); ++column) {
        const Index at = ((in.outer * g.down.output + row) * g.across.output + column) * g.depth + in.depth;
        const auto diffs = load<N>(dy + at);
        if (MAX) {
          const auto winner = load<N>(winners + at);
          const W tap = (in.row - g.down.start(row)) * g.across.kernel + in.column - g.across.start(column);
          UNROLL for (int k = 0; k < N; ++k) sums[k] += winner.at[k] == tap ? W(diffs.at[k]) : W(0);
        } else {
          UNROLL for (int k = 0; k < N; ++k) sums[k] +=
              W(diffs.at[k]) / (W(g.down.counted(row)) * g.across.counted(column));
        }
      }
    }
    Pack<T, N> result;
    UNROLL for (int k = 0; k < N; ++k) result.at[k] = T(sums[k]);
    store(dx + pack * N, result);
  }
}
