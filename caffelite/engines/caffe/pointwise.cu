// These run over whole packs: the few values past a blob's end belong to its padding.
#include "../../devices/common.cuh"

enum Activation { ReLU, ReLU6, TanH, Sigmoid };

// to = f(a, b), value by value. `to` may be either input.
template <class T, class F> DEVICE void each_value(Index packs, const T* a, const T* b, T* to, F f) {
  constexpr int N = PER_PACK<T>;
  FOR_EACH(pack, packs) {
    auto first = load<N>(a + pack * N), second = load<N>(b + pack * N);
    UNROLL for (int k = 0; k < N; ++k) first.at[k] = T(f(Wide<T>(first.at[k]), Wide<T>(second.at[k])));
    store(to + pack * N, first);
  }
}

template <class T, Activation F>
__global__ void activate_backward(Index packs, double slope, const T* y, const T* dy, T* dx) {
  using W = Wide<T>;
  each_value(packs, y, dy, dx, [slope = W(slope)](W y, W dy) {
    return dy * (F == TanH ? 1 - y * y : F == Sigmoid ? y * (1 - y) : y > 0 ? W(F == ReLU || y < 6) : slope);
  });
}

template <class T, bool TWO>
__global__ void weighted_sum(Index packs, double of_a, const T* a, double of_b, const T* b, T* to) {
  using W = Wide<T>;
  each_value(packs, a, b, to, [p = W(of_a), q = W(of_b)](W a, W b) { return TWO ? p * a + q * b : p * a; });
}

template <class T> __global__ void multiply(Index packs, const T* a, const T* b, T* to) {
  each_value(packs, a, b, to, [](Wide<T> a, Wide<T> b) { return a * b; });
}

// Writes the larger of a and b to `first`. With BACK it shares dy between `first` and `second`, which may be null.
template <class T, bool BACK>
__global__ void maximum(Index packs, const T* a, const T* b, const T* dy, T* first, T* second) {
  constexpr int N = PER_PACK<T>;
  FOR_EACH(pack, packs) {
    auto as = load<N>(a + pack * N), bs = load<N>(b + pack * N);
    const auto diffs = BACK ? load<N>(dy + pack * N) : as;
    UNROLL for (int k = 0; k < N; ++k) {
      const Wide<T> u = as.at[k], v = bs.at[k];
      const bool later = v >= u || v != v;
      as.at[k] = !later ? diffs.at[k] : BACK ? T(0.f) : bs.at[k], bs.at[k] = later ? diffs.at[k] : T(0.f);
    }
    if (first) store(first + pack * N, as);
    if (second) store(second + pack * N, bs);
  }
}
