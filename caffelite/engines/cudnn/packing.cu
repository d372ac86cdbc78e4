// A first layer has too few channels for the fast kernels, so blocks of neighbouring pixels become its channels.
#include "../../devices/common.cuh"

struct Axis {
  int size, packed, step, pad;
};

struct Geometry {
  Axis down, across;
};

// to[image][row][column] holds (block rows, block columns, channels) of `from`, then zeros up to DEPTH.
template <class From, class T, int CHANNELS, int HEIGHT, int WIDTH, int DEPTH, bool CHANNELS_LAST>
__global__ void pack_blocks(Index pixels, const Geometry g, const From* from, T* to) {
  constexpr int N = PER_PACK<T>;
  FOR_EACH(pixel, pixels) {
    const Index line = quotient(pixel, g.across.packed), image = quotient(line, g.down.packed);
    const int top = int(line - image * g.down.packed) * g.down.step - g.down.pad;
    const int left = int(pixel - line * g.across.packed) * g.across.step - g.across.pad;
    const int plane = g.down.size * g.across.size;
    const From* own = from + image * CHANNELS * plane;
    UNROLL for (int first = 0; first < DEPTH; first += N) {
      Pack<T, N> values;
      UNROLL for (int k = 0; k < N; ++k) {
        const int c = (first + k) % CHANNELS, tap = (first + k) / CHANNELS;
        const int row = top + tap / WIDTH, column = left + tap % WIDTH, at = row * g.across.size + column;
        const bool inside = tap < HEIGHT * WIDTH && unsigned(row) < g.down.size && unsigned(column) < g.across.size;
        values.at[k] = T(inside ? Wide<T>(own[CHANNELS_LAST ? at * CHANNELS + c : c * plane + at]) : 0);
      }
      store(to + pixel * DEPTH + first, values);
    }
  }
}

// The way back for the weights' gradient, whose blocks do not overlap.
template <class T, int CHANNELS, int HEIGHT, int WIDTH, int DEPTH>
__global__ void add_unpacked(Index count, const Geometry g, const T* packed, Wide<T>* gradient) {
  FOR_EACH(at, count) {
    const int column = at % g.across.size, row = at / g.across.size % g.down.size;
    const Index plane = at / g.across.size / g.down.size;
    const Index pixel = (plane / CHANNELS * g.down.packed + row / HEIGHT) * g.across.packed + column / WIDTH;
    gradient[at] +=
        Wide<T>(packed[pixel * DEPTH + (row % HEIGHT * WIDTH + column % WIDTH) * CHANNELS + plane % CHANNELS]);
  }
}
