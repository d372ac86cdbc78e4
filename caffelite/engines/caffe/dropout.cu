// The same mask as `mask_bits` in randomness.py: each 64-bit word decides four values, in Caffe's order.
#include "../../devices/common.cuh"

using Word = unsigned long long;

DEVICE Word mix(Word word) {
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ word >> 27) * 0x94D049BB133111EBull;
  return word ^ word >> 31;
}

template <class T> __global__ void next_mask(Index, T* count, T* saved) {
  if (threadIdx.x == 0) *saved = ++*count;
}

// `channels` is 1 unless the values lie channels-last.
template <class T>
__global__ void dropout(Index packs, Index channels, Index inner, Index threshold, double factor, const double* number,
                        const T* x, T* y) {
  constexpr int N = PER_PACK<T>;
  const Word seed = mix(Word(*number));
  FOR_EACH(pack, packs) {
    auto values = load<N>(x + pack * N);
    UNROLL for (int k = 0; k < N; ++k) {
      Index at = pack * N + k;
      if (channels > 1) {
        const Index row = quotient(at, channels), item = quotient(row, inner);
        at = (item * channels + at - row * channels) * inner + row - item * inner;
      }
      const bool stays = Index(mix(seed + Word(at / 4) * 0x9E3779B97F4A7C15ull) >> at % 4 * 16 & 0xffff) >= threshold;
      values.at[k] = T(Wide<T>(values.at[k]) * Wide<T>(stays) * Wide<T>(factor));
    }
    store(y + pack * N, values);
  }
}
