#include "channels.cuh"

// A warp for each channel: the batch's statistics from its MOMENTS, and the update of the stored ones.
template <class T>
__global__ void batch_statistics(Index threads, Index splits, const Wide<T>* partials, const T* x, Index inner,
                                 double count, double decay, double epsilon, Wide<T>* means, Wide<T>* variances,
                                 Wide<T>* weight, Wide<T>* mean, Wide<T>* inverse_deviation) {
  FOR_EACH(thread, threads) {
    const Index c = thread / 32;
    const auto moments = channel_totals(partials, c, splits);
    if (thread % 32) continue;
    const double shift = moments.at[0] / count, spread = moments.at[1] / count - shift * shift;
    const double variance = spread < 0 ? 0 : spread;
    mean[c] = Wide<T>(x[c * inner]) + shift;
    inverse_deviation[c] = rsqrt(variance + epsilon);
    means[c] = decay * means[c] + mean[c];
    variances[c] = decay * variances[c] + variance * count / fmax(count - 1, 1.0);
    if (c == 0) *weight = decay * *weight + 1;
  }
}

template <class W>
__global__ void stored_statistics(Index channels, double epsilon, const W* means, const W* variances, const W* weight,
                                  W* mean, W* inverse_deviation) {
  FOR_EACH(c, channels) {
    const double factor = *weight == 0 ? 0 : 1.0 / *weight;
    mean[c] = means[c] * factor;
    inverse_deviation[c] = rsqrt(variances[c] * factor + epsilon);
  }
}

template <class W> __global__ void inverse_deviations(Index channels, double epsilon, const W* variances, W* factors) {
  FOR_EACH(c, channels) factors[c] = rsqrt(variances[c] + epsilon);
}

// A warp for each channel. From the sums of g and g * (x - mean): the gradients of a Scale after the normalisation,
// and the two means that the batch's statistics take out of g. Any of the five arrays may be null.
template <class W>
__global__ void gradient_means(Index threads, Index splits, const W* partials, double count, const W* inverse_deviation,
                               W* of_scale, W* of_bias, W* mean, W* slope) {
  FOR_EACH(thread, threads) {
    const Index c = thread / 32;
    const auto totals = channel_totals(partials, c, splits);
    if (thread % 32) continue;
    const double inverse = inverse_deviation ? inverse_deviation[c] : 1;
    if (of_scale) of_scale[c] += totals.at[1] * inverse;
    if (of_bias) of_bias[c] += totals.at[0];
    if (mean) mean[c] = totals.at[0] / count, slope[c] = totals.at[1] * inverse * inverse / count;
  }
}

// dx = (g - mean - (x - centre) * slope) * factor, where g is dy times the activation's slope.
template <class T, int N, bool ROWS, Rectifier ACT>
__global__ void norm_backward(Index packs, Index channels, Index inner, const Coefficients<Wide<T>> coefficients,
                              double leak, const Wide<T>* means, const Wide<T>* slopes, const T* x, const T* dy,
                              Index gap, T* dx) {
  using W = Wide<T>;
  struct Own {
    Epilogue<W, N, ROWS, ACT> forward;
    Channelwise<W, N, ROWS> mean, slope;
  };
  each_pack<N, ROWS>(
      packs, channels, inner, [&](Index c) { return Own{{coefficients, c, W(leak)}, {means, c, 0}, {slopes, c, 0}}; },
      [&](const Own& own, Index at, Index row) {
        auto xs = load<N, true>(x + at), diffs = load<N>(dy + at + row * gap);
        UNROLL for (int k = 0; k < N; ++k) {
          const W x = xs.at[k], g = W(diffs.at[k]) * own.forward.slope(own.forward.affine(x, k), k);
          const W spread = means ? own.mean[k] + (x - own.forward.centre[k]) * own.slope[k] : 0;
          diffs.at[k] = T((g - spread) * own.forward.factor[k]);
        }
        store(dx + at, diffs);
      });
}
