// A solver's step on the GPU. The structs mirror `Rates` and `Status` in ops/updates.py.
#include "../../devices/common.cuh"

enum Rule { SGD, Nesterov, AdaGrad, RMSProp, AdaDelta, Adam, AdamW };

struct Rates {
  double rate, momentum, second_momentum, delta, decay, clip, share, trust, trust_caps;
};

struct Status {
  double halted, scanning, culprit, loss, losses, loss_scale, clean_steps, factor, skips;
};

// No page of an arena holds two parameters. `count` is 0 for a page that is left alone.
template <class T, class Narrow> struct Page {
  T* weights;
  Narrow* copy;  // null unless the layers read the weights narrow and in this order
  double lr_mult, decay_mult;
  Index count;
};

constexpr int CLEAN_STEPS_TO_GROW = 1000;
constexpr double LARGEST_LOSS_SCALE = 16777216;

DEVICE double block_sum(double value) {
  __shared__ double of_warps[32];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : 0.0);
}

// Launch arguments reach the GPU with no copy to wait for.
template <class> __global__ void set_rates(const Rates rates, Rates* stored) { *stored = rates; }

template <class T> __global__ void sum_squares(Index packs, const T* values, double* partials) {
  constexpr int N = PER_PACK<T>;
  double sum = 0;
  FOR_EACH(pack, packs) {
    const auto loaded = load<N>(values + pack * N);
    UNROLL for (int k = 0; k < N; ++k) sum += double(loaded.at[k]) * loaded.at[k];
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// One block. With SCALED, gradients that overflowed skip the step and halve the loss scale.
template <bool SCALED>
__global__ void gradient_factor(Index count, const double* partials, const Rates* rates, Status* status) {
  double sum = 0;
  FOR_EACH(at, count) sum += partials[at];
  sum = block_sum(sum);
  if (threadIdx.x) return;
  const double scale = SCALED ? status->loss_scale : 1, norm = sqrt(sum) / scale;
  status->factor = (rates->clip >= 0 && norm > rates->clip ? rates->clip / norm : 1) / scale;
  status->skips = SCALED && !isfinite(norm);
  if (!SCALED || status->halted) return;
  if (status->skips)
    status->loss_scale = max(scale / 2, 1.0), status->clean_steps = 0;
  else if (++status->clean_steps >= CLEAN_STEPS_TO_GROW)
    status->loss_scale = min(scale * 2, LARGEST_LOSS_SCALE), status->clean_steps = 0;
}

// The loss scale is a power of two, so undoing it is exact.
template <class T, bool UNDO> __global__ void scale_loss_weights(Index count, const Status* status, T* weights) {
  FOR_EACH(at, count) weights[at] *= UNDO ? 1 / status->loss_scale : status->loss_scale;
}

// For LARC: a warp to each page. `squares` gets the sum for its weights, and then that for its diffs.
template <class T, class Narrow, int PAGE>
__global__ void page_squares(Index threads, const Page<T, Narrow>* pages, const T* diffs, double* squares) {
  FOR_EACH(thread, threads) {
    const Index number = thread / 32;
    const Page<T, Narrow> page = pages[number];
    double of_weights = 0, of_diffs = 0;
    for (Index at = thread % 32; at < PAGE && at < page.count; at += 32) {
      const double weight = page.weights[at], diff = diffs[number * PAGE + at];
      of_weights += weight * weight, of_diffs += diff * diff;
    }
    of_weights = warp_sum(of_weights), of_diffs = warp_sum(of_diffs);
    if (thread % 32 == 0) squares[2 * number] = of_weights, squares[2 * number + 1] = of_diffs;
  }
}

// A block to each parameter, which gives its rate to each of its pages. As `larc_rate` in solvers/rules.py.
template <class T, class Narrow, int PAGE, bool MEASURED>
__global__ void larc_rates(const Index* first_pages, const Rates* rates, const Status* status,
                           const Page<T, Narrow>* pages, const double* squares, double* page_rates) {
  const Index first = first_pages[blockIdx.x], end = first + (pages[first].count + PAGE - 1) / PAGE;
  double of_weights = 0, of_diffs = 0;
  for (Index at = first + threadIdx.x; at < end; at += blockDim.x)
    of_weights += squares[2 * at], of_diffs += squares[2 * at + 1];
  const double size = sqrt(block_sum(of_weights));
  __syncthreads();  // the second sum reuses the first's shared memory
  const double slope = sqrt(block_sum(of_diffs)) * rates->share * (MEASURED ? status->factor : 1);
  const double lr_mult = pages[first].lr_mult;
  const double local = lr_mult <= 0 ? lr_mult : size > 0 && slope > 0 ? rates->trust * size / slope : 1;
  const double rate = rates->trust_caps ? min(rates->rate, local) : rates->rate * local;
  for (Index at = first + threadIdx.x; at < end; at += blockDim.x) page_rates[at] = rate;
}

// `page_rates` is null without LARC.
template <class T, class Narrow, int PAGE, Rule RULE, bool L1, bool MEASURED>
__global__ void update(Index packs, const Rates* rates, const Status* status, const Page<T, Narrow>* pages,
                       const double* page_rates, T* diffs, T* first, T* second) {
  constexpr int N = PER_PACK<T>;
  constexpr bool TWO = RULE == AdaDelta || RULE == Adam || RULE == AdamW;
  if (status->halted || (MEASURED && status->skips)) return;
  const T factor = rates->share * (MEASURED ? status->factor : 1), delta = rates->delta;
  const T keep = rates->momentum, take = 1 - rates->momentum;
  const T keep2 = rates->second_momentum, take2 = 1 - rates->second_momentum;
  FOR_EACH(pack, packs) {
    const Index at = pack * N;
    const Page<T, Narrow> page = pages[at / PAGE];
    if (at % PAGE >= page.count) continue;
    const T rate = page_rates ? page_rates[at / PAGE] : rates->rate * page.lr_mult;
    const T decay = rates->decay * page.decay_mult;
    auto weights = load<N>(page.weights + at % PAGE), steps = load<N>(diffs + at), firsts = load<N>(first + at);
    auto seconds = TWO ? load<N>(second + at) : firsts;
    UNROLL for (int k = 0; k < N; ++k) {
      T &w = weights.at[k], &step = steps.at[k], &h = firsts.at[k], &h2 = seconds.at[k];
      const T pulled = L1 ? T((w > 0) - (w < 0)) : w, before = h;
      const T g = RULE == AdamW ? step * factor : step * factor + decay * pulled;
      if (RULE == SGD || RULE == Nesterov) {
        h = keep * h + rate * g;
        step = RULE == SGD ? h : (1 + keep) * h - keep * before;
      } else if (RULE == AdaDelta) {
        h = keep * h + take * g * g;
        step = g * sqrt((h2 + delta) / (h + delta));
        h2 = keep * h2 + take * step * step;
        step *= rate;
      } else if (RULE == Adam || RULE == AdamW) {
        h = keep * h + take * g;
        h2 = keep2 * h2 + take2 * g * g;
        step = rate * h / (sqrt(h2) + delta);
        if (RULE == AdamW) step += rate * decay * pulled;
      } else {
        h = RULE == AdaGrad ? h + g * g : keep2 * h + take2 * g * g;
        step = rate * g / (sqrt(h) + delta);
      }
      w -= step;
    }
    store(page.weights + at % PAGE, weights);
    Pack<Narrow, N> narrow;
    UNROLL for (int k = 0; k < N; ++k) narrow.at[k] = Narrow(weights.at[k]);
    if (page.copy) store(page.copy + at % PAGE, narrow);
    store(diffs + at, steps);
    store(first + at, firsts);
    if (TWO) store(second + at, seconds);
  }
}

// One block. The LAST top of a pass puts the sum in the ring of recent losses, and halts the run if it is not finite.
template <class T, bool FIRST, bool LAST>
__global__ void record_loss(Index count, const T* values, double weight, Status* status, double* ring, Index slots,
                            double* fault) {
  double sum = 0;
  FOR_EACH(at, count) sum += values[at];
  sum = block_sum(sum);
  if (threadIdx.x) return;
  status->scanning = 0;
  if (status->halted) return;
  status->loss = (FIRST ? 0 : status->loss) + weight * sum;
  if (!LAST) return;
  if (isfinite(status->loss)) {
    ring[Index(status->losses++) % slots] = status->loss;
  } else {
    status->halted = status->scanning = 1;
    status->culprit = infinity<double>();
    report(fault, status->loss);
  }
}

// A number is not finite if all its exponent bits are set.
struct Suspect {
  const char* values;
  Index count, width, gap, size, exponent, layer;
};

// Does nothing unless this very pass halted the run. Doubles that are not negative order as their bits do.
template <class> __global__ void find_culprit(Index count, const Suspect* suspects, Status* status) {
  for (Index next = 0; status->scanning && next < count; ++next) {
    const Suspect suspect = suspects[next];
    bool found = false;
    FOR_EACH(at, suspect.count) {
      const Index place = at + quotient(at, suspect.width) * suspect.gap;
      const auto highest = *reinterpret_cast<const unsigned short*>(suspect.values + (place + 1) * suspect.size - 2);
      found |= (highest & suspect.exponent) == suspect.exponent;
    }
    if (found) atomicMin(reinterpret_cast<Index*>(&status->culprit), __double_as_longlong(suspect.layer));
  }
}
