#include "../../devices/common.cuh"

// No page of an arena holds two parameters; `multipliers` has each page's lr_mult and decay_mult.
template <class T, int PAGE>
__global__ void sgd_update(Index packs, const double* rates, const double* multipliers, T* weights, T* diffs,
                           T* velocities) {
  constexpr int N = PER_PACK<T>;
  FOR_EACH(pack, packs) {
    const Index at = pack * N;
    const double* own = multipliers + at / PAGE * 2;
    if (own[0] == 0) continue;
    const T rate = rates[0] * own[0], momentum = rates[1], decay = rates[2] * own[1];
    auto w = load<N>(weights + at), g = load<N>(diffs + at), v = load<N>(velocities + at);
    UNROLL for (int k = 0; k < N; ++k) {
      v.at[k] = momentum * v.at[k] + rate * (g.at[k] + decay * w.at[k]);
      w.at[k] -= v.at[k];
    }
    store(weights + at, w);
    store(diffs + at, v);
    store(velocities + at, v);
  }
}
