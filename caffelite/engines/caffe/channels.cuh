// Walking over (outer, channels, inner) with parameters for each channel, N values at a time. In ROWS (inner is
// 1, as for channels-last data) a pack holds N channels; otherwise it holds N values of one channel.
// Only in ROWS may an array have a `gap` after each row, as a part of a Concat has.
#include "../../devices/common.cuh"

// A pack's values of one parameter, or a default if the array is null.
template <class W, int N, bool ROWS> struct Channelwise {
  static constexpr int OWN = ROWS ? N : 1, PIECE = OWN < PER_PACK<W> ? OWN : PER_PACK<W>;
  W values[OWN];

  DEVICE Channelwise(const W* array, Index channel, W otherwise) {
    UNROLL for (int first = 0; first < OWN; first += PIECE) {
      Pack<W, PIECE> piece;
      if (array) piece = load<PIECE>(array + channel + first);
      UNROLL for (int k = 0; k < PIECE; ++k) values[first + k] = array ? piece.at[k] : otherwise;
    }
  }
  DEVICE W operator[](int k) const { return values[k % OWN]; }
};

// What follows a convolution: z = (x - centre) * factor * scale + bias, and a ReLU of some kind. Any may be null.
template <class W> struct Coefficients {
  const W *centre, *factor, *scale, *bias, *slopes;
};

enum Rectifier { LINEAR, RELU, RELU6, PRELU };

template <class W, int N, bool ROWS, Rectifier ACT> struct Epilogue {
  Channelwise<W, N, ROWS> centre, factor, bias, slopes;

  DEVICE Epilogue(const Coefficients<W>& c, Index channel, W slope)
      : centre(c.centre, channel, 0),
        factor(c.factor, channel, 1),
        bias(c.bias, channel, 0),
        slopes(ACT == PRELU ? c.slopes : nullptr, channel, slope) {
    const Channelwise<W, N, ROWS> scale(c.scale, channel, 1);
    UNROLL for (int k = 0; k < scale.OWN; ++k) factor.values[k] *= scale[k];
  }
  DEVICE W affine(W x, int k) const { return fma(x - centre[k], factor[k], bias[k]); }
  DEVICE W activate(W z, int k) const {
    return ACT != LINEAR && z < 0 ? (slopes[k] == 0 ? W(0) : slopes[k] * z) : ACT == RELU6 && z > 6 ? W(6) : z;
  }
  // From the activation's input or its output.
  DEVICE W slope(W z, int k) const { return ACT == LINEAR ? 1 : z > 0 ? W(ACT != RELU6 || z < 6) : slopes[k]; }
};

// body(setup(channel), position, row) for every pack. In ROWS a thread keeps its channels, so it sets up once.
template <int N, bool ROWS, class Setup, class Body>
DEVICE void each_pack(Index packs, Index channels, Index inner, Setup setup, Body body) {
  const Index threads = gridDim.x * Index(blockDim.x), first = blockIdx.x * Index(blockDim.x) + threadIdx.x;
  if (ROWS) {
    const Index across = channels / N, step = threads - remainder(threads, across);
    if (first >= step) return;
    const auto own = setup(remainder(first, across) * N);
    const Index rows_a_step = quotient(step, across);
    for (Index pack = first, row = quotient(first, across); pack < packs; pack += step, row += rows_a_step)
      body(own, pack * N, row);
  } else {
    FOR_EACH(pack, packs) body(setup(remainder(quotient(pack * N, inner), channels)), pack * N, 0);
  }
}

// Adds up COUNT values of each thread over the threads of one lane; thread t is in lane t % lanes. 256 threads.
template <int COUNT, class W, class Put> DEVICE void sum_lanes(const W* own, int lanes, Put put) {
  __shared__ W of_thread[COUNT][257];
  __syncthreads();
  UNROLL for (int k = 0; k < COUNT; ++k) of_thread[k][threadIdx.x] = own[k];
  int rows = 256 / lanes;
  for (; rows > 16; rows = (rows + 1) / 2) {
    __syncthreads();
    const int kept = (rows + 1) / 2;
    UNROLL for (int k = 0; k < COUNT; ++k) if (threadIdx.x < (rows - kept) * lanes) of_thread[k][threadIdx.x] +=
        of_thread[k][threadIdx.x + kept * lanes];
  }
  __syncthreads();
  for (int at = threadIdx.x; at < lanes * COUNT; at += 256) {
    W sum = 0;
    for (int row = 0; row < rows; ++row) sum += of_thread[at % COUNT][row * lanes + at / COUNT];
    put(at / COUNT, at % COUNT, sum);
  }
}

struct Summing {
  Index outer, channels, inner, lanes, splits;
};

// Two sums for each channel and split: terms(setup(channel), position, row, sums) adds a pack's. Block (split, tile)
// covers `lanes` packs of channels in ROWS, and otherwise one channel. It starts at the end, which the layer before
// has left in the L2 cache, and leaves the start there for the kernel after.
template <int N, bool ROWS, class W, class Setup, class Terms>
DEVICE void sum_channels(const Summing& s, W* partials, Setup setup, Terms terms) {
  constexpr int OWN = ROWS ? N : 1;
  const int lanes = s.lanes, down = 256 / lanes, row = threadIdx.x / lanes, tiles = gridDim.x / int(s.splits);
  const Index split = blockIdx.x / tiles, first = Index(blockIdx.x % tiles) * lanes * OWN;
  const Index channel = first + threadIdx.x % lanes * OWN, per_image = ROWS ? 1 : s.inner / N;
  W sums[OWN][2] = {};
  if (channel < s.channels && row < down) {
    const auto own = setup(channel);
#pragma unroll 4
    for (Index step = s.outer * per_image - 1 - split * down - row; step >= 0; step -= s.splits * down) {
      const Index image = ROWS ? step : quotient(step, per_image);
      const Index at = (image * s.channels + channel) * (ROWS ? 1 : s.inner) + (step - image * per_image) * N;
      terms(own, at, ROWS ? step : 0, sums);
    }
  }
  sum_lanes<2 * OWN>(sums[0], lanes, [&](int lane, int k, W sum) {
    const Index c = first + lane * OWN + k / 2;
    if (c < s.channels) partials[(c * s.splits + split) * 2 + k % 2] = sum;
  });
}

// One warp adds up a channel's partial sums, in double and in a fixed order.
template <class W> DEVICE Pack<double, 2> channel_totals(const W* partials, Index channel, Index splits) {
  double first = 0, second = 0;
#pragma unroll 4
  for (Index split = threadIdx.x % 32; split < splits; split += 32) {
    const auto pair = load<2>(partials + (channel * splits + split) * 2);
    first += pair.at[0], second += pair.at[1];
  }
  return {{warp_sum(first), warp_sum(second)}};
}
