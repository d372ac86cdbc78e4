// Functions of one value, one after another in registers. The names are those of ops.Function.
#include "../../devices/common.cuh"

enum Name {
  ReLU,
  ReLU6,
  TanH,
  Sigmoid,
  Affine,
  Square,
  Power,
  AbsVal,
  BNLL,
  Clip,
  ELU,
  Exp,
  Log,
  Swish,
  Mish,
  GELU,
  TanhGELU,
  Threshold
};

template <class W> struct Point {
  W value, slope;
};

template <class W> DEVICE W sigmoid(W x) { return 1 / (1 + exp(-x)); }

// With the full exp and division, arithmetic and not memory would set a 16-bit GELU's speed.
DEVICE float quick_sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE double quick_sigmoid(double x) { return sigmoid(x); }

template <Name NAME, class W> DEVICE Point<W> evaluate(W x, const W* constants) {
  const W a = constants[0], b = constants[1], c = constants[2], inner = a * x + b;
  if constexpr (NAME == ReLU || NAME == ReLU6) {
    const bool capped = NAME == ReLU6 && x >= 6;
    return {x < 0 ? (a == 0 ? W(0) : a * x) : capped ? W(6) : x, x > 0 ? W(!capped) : a};
  } else if constexpr (NAME == TanH) {
    const W y = tanh(x);
    return {y, 1 - y * y};
  } else if constexpr (NAME == Sigmoid) {
    const W y = sigmoid(x);
    return {y, y * (1 - y)};
  } else if constexpr (NAME == Affine) {
    return {inner, a};
  } else if constexpr (NAME == Square) {
    return {inner * inner, 2 * a * inner};
  } else if constexpr (NAME == Power) {
    return {pow(inner, c), a * c == 0 ? W(0) : a * c * pow(inner, c - 1)};
  } else if constexpr (NAME == AbsVal) {
    return {fabs(x), x > 0 ? W(1) : x < 0 ? W(-1) : x};
  } else if constexpr (NAME == BNLL) {
    return {fmax(x, W(0)) + log1p(exp(-fabs(x))), sigmoid(x)};
  } else if constexpr (NAME == Clip) {
    return {x < a ? a : x > b ? b : x, W(x >= a && x <= b)};
  } else if constexpr (NAME == ELU) {
    return {x > 0 ? x : a * expm1(x), x > 0 ? W(1) : a * exp(x)};
  } else if constexpr (NAME == Exp) {
    return {exp(inner), a * exp(inner)};
  } else if constexpr (NAME == Log) {
    return {c * log(inner), a * c / inner};
  } else if constexpr (NAME == Swish) {
    const W gate = sigmoid(a * x);
    return {x * gate, gate * (1 + a * x * (1 - gate))};
  } else if constexpr (NAME == Mish) {
    const W power = exp(fmin(x, W(20))), grown = power * (power + 2), gate = grown / (grown + 2);
    return {x * gate, gate + x * (1 - gate * gate) * power / (1 + power)};
  } else if constexpr (NAME == GELU) {
    const W share = W(0.5) + W(0.5) * erf(x * W(0.7071067811865476));
    return {x * share, share + x * exp(W(-0.5) * x * x) * W(0.3989422804014327)};
  } else if constexpr (NAME == TanhGELU) {
    constexpr W LINEAR = 1.5957691216057308, CUBIC = 1.5957691216057308 * 0.044715;
    const W square = fmin(x * x, W(1600)), share = quick_sigmoid(x * (LINEAR + CUBIC * square));
    return {x * share, share + x * share * (1 - share) * (LINEAR + 3 * CUBIC * square)};
  } else {
    static_assert(NAME == Threshold);
    return {W(x > a), 0};
  }
}

template <class W, int COUNT> struct Constants {
  W of[COUNT][3];
};

// Writes y, or with BACK dy times the slope, which it finds by evaluating the functions again. `to` may be either
// input. This runs over whole packs: the few values past a blob's end belong to its padding.
template <class T, bool GATED, bool BACK, Name... NAMES>
__global__ void compose(Index packs, const Constants<Wide<T>, sizeof...(NAMES)> constants, const T* x, const T* dy,
                        T* to) {
  using W = Wide<T>;
  constexpr int N = PER_PACK<T>;
  FOR_EACH(pack, packs) {
    auto values = load<N>(x + pack * N);
    const auto diffs = BACK ? load<N>(dy + pack * N) : values;
    UNROLL for (int k = 0; k < N; ++k) {
      const W input = values.at[k];
      Point<W> point = {input, 1};
      const auto then = [&](Point<W> next) { point = {next.value, point.slope * next.slope}; };
      int step = 0;
      (then(evaluate<NAMES>(point.value, constants.of[step++])), ...);
      if (GATED) point = {input * point.value, point.value + input * point.slope};
      values.at[k] = T(BACK ? W(diffs.at[k]) * point.slope : point.value);
    }
    store(to + pack * N, values);
  }
}
