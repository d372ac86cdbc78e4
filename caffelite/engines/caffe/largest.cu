// See ops.Largest. A `team` of neighbouring threads takes one outer and inner index, and looks once for each result.
#include "../../devices/common.cuh"

template <class W> struct Entry {
  W value;
  int at;  // -1 for none, which is below all others

  DEVICE bool beats(const Entry& other) const {
    const bool unknown = value != value, alike = value == other.value || (unknown && other.value != other.value);
    return at >= 0 && (other.at < 0 || (alike ? at > other.at : unknown || value > other.value));
  }
};

// Either result may be null. Each has `height` rows of `inner` for each outer index.
template <class T, bool CHANNELS_LAST>
__global__ void __launch_bounds__(256) largest(Index sets, Index channels, Index inner, Index count, Index height,
                                               Index team, const T* x, Wide<T>* positions, Wide<T>* values) {
  using W = Wide<T>;
  __shared__ Entry<W> of_warp[8];
  const Index set = quotient(blockIdx.x * Index(256) + threadIdx.x, team), outer = quotient(set, inner);
  const Index place = set - outer * inner, step = CHANNELS_LAST ? 1 : inner;
  const T* own = x + (CHANNELS_LAST ? set * channels : outer * channels * inner + place);
  const int member = threadIdx.x & (team - 1);
  Entry<W> taken;
  for (Index rank = 0; rank < count; ++rank) {
    Entry<W> best = {0, -1};
#pragma unroll 4
    for (Index at = set < sets ? member : channels; at < channels; at += team) {
      const Entry<W> entry = {W(own[at * step]), int(at)};
      if ((rank == 0 || taken.beats(entry)) && entry.beats(best)) best = entry;
    }
    for (int distance = min(int(team), 32) / 2; distance; distance /= 2) {
      const Entry<W> other = {__shfl_xor_sync(WHOLE_WARP, best.value, distance),
                              __shfl_xor_sync(WHOLE_WARP, best.at, distance)};
      if (other.beats(best)) best = other;
    }
    if (team > 32) {
      __syncthreads();
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = best;
      __syncthreads();
      for (int first = threadIdx.x - member, thread = first; thread < first + team; thread += 32)
        if (of_warp[thread / 32].beats(best)) best = of_warp[thread / 32];
    }
    taken = best;
    const Index to = (outer * height + rank) * inner + place;
    if (member == 0 && set < sets && positions) positions[to] = best.at;
    if (member == 0 && set < sets && values) values[to] = best.value;
  }
}
