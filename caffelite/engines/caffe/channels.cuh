// Walking over (outer, channels, inner) with one parameter for each channel, N values at a time. In ROWS (inner is
// 1, as for channels-last data) a pack holds N channels; otherwise it holds N values of one channel.
#include "../../devices/common.cuh"

// to = f(a, b, channel). `to` may be either input.
template <int N, bool ROWS, class T, class F>
DEVICE void map_channels(Index packs, Index channels, Index inner, const T* a, const T* b, T* to, F f) {
  FOR_EACH(pack, packs) {
    const Index at = pack * N, channel = (ROWS ? at : at / inner) % channels;
    auto first = load<N>(a + at), second = load<N>(b + at);
    UNROLL for (int k = 0; k < N; ++k) first.at[k] =
        T(f(Wide<T>(first.at[k]), Wide<T>(second.at[k]), channel + k * ROWS));
    store(to + at, first);
  }
}

// One warp adds up a channel's partial sums from `channel_sums`, in double and in a fixed order.
template <class W> DEVICE Pack<double, 2> channel_totals(const W* partials, Index channel, Index splits) {
  double first = 0, second = 0;
  for (Index split = threadIdx.x % 32; split < splits; split += 32) {
    first += partials[(channel * splits + split) * 2];
    second += partials[(channel * splits + split) * 2 + 1];
  }
  return {{warp_sum(first), warp_sum(second)}};
}
