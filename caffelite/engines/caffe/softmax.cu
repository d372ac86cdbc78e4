// Softmax in stages over (outer, channels, inner), each a launch of its own. `scale` holds one number for each
// distribution. The reductions give a distribution to LANES threads: 32 for long rows, so that loads coalesce.
#include "../../devices/common.cuh"

DEVICE Index distribution_of(Index at, Index channels, Index inner) {
  return at / (channels * inner) * inner + at % inner;
}

// `threads` is a multiple of LANES, so the threads of a warp leave the loop together.
template <int LANES, class R, class W, class Term, class Combine>
DEVICE void reduce_channels(Index threads, Index channels, Index inner, W* scale, R start, Term term, Combine combine) {
  FOR_EACH(thread, threads) {
    const Index distribution = thread / LANES, first = distribution / inner * channels * inner + distribution % inner;
    R result = start;
    for (Index c = thread % LANES; c < channels; c += LANES) result = combine(result, term(first + c * inner));
    UNROLL for (int d = 1; d < LANES; d *= 2) result = combine(result, __shfl_xor_sync(WHOLE_WARP, result, d));
    if (thread % LANES == 0) scale[distribution] = W(result);
  }
}

template <class T, int LANES>
__global__ void channel_max(Index threads, Index channels, Index inner, const T* x, Wide<T>* scale) {
  using W = Wide<T>;
  reduce_channels<LANES>(
      threads, channels, inner, scale, lowest<W>(), [&](Index at) { return W(x[at]); },
      [](W a, W b) { return fmax(a, b); });
}

// Sums run in double, because one thread may add millions of values.
template <class T, int LANES>
__global__ void channel_sum(Index threads, Index channels, Index inner, const T* x, Wide<T>* scale) {
  reduce_channels<LANES>(
      threads, channels, inner, scale, 0.0, [&](Index at) { return Wide<T>(x[at]); },
      [](double a, double b) { return a + b; });
}

template <class T, int LANES>
__global__ void channel_dot(Index threads, Index channels, Index inner, const T* x, const T* y, Wide<T>* scale) {
  using W = Wide<T>;
  reduce_channels<LANES>(
      threads, channels, inner, scale, 0.0, [&](Index at) { return W(x[at]) * W(y[at]); },
      [](double a, double b) { return a + b; });
}

template <class From, class To, bool LOG_OF_SCALE>
__global__ void channel_sub(Index count, Index channels, Index inner, const From* x, const Wide<From>* scale, To* y) {
  FOR_EACH(at, count) {
    const auto amount = scale[distribution_of(at, channels, inner)];
    y[at] = To(Wide<From>(x[at]) - (LOG_OF_SCALE ? log(amount) : amount));
  }
}

template <class From, class To>
__global__ void channel_div(Index count, Index channels, Index inner, const From* x, const From* scale, To* y) {
  FOR_EACH(at, count) y[at] = To(x[at] / scale[distribution_of(at, channels, inner)]);
}

// y = a - b * scale
template <class T>
__global__ void channel_sub_scaled(Index count, Index channels, Index inner, const T* a, const Wide<T>* b,
                                   const Wide<T>* scale, T* y) {
  FOR_EACH(at, count) y[at] = T(Wide<T>(a[at]) - b[at] * scale[distribution_of(at, channels, inner)]);
}

namespace staged {  // the maths library has an `exp` too

template <class T> __global__ void exp(Index count, const T* x, Wide<T>* y) {
  FOR_EACH(at, count) y[at] = ::exp(Wide<T>(x[at]));
}

template <class T> __global__ void mul(Index count, const T* a, const Wide<T>* b, T* y) {
  FOR_EACH(at, count) y[at] = T(Wide<T>(a[at]) * b[at]);
}

}  // namespace staged
