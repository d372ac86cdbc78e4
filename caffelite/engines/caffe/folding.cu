// Folding stored BatchNorm statistics and a Scale into one factor and one bias for each channel.
#include "../../devices/common.cuh"

// `own_bias`, `means` and `scale` with `shift` may each be null.
template <class T>
__global__ void fold_channels(Index channels, double epsilon, const Wide<T>* own_bias, const Wide<T>* means,
                              const Wide<T>* variances, const Wide<T>* weight, const Wide<T>* scale,
                              const Wide<T>* shift, Wide<T>* factors, Wide<T>* bias, T* narrow_bias) {
  FOR_EACH(c, channels) {
    const double share = !means || *weight == 0 ? 0 : 1.0 / *weight;
    const double factor = (means ? rsqrt(variances[c] * share + epsilon) : 1) * (scale ? scale[c] : 1);
    factors[c] = factor;
    bias[c] = ((own_bias ? own_bias[c] : 0) - (means ? means[c] * share : 0)) * factor + (shift ? shift[c] : 0);
    narrow_bias[c] = T(bias[c]);
  }
}

// Weights are (groups, rows, channels of a group, run). Seen as (outer, channels, inner), they go channels-last.
template <class T>
__global__ void fold_weights(Index count, Index run, Index per_group, Index group_size, Index channels, Index inner,
                             const Wide<T>* weights, const Wide<T>* factors, T* folded) {
  FOR_EACH(to, count) {
    const Index pixel = quotient(to, channels), outer = quotient(pixel, inner);
    const Index at = (outer * channels + to - pixel * channels) * inner + pixel - outer * inner;
    folded[to] = T(weights[at] * factors[quotient(at, group_size) * per_group + remainder(quotient(at, run), per_group)]);
  }
}
