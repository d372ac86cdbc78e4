#include "../../devices/common.cuh"

// The innermost axis is first. Its size counts packs, and its strides are from pack to pack.
template <int AXES> struct Axes {
  struct {
    Index size, from, to;
  } of[AXES];
};

// With SUMS, each value is the sum of `repeats` that lie `apart`.
template <class T, int N, int AXES, bool SUMS>
__global__ void rearrange(Index packs, const Axes<AXES> axes, Index repeats, Index apart, const T* source, T* target) {
  FOR_EACH(pack, packs) {
    Index rest = pack, from = 0, to = 0;
    UNROLL for (int axis = 0; axis < AXES; ++axis) {
      const Index further = axis == AXES - 1 ? 0 : quotient(rest, axes.of[axis].size);
      const Index place = rest - further * axes.of[axis].size;
      from += place * axes.of[axis].from, to += place * axes.of[axis].to, rest = further;
    }
    auto values = load<N>(source + from);
    if (SUMS) {
      Wide<T> sums[N] = {};
      for (Index repeat = 0; repeat < repeats; ++repeat) {
        const auto terms = load<N>(source + from + repeat * apart);
        UNROLL for (int k = 0; k < N; ++k) sums[k] += Wide<T>(terms.at[k]);
      }
      UNROLL for (int k = 0; k < N; ++k) values.at[k] = T(sums[k]);
    }
    store(target + to, values);
  }
}
