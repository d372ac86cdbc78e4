// See ops.PointwiseLoss. Everything but x and its diff is wide. These read whole packs, and write them too: the few
// values past a blob's end belong to its padding.
#include "teams.cuh"

enum Term { SQUARE, ABSOLUTE, SMOOTH, LOGISTIC, HINGE, SQUARED_HINGE, LOG };

template <class W> struct Scored {
  W loss, slope;
};

// For the terms with labels, t is 1 at the label and 0 elsewhere.
template <Term TERM, class W> DEVICE Scored<W> score(W x, W t, W inside, W constant) {
  if constexpr (TERM == SQUARE) {
    return {(x - t) * (x - t) / 2, x - t};
  } else if constexpr (TERM == ABSOLUTE) {
    return {fabs(x - t), sign(x - t)};
  } else if constexpr (TERM == SMOOTH) {
    const W gap = (x - t) * inside, steep = gap * constant;
    const bool near = fabs(steep) < 1;
    return {near ? gap * steep / 2 : fabs(gap) - 1 / constant / 2, (near ? steep : sign(gap)) * inside};
  } else if constexpr (TERM == LOGISTIC) {
    const W weight = W(x >= 0) - t, small = exp(-fabs(x));
    return {(weight == 0 ? 0 : x * weight) + log1p(small), (x >= 0 ? 1 : small) / (1 + small) - t};
  } else if constexpr (TERM == LOG) {
    const W floored = x < constant ? constant : x;
    return {t ? -log(floored) : 0, t ? -1 / floored : 0};
  } else {
    const W side = 1 - 2 * t, margin = 1 + side * x < 0 ? 0 : 1 + side * x;
    return {TERM == HINGE ? margin : margin * margin, (TERM == HINGE ? sign(margin) : 2 * margin) * side};
  }
}

// `ignored` is NaN if no target is.
struct Constants {
  double constant, ignored;
};

template <class W> struct Targets {
  const W *values, *inside, *outside, *shares;
  double* fault;
  Index classes;  // or with shares, the values in an item
};

// The share of ones among each item's targets.
template <class W, int N, bool COLUMNS, Phase PHASE>
__global__ void __launch_bounds__(256)
    share_of_ones(const Walk walk, W* partials, double ignored, const W* targets, double* fault, W* shares) {
  using Own = Team<N, COLUMNS>;
  const Own team(walk);
  W sums[Own::SETS][2] = {};
  team.template total<PHASE>(sums, partials, [&](Index at) {
    const auto own = load<N>(targets + at);
    UNROLL for (int k = 0; k < N; ++k) if (trunc(own.at[k]) != W(ignored)) {
      if (own.at[k] != 0 && own.at[k] != 1) report(fault, own.at[k]);
      sums[k % Own::SETS][0] += own.at[k], sums[k % Own::SETS][1] += 1;
    }
  });
  UNROLL for (int k = 0; k < Own::SETS; ++k) if (PHASE != SUM && team.leads()) shares[team.set + k] =
      sums[k][0] / fmax(sums[k][1], W(1));
}

// take(k, its score, whether it counts) for each value of a pack.
template <Term TERM, class T, class Take>
DEVICE void score_pack(Index at, Index count, const Constants& constants, const Targets<Wide<T>>& targets, const T* x,
                       Take take) {
  using W = Wide<T>;
  constexpr int N = PER_PACK<W>;
  constexpr bool LABELLED = TERM >= HINGE;
  const auto values = load<N>(x + at);
  const Channelwise<W, N, true> dense(LABELLED ? nullptr : targets.values, at, 0);
  const Channelwise<W, N, true> inside(TERM == SMOOTH ? targets.inside : nullptr, at, 1);
  const Channelwise<W, N, true> outside(TERM == SMOOTH ? targets.outside : nullptr, at, 1);
  UNROLL for (int k = 0; k < N; ++k) {
    W t = dense[k], weight = outside[k];
    const bool counts = at + k < count && !(TERM == LOGISTIC && trunc(t) == W(constants.ignored));
    if (LABELLED && counts) {
      const Index item = quotient(at + k, targets.classes), own = at + k - item * targets.classes;
      const W label = targets.values[item];
      if (own == 0 && !(label >= 0 && label < targets.classes && label == floor(label))) report(targets.fault, label);
      t = label == W(own);
    }
    if (TERM == LOGISTIC && targets.shares && counts)
      weight = fabs(t - targets.shares[quotient(at + k, targets.classes)]);
    const auto own = score<TERM>(W(values.at[k]), t, inside[k], W(constants.constant));
    take(k, Scored<W>{own.loss * weight, own.slope * weight}, counts);
  }
}

// Each block's loss, and how many terms it counted.
template <class T, Term TERM>
__global__ void __launch_bounds__(256)
    pointwise_loss(Index count, const Constants constants, const Targets<Wide<T>> targets, const T* x, double* totals) {
  using W = Wide<T>;
  constexpr int N = PER_PACK<W>;
  double sums[2] = {};
  FOR_EACH(pack, (count + N - 1) / N) {
    W loss = 0, counted = 0;
    score_pack<TERM>(pack * N, count, constants, targets, x, [&](int, Scored<W> own, bool counts) {
      if (counts) loss += own.loss, counted += 1;
    });
    sums[0] += loss, sums[1] += counted;
  }
  team_sum<2>(sums, 255);
  if (threadIdx.x == 0) totals[2 * blockIdx.x] = sums[0], totals[2 * blockIdx.x + 1] = sums[1];
}

// One block. A `fixed_divisor` of 0 stands for the count. Either result may be null.
template <class W>
__global__ void divide_loss(const double* totals, Index blocks, double fixed_divisor, W* loss, W* divisor) {
  double sums[2] = {};
  for (Index block = threadIdx.x; block < blocks; block += 256)
    sums[0] += totals[2 * block], sums[1] += totals[2 * block + 1];
  team_sum<2>(sums, 255);
  const double used = fixed_divisor ? fixed_divisor : fmax(sums[1], 1.0);
  if (threadIdx.x == 0 && loss) *loss = sums[0] / used;
  if (threadIdx.x == 0 && divisor) *divisor = used;
}

// Either diff may be null.
template <class T, Term TERM>
__global__ void pointwise_loss_backward(Index packs, Index count, const Constants constants,
                                        const Targets<Wide<T>> targets, const T* x, const Wide<T>* loss_weight,
                                        double fixed_divisor, const Wide<T>* divisor, T* dx, Wide<T>* of_targets) {
  using W = Wide<T>;
  constexpr int N = PER_PACK<W>;
  const W share = *loss_weight / (divisor ? *divisor : W(fixed_divisor));
  FOR_EACH(pack, packs) {
    Pack<T, N> diffs;
    Pack<W, N> opposites;
    score_pack<TERM>(pack * N, count, constants, targets, x, [&](int k, Scored<W> own, bool counts) {
      const W diff = counts ? own.slope * share : 0;
      diffs.at[k] = T(diff), opposites.at[k] = -diff;
    });
    if (dx) store(dx + pack * N, diffs);
    if (of_targets) store(of_targets + pack * N, opposites);
  }
}
