// A factor of type F and a bias of type B for each set. Any array but x and y, or dy, may be null.
#include "teams.cuh"

// `y` may be `x`.
template <class T, int N, bool COLUMNS, Phase, class F, class B, bool ADD, bool GATED, Rectifier ACT>
__global__ void __launch_bounds__(256) broadcast(const Walk walk, Wide<T>*, double slope, const F* factors,
                                                 const B* biases, const T* x, const T* addend, T* y) {
  using W = Wide<T>;
  const Team<N, COLUMNS> team(walk);
  const Channelwise<F, N, COLUMNS> factor(factors, team.set, F(1.f));
  const Channelwise<B, N, COLUMNS> bias(biases, team.set, B(-0.f));
  Epilogue<W, N, COLUMNS, ACT> own({}, 0, slope);
  UNROLL for (int k = 0; k < team.SETS; ++k) {
    own.factor.values[k] = GATED ? 1 / (1 + exp(-W(factor[k]))) : W(factor[k]);
    own.bias.values[k] = bias[k];
  }
  team.each([&](Index at) {
    auto values = load<N>(x + at), more = ADD ? load<N>(addend + at) : values;
    UNROLL for (int k = 0; k < N; ++k) values.at[k] =
        T(own.activate(own.affine(values.at[k], k) + (ADD ? W(more.at[k]) : W(-0.0)), k));
    store(y + at, values);
  });
}

// A parameter's gradient is added to, and a bottom's is overwritten. `dx` may be `dy`.
template <class T, int N, bool COLUMNS, Phase PHASE, class F, class B, bool PRODUCTS>
__global__ void __launch_bounds__(256)
    broadcast_backward(const Walk walk, Wide<T>* partials, const F* factors, const T* x, const T* dy, F* of_factors,
                       Index factors_learnt, B* of_biases, Index biases_learnt, T* dx, T* of_addend) {
  using W = Wide<T>;
  using Own = Team<N, COLUMNS>;
  const Own team(walk);
  W sums[Own::SETS][2] = {};
  team.template total<PHASE>(sums, partials, [&](Index at) {
    const auto diffs = load<N>(dy + at), values = PRODUCTS ? load<N>(x + at) : diffs;
    UNROLL for (int k = 0; k < N; ++k) {
      sums[k % Own::SETS][0] += W(diffs.at[k]);
      if (PRODUCTS) sums[k % Own::SETS][1] += W(diffs.at[k]) * W(values.at[k]);
    }
  });
  if (PHASE == SUM) return;
  UNROLL for (int k = 0; k < Own::SETS; ++k) if (PHASE != MAP && team.leads()) {
    const Index set = team.set + k;
    if (of_biases) of_biases[set] = B(sums[k][0] + (biases_learnt ? W(of_biases[set]) : W(0)));
    if (PRODUCTS) of_factors[set] = F(sums[k][1] + (factors_learnt ? W(of_factors[set]) : W(0)));
  }
  if (!dx && !of_addend) return;
  const Channelwise<F, N, COLUMNS> factor(factors, team.set, F(1.f));
  team.each([&](Index at) {
    auto diffs = load<N>(dy + at);
    if (of_addend) store(of_addend + at, diffs);
    UNROLL for (int k = 0; k < N; ++k) diffs.at[k] = T(W(diffs.at[k]) * W(factor[k]));
    if (dx) store(dx + at, diffs);
  });
}
