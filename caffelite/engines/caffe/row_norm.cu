// LayerNorm and RMSNorm. LANES of a block's 256 threads hold a row in their registers, each PACKS packs of N values.
#include "channels.cuh"

template <int LANES, class W> DEVICE W row_sum(W value) {
  UNROLL for (int distance = 1; distance < LANES && distance < 32; distance *= 2) value +=
      __shfl_xor_sync(WHOLE_WARP, value, distance);
  if constexpr (LANES > 32) {
    __shared__ W of_warps[8];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = 0;
    UNROLL for (int warp = 0; warp < LANES / 32; ++warp) value += of_warps[threadIdx.x / LANES * (LANES / 32) + warp];
  }
  return value;
}

// A thread's share of a row. Past the last row it has nothing, but still takes part in the sums.
template <class T, int N, int LANES, int PACKS> struct Share {
  using W = Wide<T>;
  using Packs = Pack<T, N>[PACKS];
  Index row, start;
  int width, end;

  DEVICE Share(Index first_row, Index rows, Index width)
      : row(first_row + threadIdx.x / LANES), start(row * width), width(width), end(row < rows ? width : 0) {}

  template <class Body> DEVICE void each_pack(Body body) const {
    UNROLL for (int p = 0; p < PACKS; ++p) if (const int column = (p * LANES + threadIdx.x % LANES) * N; column < end)
        body(p, column);
  }
  DEVICE void fetch(Packs& packs, const T* from) const {
    each_pack([&](int p, int column) { packs[p] = load<N>(from + start + column); });
  }
  template <class Term> DEVICE W mean(Term term) const {
    W sum = 0;
    each_pack([&](int p, int) { UNROLL for (int k = 0; k < N; ++k) sum += term(p, k); });
    return row_sum<LANES>(sum) / width;
  }
  // The mean, and 1 / deviation.
  template <bool CENTRES> DEVICE Pack<W, 2> moments(const Packs& x, W epsilon) const {
    const auto off = [&](int p, int k, W centre) { return W(x[p].at[k]) - centre; };
    W centre = CENTRES ? mean([&](int p, int k) { return off(p, k, 0); }) : 0;
    // A second look takes out the first sum's rounding, which a row of equal values would magnify.
    if (CENTRES && sizeof(T) > 2) centre += mean([&](int p, int k) { return off(p, k, centre); });
    return {{centre, 1 / sqrt(mean([&](int p, int k) { return off(p, k, centre) * off(p, k, centre); }) + epsilon)}};
  }
};

// With ADD the rows are x + addend, which go to `total`. `gain`, `bias` and `factors` may be null.
template <class T, int N, int LANES, int PACKS, bool CENTRES, bool ADD>
__global__ void __launch_bounds__(256)
    normalise_rows(Index rows, Index width, double epsilon, const T* x, const T* addend, T* total, const Wide<T>* gain,
                   const Wide<T>* bias, T* y, Wide<T>* factors) {
  using W = Wide<T>;
  const Share<T, N, LANES, PACKS> share(blockIdx.x * Index(256 / LANES), rows, width);
  Pack<T, N> values[PACKS], more[PACKS];
  share.fetch(values, x);
  if (ADD) {
    share.fetch(more, addend);
    share.each_pack([&](int p, int column) {
      UNROLL for (int k = 0; k < N; ++k) values[p].at[k] = T(W(values[p].at[k]) + W(more[p].at[k]));
      store(total + share.start + column, values[p]);
    });
  }
  const auto moments = share.template moments<CENTRES>(values, epsilon);
  share.each_pack([&](int p, int column) {
    const Channelwise<W, N, true> gains(gain, column, 1), biases(bias, column, 0);
    UNROLL for (int k = 0; k < N; ++k) values[p].at[k] =
        T((W(values[p].at[k]) - moments.at[0]) * moments.at[1] * gains[k] + biases[k]);
    store(y + share.start + column, values[p]);
    if (factors && column == 0) factors[share.row] = moments.at[1];
  });
}

// With SAVED, `x` is normalised already, by `factors`. With FORK, `other_diff` is added to dx. Either target may be
// null. With LEARNS, each block leaves its sums for the bias and the gain in `partials`, as `sum_channels` does.
template <class T, int N, int LANES, int PACKS, bool CENTRES, bool SAVED, bool FORK, bool LEARNS>
__global__ void __launch_bounds__(256, sizeof(T) == 2 && N * PACKS <= 24 ? 2 : 1)
    normalise_rows_back(Index rows, Index width, double epsilon, const T* x, const Wide<T>* factors,
                        const Wide<T>* gain, const T* dy, const T* other_diff, T* dx, T* dx_again, Wide<T>* partials) {
  using W = Wide<T>;
  W sums[PACKS][N][2] = {};
  for (Index first = blockIdx.x * Index(256 / LANES); first < rows; first += gridDim.x * Index(256 / LANES)) {
    const Share<T, N, LANES, PACKS> share(first, rows, width);
    Pack<T, N> values[PACKS], diffs[PACKS], others[PACKS];
    share.fetch(values, x), share.fetch(diffs, dy);
    if (FORK) share.fetch(others, other_diff);
    Pack<W, 2> moments = {{0, SAVED && share.end ? factors[share.row] : 0}};
    if (!SAVED) moments = share.template moments<CENTRES>(values, epsilon);
    const auto normal = [&](int p, int k) {
      return SAVED ? W(values[p].at[k]) : (W(values[p].at[k]) - moments.at[0]) * moments.at[1];
    };
    W mean = 0, slope = 0;
    share.each_pack([&](int p, int column) {
      const Channelwise<W, N, true> gains(gain, column, 1);
      UNROLL for (int k = 0; k < N; ++k) {
        const W diff = diffs[p].at[k], product = diff * normal(p, k);
        mean += diff * gains[k], slope += product * gains[k];
        if (LEARNS) sums[p][k][0] += diff, sums[p][k][1] += product;
      }
    });
    mean = CENTRES ? row_sum<LANES>(mean) / share.width : 0, slope = row_sum<LANES>(slope) / share.width;
    share.each_pack([&](int p, int column) {
      const Channelwise<W, N, true> gains(gain, column, 1);
      UNROLL for (int k = 0; k < N; ++k) {
        const W own = (W(diffs[p].at[k]) * gains[k] - mean - normal(p, k) * slope) * moments.at[1];
        diffs[p].at[k] = T(FORK ? own + W(others[p].at[k]) : own);
      }
      if (dx) store(dx + share.start + column, diffs[p]);
      if (dx_again) store(dx_again + share.start + column, diffs[p]);
    });
  }
  if constexpr (LEARNS) {
    UNROLL for (int p = 0; p < PACKS; ++p) sum_lanes<2 * N>(sums[p][0], LANES, [&](int lane, int k, W sum) {
      const Index column = (p * LANES + lane) * N + k / 2;
      if (column < width) partials[(column * gridDim.x + blockIdx.x) * 2 + k % 2] = sum;
    });
  }
}
