#include "../../devices/common.cuh"

// Over (outer, channels, inner): channel k * groups + g of the result is channel k of group g.
template <class T>
__global__ void shuffle(Index count, Index channels, Index inner, Index groups, const T* from, T* to) {
  const Index depth = quotient(channels, groups);
  FOR_EACH(at, count) {
    const Index channel = remainder(quotient(at, inner), channels), k = quotient(channel, groups);
    to[at] = from[at + ((channel - k * groups) * depth + k - channel) * inner];
  }
}
