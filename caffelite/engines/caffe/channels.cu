#include "channels.cuh"

// y = (x - centre) * factor + bias, where each of the three may be null.
template <class T, int N, bool ROWS>
__global__ void channel_affine(Index packs, Index channels, Index inner, const T* x, const Wide<T>* centre,
                               const Wide<T>* factor, const Wide<T>* bias, T* y) {
  using W = Wide<T>;
  map_channels<N, ROWS>(packs, channels, inner, x, x, y, [&](W x, W, Index c) {
    return (x - (centre ? centre[c] : W(0))) * (factor ? factor[c] : W(1)) + (bias ? bias[c] : W(0));
  });
}

// Forward if `scaled` is x, backward if it is dy.
template <class T, int N, bool ROWS>
__global__ void prelu(Index packs, Index channels, Index inner, const T* x, const T* scaled, const Wide<T>* slopes,
                      T* to) {
  using W = Wide<T>;
  map_channels<N, ROWS>(packs, channels, inner, x, scaled, to,
                        [&](W x, W v, Index c) { return x > 0 ? v : v * slopes[c]; });
}

// The two sums of a channel. MOMENTS are taken about the channel's first value, which keeps the variance accurate
// when the mean is large.
enum Sums {
  MOMENTS,           // of a - first and its square
  PRODUCTS,          // of a and a * b
  NEGATIVE_PRODUCTS  // of a and a * min(b, 0)
};

// 256 threads. Block (tile, split) covers `lanes` packs of channels in ROWS, and otherwise one channel.
template <class T, int N, bool ROWS, Sums SUMS>
__global__ void channel_sums(Index outer, Index channels, Index inner, Index lanes, Index splits, const T* a,
                             const T* b, Wide<T>* partials) {
  using W = Wide<T>;
  constexpr int OWN = ROWS ? N : 1;
  const int lane = threadIdx.x % lanes, down = 256 / lanes;
  const Index split = blockIdx.x % splits, channel = (blockIdx.x / splits * lanes + lane) * OWN;
  const Index per_image = ROWS ? 1 : inner / N, steps = channel < channels ? outer * per_image : 0;
  W sums[OWN][2] = {}, first[OWN] = {};
  UNROLL for (int k = 0; k < OWN; ++k) if (SUMS == MOMENTS && steps) first[k] = a[(channel + k) * inner];
#pragma unroll 4
  for (Index step = split * down + threadIdx.x / lanes; step < steps; step += splits * down) {
    const Index at =
        ROWS ? step * channels + channel : (step / per_image * channels + channel) * inner + step % per_image * N;
    const auto as = load<N>(a + at), bs = load<N>(b + at);
    UNROLL for (int k = 0; k < N; ++k) {
      const W u = W(as.at[k]) - first[k % OWN], v = bs.at[k];
      sums[k % OWN][0] += u;
      sums[k % OWN][1] += u * (SUMS == MOMENTS ? u : SUMS == PRODUCTS || !(v > 0) ? v : W(0));
    }
  }
  __shared__ W of_thread[2 * OWN][256];
  UNROLL for (int k = 0; k < 2 * OWN; ++k) of_thread[k][threadIdx.x] = sums[k / 2][k % 2];
  for (int half = 128; half >= lanes; half /= 2) {
    __syncthreads();
    UNROLL for (int k = 0; k < 2 * OWN; ++k) if (threadIdx.x < half) of_thread[k][threadIdx.x] +=
        of_thread[k][threadIdx.x + half];
  }
  if (threadIdx.x >= lanes || channel >= channels) return;
  UNROLL for (int k = 0; k < 2 * OWN; ++k) partials[((channel + k / 2) * splits + split) * 2 + k % 2] =
      of_thread[k][threadIdx.x];
}

// A warp for each channel. Either target may be null.
template <class W> __global__ void add_totals(Index threads, Index splits, const W* partials, W* first, W* second) {
  FOR_EACH(thread, threads) {
    const auto totals = channel_totals(partials, thread / 32, splits);
    if (thread % 32 == 0 && first) first[thread / 32] += totals.at[0];
    if (thread % 32 == 0 && second) second[thread / 32] += totals.at[1];
  }
}
