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

// A warp for each channel: mean(dy) and mean(dy * y), side by side.
template <class W>
__global__ void gradient_means(Index threads, Index splits, const W* partials, double count, W* means) {
  FOR_EACH(thread, threads) {
    const auto totals = channel_totals(partials, thread / 32, splits);
    if (thread % 32 == 0)
      store(means + thread / 32 * 2, Pack<W, 2>{{W(totals.at[0] / count), W(totals.at[1] / count)}});
  }
}

template <class T, int N, bool ROWS>
__global__ void norm_backward(Index packs, Index channels, Index inner, const T* y, const T* dy, const Wide<T>* means,
                              const Wide<T>* inverse_deviation, T* dx) {
  using W = Wide<T>;
  map_channels<N, ROWS>(packs, channels, inner, y, dy, dx, [&](W y, W dy, Index c) {
    const auto mean = load<2>(means + 2 * c);
    return (dy - mean.at[0] - y * mean.at[1]) * inverse_deviation[c];
  });
}
