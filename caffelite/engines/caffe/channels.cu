#include "channels.cuh"

// `y` may be `x`.
template <class T, int N, bool ROWS, bool ADD, Rectifier ACT>
__global__ void apply_epilogue(Index packs, Index channels, Index inner, const Coefficients<Wide<T>> coefficients,
                               double slope, const T* x, const T* addend, T* y, Index gap) {
  using W = Wide<T>;
  using Own = Epilogue<W, N, ROWS, ACT>;
  each_pack<N, ROWS>(
      packs, channels, inner, [&](Index c) { return Own(coefficients, c, slope); },
      [&](const Own& own, Index at, Index row) {
        auto values = load<N>(x + at), more = ADD ? load<N>(addend + at) : values;
        UNROLL for (int k = 0; k < N; ++k) values.at[k] =
            T(own.activate(own.affine(values.at[k], k) + (ADD ? W(more.at[k]) : W(-0.0)), k));
        store(y + at + row * gap, values);
      });
}

template <class T, int N, bool ROWS>
__global__ void prelu_backward(Index packs, Index channels, Index inner, const T* x, const T* dy, const Wide<T>* slopes,
                               T* dx) {
  using W = Wide<T>;
  using Own = Channelwise<W, N, ROWS>;
  each_pack<N, ROWS>(
      packs, channels, inner, [&](Index c) { return Own(slopes, c, 0); },
      [&](const Own& own, Index at, Index) {
        auto values = load<N>(x + at), diffs = load<N>(dy + at);
        UNROLL for (int k = 0; k < N; ++k) diffs.at[k] = T(W(diffs.at[k]) * (W(values.at[k]) > 0 ? 1 : own[k]));
        store(dx + at, diffs);
      });
}

// The two sums of a channel. MOMENTS are taken about the channel's first value, which keeps the variance accurate
// when the mean is large.
enum Sums {
  MOMENTS,           // of a - first and its square
  PRODUCTS,          // of a and a * b
  NEGATIVE_PRODUCTS  // of a and a * min(b, 0)
};

template <class T, int N, bool ROWS, Sums SUMS>
__global__ void channel_sums(const Summing s, const T* a, const T* b, Wide<T>* partials) {
  using W = Wide<T>;
  constexpr int OWN = ROWS ? N : 1;
  sum_channels<N, ROWS>(
      s, partials, [&](Index c) { return load<OWN>(a + c * s.inner); },
      [&](const Pack<T, OWN>& first, Index at, Index, auto& sums) {
        const auto as = load<N>(a + at), bs = SUMS == MOMENTS ? as : load<N>(b + at);
        UNROLL for (int k = 0; k < N; ++k) {
          const W u = W(as.at[k]) - (SUMS == MOMENTS ? W(first.at[k % OWN]) : 0), v = bs.at[k];
          sums[k % OWN][0] += u;
          sums[k % OWN][1] += u * (SUMS == MOMENTS ? u : SUMS == PRODUCTS || !(v > 0) ? v : W(0));
        }
      });
}

// g = (dy + more) * the activation's slope, with the sums of g and g * (x - centre). The slope comes from y if there
// is one, and otherwise from x. g is written unless `masked` is null. The gap is in y and dy.
template <class T, int N, bool ROWS, Rectifier ACT, bool X, bool Y, bool MORE>
__global__ void mask_and_sum(const Summing s, const Coefficients<Wide<T>> coefficients, double slope, const T* x,
                             const T* y, const T* dy, Index gap, const T* more, T* masked, Wide<T>* partials) {
  using W = Wide<T>;
  using Own = Epilogue<W, N, ROWS, ACT>;
  sum_channels<N, ROWS>(
      s, partials, [&](Index c) { return Own(coefficients, c, slope); },
      [&](const Own& own, Index at, Index row, auto& sums) {
        auto diffs = load<N>(dy + at + row * gap);
        const auto xs = X ? load<N>(x + at) : diffs, ys = Y ? load<N>(y + at + row * gap) : diffs;
        const auto others = MORE ? load<N>(more + at) : diffs;
        UNROLL for (int k = 0; k < N; ++k) {
          const W diff = MORE ? W(diffs.at[k]) + W(others.at[k]) : W(diffs.at[k]);
          const W g = diff * own.slope(Y ? W(ys.at[k]) : own.affine(xs.at[k], k), k);
          sums[k % own.centre.OWN][0] += g;
          if (X) sums[k % own.centre.OWN][1] += g * (W(xs.at[k]) - own.centre[k]);
          diffs.at[k] = T(g);
        }
        if (masked) store(masked + at, diffs);
      });
}

// A warp for each channel. Either target may be null.
template <class W> __global__ void add_totals(Index threads, Index splits, const W* partials, W* first, W* second) {
  FOR_EACH(thread, threads) {
    const auto totals = channel_totals(partials, thread / 32, splits);
    if (thread % 32 == 0 && first) first[thread / 32] += totals.at[0];
    if (thread % 32 == 0 && second) second[thread / 32] += totals.at[1];
  }
}
