#include "../caffe/channels.cuh"

// Over the LANES threads of a row, which are a warp or the whole block. It is a barrier too.
template <int LANES, class W, class Combine> DEVICE W across(W value, Combine combine) {
  __syncwarp();
  UNROLL for (int d = 16; d; d /= 2) value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, d));
  if constexpr (LANES > 32) {
    __shared__ W of_warps[LANES / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[threadIdx.x % (LANES / 32)];
    UNROLL for (int d = LANES / 64; d; d /= 2) value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, d));
  }
  return value;
}

DEVICE float power(float x) { return __expf(x); }
DEVICE double power(double x) { return exp(x); }

struct Targets {
  double ignored, smoothing, mean_weight;
};

// Gives each row of logits a pair in `losses`: its loss, and whether it counts. With GRADIENT that of the loss replaces
// the logits, whose second reading comes from the cache. Rows are `pitch` apart, a whole number of packs.
template <class T, int LANES, bool BIASED, bool SMOOTHS, bool GRADIENT>
__global__ void __launch_bounds__(LANES > 32 ? LANES : 256)
    score_rows(Index rows, Index class_count, Index pitch, const Targets targets, const Wide<T>* labels,
               const Wide<T>* class_weights, const Wide<T>* bias, T* logits, double* losses, double* fault) {
  using W = Wide<T>;
  constexpr int N = PER_PACK<T>;
  const Index row = (blockIdx.x * Index(blockDim.x) + threadIdx.x) / LANES;
  if (row >= rows) return;
  T* own = logits + row * pitch;
  const int classes = class_count, lane = threadIdx.x % LANES;
  const auto plus = [](W a, W b) { return a + b; };
  // The loads go first, four at a time, so that they overlap.
  const auto each_pack = [&](auto body) {
    for (int start = lane * N; start < classes; start += 4 * LANES * N) {
      Pack<T, N> stored[4];
      UNROLL for (int p = 0; p < 4; ++p) if (const int first = start + p * LANES * N; first < classes) stored[p] =
          load<N>(own + first);
      UNROLL for (int p = 0; p < 4; ++p) if (const int first = start + p * LANES * N; first < classes) {
        const Channelwise<W, N, true> biases(BIASED ? bias : nullptr, first, W(-0.0));
        W x[N];
        UNROLL for (int k = 0; k < N; ++k) x[k] = W(stored[p].at[k]) + biases[k];
        if (first + N > classes) UNROLL for (int k = 0; k < N; ++k) x[k] = first + k < classes ? x[k] : -infinity<W>();
        body(first, x);
      }
    }
  };

  const W value = labels[row];
  const bool valid = value >= 0 && value < classes && value == floor(value), ignored = value == W(targets.ignored);
  if (!valid && !ignored && lane == 0) report(fault, value);
  const bool counted = valid && !ignored;
  const int label = counted ? int(value) : 0;
  const W at_label = W(own[label]) + (BIASED ? bias[label] : W(0));

  W max = lowest<W>(), sum = 0;
  each_pack([&](int, const W* x) {
    const W before = max;
    UNROLL for (int k = 0; k < N; ++k) max = fmax(max, x[k]);
    sum *= power(before - max);
    UNROLL for (int k = 0; k < N; ++k) sum += power(x[k] - max);
  });
  const W largest = across<LANES>(max, [](W a, W b) { return fmax(a, b); });
  sum = across<LANES>(sum * power(max - largest), plus);

  const auto weight = [&](int c) { return class_weights ? class_weights[c] : W(1); };
  const W on_label = W(1 - targets.smoothing) * weight(label), on_each = targets.smoothing / classes;
  const W factor = (on_label + W(targets.smoothing * targets.mean_weight)) / sum, log_sum = log(sum);
  const auto term = [&](W target, W x) { return target == 0 ? W(0) : target * (log_sum - (x - largest)); };
  W spread = 0;
  if (GRADIENT || SMOOTHS)
    each_pack([&](int first, const W* x) {
      Pack<T, N> slopes;
      UNROLL for (int k = 0; k < N; ++k) {
        const W target = SMOOTHS && first + k < classes ? on_each * weight(first + k) : W(0);
        if (SMOOTHS) spread += term(target, x[k]);
        slopes.at[k] = T(power(x[k] - largest) * factor - target - (label - first == k ? on_label : W(0)));
      }
      if (GRADIENT) store<true>(own + first, counted ? slopes : Pack<T, N>{});
    });
  const W loss = term(on_label, at_label) + (SMOOTHS ? across<LANES>(spread, plus) : W(0));
  if (lane == 0) store(losses + 2 * row, Pack<double, 2>{{counted ? loss : 0.0, double(counted)}});
}

// One block of 1024. A `fixed_divisor` of 0 stands for the number of rows that count.
template <class W>
__global__ void total_loss(const double* losses, Index rows, double fixed_divisor, W* loss, W* divisor) {
  double sums[2] = {};
  FOR_EACH(row, rows) sums[0] += losses[2 * row], sums[1] += losses[2 * row + 1];
  for (double& sum : sums) sum = across<1024>(sum, [](double a, double b) { return a + b; });
  const double used = fixed_divisor ? fixed_divisor : fmax(sums[1], 1.0);
  if (threadIdx.x == 0) *loss = sums[0] / used, *divisor = used;
}

// A gradient that was saved before its loss weight and divisor were known.
template <class T, bool ADD>
__global__ void scale_saved(Index packs, const Wide<T>* loss_weight, const Wide<T>* divisor, const T* saved, T* diff) {
  const Wide<T> factor = *loss_weight / fmax(*divisor, Wide<T>(1));
  constexpr int N = PER_PACK<T>;
  FOR_EACH(pack, packs) {
    auto values = load<N>(saved + pack * N), before = load<N>(diff + pack * N);
    UNROLL for (int k = 0; k < N; ++k) values.at[k] =
        T(factor * Wide<T>(values.at[k]) + (ADD ? Wide<T>(before.at[k]) : 0));
    store(diff + pack * N, values);
  }
}
