// LRN across channels. A thread takes N channels of one position, which are neighbours in memory if N is above 1, and
// loads the channels around them too. Those loads hit the cache.
#include "../../devices/common.cuh"

DEVICE float power(float base, float exponent) { return exp2f(exponent * __log2f(base)); }
DEVICE double power(double base, double exponent) { return pow(base, exponent); }

// The thread's channels with REACH more on each side, and zeros beyond the blob.
template <class T, int N, int REACH> struct Around {
  static constexpr int PACKS = (REACH + N - 1) / N;
  Wide<T> values[(2 * PACKS + 1) * N];

  DEVICE Around(const T* at, Index channel, Index channels, Index inner) {
    UNROLL for (int pack = -PACKS; pack <= PACKS; ++pack) {
      const bool inside = channel + pack * N >= 0 && channel + pack * N < channels;
      Pack<T, N> loaded;
      if (inside) loaded = load<N>(at + pack * N * inner);
      UNROLL for (int k = 0; k < N; ++k) values[(pack + PACKS) * N + k] = inside ? Wide<T>(loaded.at[k]) : 0;
    }
  }
  DEVICE Wide<T> operator[](int k) const { return values[PACKS * N + k]; }
  template <int HALF> DEVICE Wide<T> squares(int centre) const {
    Wide<T> sum = 0;
    UNROLL for (int k = centre - HALF; k <= centre + HALF; ++k) sum += (*this)[k] * (*this)[k];
    return sum;
  }
};

template <class T, int N, int HALF>
__global__ void lrn(Index packs, Index channels, Index inner, double base, double weight, double beta, const T* x,
                    T* y) {
  using W = Wide<T>;
  FOR_EACH(pack, packs) {
    const Index at = pack * N;
    const Around<T, N, HALF> around(x + at, remainder(quotient(at, inner), channels), channels, inner);
    Pack<T, N> result;
    UNROLL for (int k = 0; k < N; ++k) result.at[k] =
        T(around[k] * power(W(base) + W(weight) * around.template squares<HALF>(k), -W(beta)));
    store(y + at, result);
  }
}

template <class T, int N, int HALF>
__global__ void lrn_backward(Index packs, Index channels, Index inner, double base, double weight, double beta,
                             const T* x, const T* dy, T* dx) {
  using W = Wide<T>;
  const W coupling = 2 * weight * beta;
  FOR_EACH(pack, packs) {
    const Index at = pack * N, channel = remainder(quotient(at, inner), channels);
    const Around<T, N, 2 * HALF> around(x + at, channel, channels, inner);
    const Around<T, N, HALF> diffs(dy + at, channel, channels, inner);
    W direct[N + 2 * HALF], shared[N + 2 * HALF];
    UNROLL for (int k = -HALF; k < N + HALF; ++k) {
      const W scale = W(base) + W(weight) * around.template squares<HALF>(k);
      const bool inside = channel + k >= 0 && channel + k < channels;
      const W damped = inside ? diffs[k] * power(scale, -W(beta) - 1) : 0;
      direct[k + HALF] = damped * scale, shared[k + HALF] = damped * around[k];
    }
    Pack<T, N> result;
    UNROLL for (int k = 0; k < N; ++k) {
      W sum = 0;
      UNROLL for (int other = 0; other <= 2 * HALF; ++other) sum += shared[k + other];
      result.at[k] = T(direct[k + HALF] - coupling * around[k] * sum);
    }
    store(dx + at, result);
  }
}
