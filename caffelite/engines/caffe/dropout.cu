#include "dropout.cuh"

template <class T> __global__ void next_mask(Index, T* count, T* saved) {
  if (threadIdx.x == 0) *saved = ++*count;
}

// `channels` is 1 unless the values lie channels-last.
template <class T>
__global__ void dropout(Index packs, Index channels, Index inner, Index threshold, double factor, const double* number,
                        const T* x, T* y) {
  constexpr int N = PER_PACK<T>;
  const Mask mask(number, threshold);
  FOR_EACH(pack, packs) {
    auto values = load<N>(x + pack * N);
    UNROLL for (int k = 0; k < N; ++k) {
      Index at = pack * N + k;
      if (channels > 1) {
        const Index row = quotient(at, channels), item = quotient(row, inner);
        at = (item * channels + at - row * channels) * inner + row - item * inner;
      }
      values.at[k] = T(Wide<T>(values.at[k]) * Wide<T>(mask.keeps(at)) * Wide<T>(factor));
    }
    store(y + pack * N, values);
  }
}
