#include "common.cuh"

template <class To, bool ADD, class From> DEVICE void put(To* to, From value) {
  *to = To(ADD ? Wide<To>(*to) + Wide<To>(Wide<From>(value)) : Wide<To>(Wide<From>(value)));
}

template <class From, class To, bool ADD> __global__ void convert(Index count, const From* from, To* to) {
  FOR_EACH(i, count) put<To, ADD>(to + i, from[i]);
}

// Each side has a gap after every row. Rows and gaps are whole packs.
template <class T>
__global__ void copy_rows(Index packs, Index width, const T* from, Index from_gap, T* to, Index to_gap) {
  constexpr int N = PER_PACK<T>;
  FOR_EACH(pack, packs) {
    const Index row = quotient(pack, width / N);
    store(to + pack * N + row * to_gap, load<N>(from + pack * N + row * from_gap));
  }
}

// (batch, rows, columns) to (batch, columns, rows), by 32 x 32 tiles so that both sides are coalesced. 256 threads.
template <class From, class To, bool ADD>
__global__ void transpose(const From* from, To* to, Index batch, Index rows, Index columns) {
  __shared__ Wide<From> tile[32][33];
  const Index across = (columns + 31) / 32, down = (rows + 31) / 32;
  const int x = threadIdx.x % 32, first_y = threadIdx.x / 32;
  for (Index t = blockIdx.x; t < batch * across * down; t += gridDim.x) {
    const Index left = t % across * 32, top = t / across % down * 32, base = t / (across * down) * rows * columns;
    for (int y = first_y; y < 32; y += 8)
      if (top + y < rows && left + x < columns) tile[y][x] = from[base + (top + y) * columns + left + x];
    __syncthreads();
    for (int y = first_y; y < 32; y += 8)
      if (left + y < columns && top + x < rows) put<To, ADD>(to + base + (left + y) * rows + top + x, tile[x][y]);
    __syncthreads();
  }
}
