// See ops.Standardise. The backward pass finds the statistics again, in the same walk as its own sums.
#include "teams.cuh"

struct Constants {
  double count, epsilon, margin;
};

// A value's channel is position / spread % channels. With ALONG a pack holds N channels, and otherwise one.
enum Scaling { UNSCALED, ACROSS, ALONG };

template <class W> DEVICE W median(W a, W b, W c) { return fmax(fmin(a, b), fmin(fmax(a, b), c)); }

// Writes y, or with BACK dx and dy * y / scale, whose sum is the scale's gradient; either of those may be null.
// `to` may be the input that it replaces, unless CENTRED.
template <class T, int N, bool COLUMNS, Phase PHASE, bool CENTRED, bool DIVIDES, Scaling SCALING, bool BACK>
__global__ void __launch_bounds__(256)
    standardise(const Walk walk, Wide<T>* partials, const Constants constants, const Wide<T>* scales, Index spread,
                Index channels, const T* x, const T* dy, T* to, T* of_scales) {
  using W = Wide<T>;
  using Own = Team<N, COLUMNS>;
  constexpr int SETS = Own::SETS;
  const Own team(walk);
  const auto scales_at = [&](Index at) {
    const Index channel = SCALING == UNSCALED ? 0 : remainder(SCALING == ALONG ? at : quotient(at, spread), channels);
    return Channelwise<W, N, SCALING == ALONG>(SCALING == UNSCALED ? nullptr : scales, channel, 1);
  };

  // Sums about a typical value keep the variance accurate when the mean is large.
  W origin[SETS] = {};
  if (CENTRED) {
    const auto sample = [&](int fifths) { return load<SETS>(x + team.position(team.steps * fifths / 5)); };
    const auto a = sample(1), b = sample(2), c = sample(4);
    UNROLL for (int k = 0; k < SETS; ++k) origin[k] = median<W>(a.at[k], b.at[k], c.at[k]);
  }
  constexpr int SQUARES = 0, PRODUCTS = BACK, VALUES = CENTRED * (1 + BACK), DIFFS = CENTRED * 3 * BACK;
  W sums[SETS][(1 + CENTRED) * (1 + BACK)] = {};
  team.template total<PHASE>(sums, partials, [&](Index at) {
    const auto values = load<N>(x + at), diffs = BACK ? load<N>(dy + at) : values;
    const auto scale = scales_at(BACK ? at : 0);
    UNROLL for (int k = 0; k < N; ++k) {
      const W u = W(values.at[k]) - origin[k % SETS], g = W(diffs.at[k]) * scale[k];
      sums[k % SETS][SQUARES] += u * u;
      if (BACK) sums[k % SETS][PRODUCTS] += g * u;
      if (CENTRED) sums[k % SETS][VALUES] += u;
      if (CENTRED && BACK) sums[k % SETS][DIFFS] += g;
    }
  });
  if (PHASE == SUM) return;

  W mean[SETS], inverse[SETS], mean_diff[SETS], slope[SETS];
  UNROLL for (int k = 0; k < SETS; ++k) {
    const W count = CENTRED ? constants.count : 1;
    mean[k] = CENTRED ? sums[k][VALUES] / count : 0, mean_diff[k] = CENTRED ? sums[k][DIFFS] / count : 0;
    const W square = sums[k][SQUARES] / count - mean[k] * mean[k];
    const W size = sqrt((square < 0 ? 0 : square) + W(constants.epsilon));
    inverse[k] = DIVIDES ? 1 / (size + W(constants.margin)) : 1;
    slope[k] = DIVIDES && size != 0 ? (sums[k][PRODUCTS] / count - mean[k] * mean_diff[k]) * inverse[k] / size : 0;
  }
  team.each([&](Index at) {
    auto values = load<N, true>(x + at), diffs = BACK ? load<N, true>(dy + at) : values;
    const auto scale = scales_at(at);
    UNROLL for (int k = 0; k < N; ++k) {
      const int set = k % SETS;
      const W unit = (W(values.at[k]) - origin[set] - mean[set]) * inverse[set], diff = diffs.at[k];
      const W through_size = DIVIDES ? unit * slope[set] : 0;
      values.at[k] = T(BACK ? (diff * scale[k] - mean_diff[set]) * inverse[set] - through_size : unit * scale[k]);
      diffs.at[k] = T(diff * unit);
    }
    if (!BACK || to) store(to + at, values);
    if (BACK && SCALING != UNSCALED && of_scales) store(of_scales + at, diffs);
  });
}
