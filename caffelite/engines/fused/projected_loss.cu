#include "../../devices/common.cuh"

// A gradient that was saved before its loss weight and divisor were known.
template <class T, bool ADD>
__global__ void scale_saved(Index packs, const Wide<T>* loss_weight, const Wide<T>* divisor, const T* saved, T* diff) {
  const Wide<T> factor = *loss_weight / fmax(*divisor, Wide<T>(1));
  constexpr int N = PER_PACK<T>;
  FOR_EACH(pack, packs) {
    auto values = load<N>(saved + pack * N), before = load<N>(diff + pack * N);
    UNROLL for (int k = 0; k < N; ++k) values.at[k] =
        T(factor * Wide<T>(values.at[k]) + (ADD ? Wide<T>(before.at[k]) : 0));
    store(diff + pack * N, values);
  }
}
