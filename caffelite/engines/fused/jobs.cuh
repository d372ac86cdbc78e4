// The members of the softmax family, as jobs for the traversals in reduction.cu.
//
// A job sees one distribution at a time: `begin`, `add` for each item, `finish` with the merged summary, and then
// `output` for each item if it WRITES. Items past a distribution's ends hold `padding()` and 0.

// The same fields, in the same order, as _ARGUMENTS in reduction.py.
struct Arguments {
  const void *first, *second;
  void* output;
  const void *labels, *class_weights, *loss_weight, *divisor;
  double *block_losses, *fault;
  unsigned long long* mailboxes;
  void* nodes;
  unsigned* counters;
  Index outer, channels, inner, parts, tiles, span, alignment, prefetch, strips, width, lanes, step, lag;
  double ignored, smoothing;
};

template <class W> struct Item {
  W first, second;
  int channel;
};

template <class Stored, bool LOG> struct SoftmaxForward {
  using T = Stored;
  using W = Wide<T>;
  using Found = Summary<W, true, 2>;
  static constexpr int INPUTS = 1;
  static constexpr bool WRITES = true;
  W max, normaliser;

  static DEVICE W padding() { return -infinity<W>(); }
  DEVICE void begin(const Arguments&, Index) {}
  DEVICE void add(Found& found, Item<W> x) const { found.field[1] += exponential(x.first - found.field[0]); }
  DEVICE void finish(Found found) {
    max = found.field[0];
    normaliser = LOG ? log(found.field[1]) : 1 / found.field[1];
  }
  DEVICE W output(Item<W> x) const {
    return LOG ? x.first - max - normaliser : exponential(x.first - max) * normaliser;
  }
};

// Its inputs are y and dy.
template <class Stored, bool LOG> struct SoftmaxBackward {
  using T = Stored;
  using W = Wide<T>;
  using Found = Summary<W, false, 1>;
  static constexpr int INPUTS = 2;
  static constexpr bool WRITES = true;
  W total;

  static DEVICE W padding() { return 0; }
  DEVICE void begin(const Arguments&, Index) {}
  DEVICE void add(Found& found, Item<W> y) const { found.field[0] += LOG ? y.second : y.first * y.second; }
  DEVICE void finish(Found found) { total = found.field[0]; }
  DEVICE W output(Item<W> y) const {
    return LOG ? y.second - exponential(y.first) * total : y.first * (y.second - total);
  }
};

enum Targets { LABELS, SMOOTHED_LABELS, DENSE, DIVERGENCE };
enum Result { LOSS, INPUT_GRADIENT, TARGET_GRADIENT };

// -sum(t * log p). The gradients find the softmax again: that is free beside the memory traffic, and saving
// statistics would not be for distributions of two or ten classes.
template <class Stored, Targets TARGETS, bool FROM_LOGITS, Result RESULT> struct CrossEntropy {
  using T = Stored;
  using W = Wide<T>;
  static constexpr bool LABELLED = TARGETS == LABELS || TARGETS == SMOOTHED_LABELS;
  static constexpr bool SUMS_TARGETS = TARGETS != LABELS && RESULT != TARGET_GRADIENT;
  static constexpr bool GATHERS = TARGETS == LABELS && !FROM_LOGITS;
  static constexpr int INPUTS = LABELLED ? 1 : 2;
  static constexpr bool WRITES = RESULT != LOSS;
  using Found = Summary<W, FROM_LOGITS, FROM_LOGITS ? (WRITES ? 2 + SUMS_TARGETS : 4) : !WRITES && !GATHERS>;

  const W* class_weights;
  int label, classes;
  bool counted;
  W on_label, on_every_class, factor, max, log_sum, mass_over_sum, loss;

  static DEVICE W padding() { return -infinity<W>(); }

  DEVICE void begin(const Arguments& given, Index distribution) {
    counted = true;
    if (WRITES)
      factor = given.loss_weight
                   ? *static_cast<const W*>(given.loss_weight) / fmax(*static_cast<const W*>(given.divisor), W(1))
                   : W(1);
    if constexpr (LABELLED) {
      const W value = static_cast<const W*>(given.labels)[distribution];
      classes = int(given.channels);
      label = int(value);
      counted = value != W(given.ignored);
      if (counted && !(W(label) == value && label >= 0 && label < classes)) {
        if (RESULT == LOSS) report(given.fault, value);
        counted = false;
      }
      if (!counted) label = 0;
      class_weights = static_cast<const W*>(given.class_weights);
      on_label = (1 - W(given.smoothing)) * (class_weights ? class_weights[label] : W(1));
      on_every_class = W(given.smoothing) / classes;
      if (GATHERS && !WRITES) {
        const Index at = (distribution / given.inner * classes + label) * given.inner + distribution % given.inner;
        loss = on_label == 0 ? W(0) : -on_label * W(static_cast<const T*>(given.first)[at]);
      }
    }
  }

  DEVICE W target(Item<W> x) const {
    if (TARGETS == DENSE) return x.second;
    if (TARGETS == DIVERGENCE) return x.second <= 0 ? W(0) : x.second;
    W t = x.channel == label ? on_label : W(0);
    if (TARGETS == SMOOTHED_LABELS && unsigned(x.channel) < unsigned(classes))
      t += on_every_class * (class_weights ? class_weights[x.channel] : W(1));
    return t;
  }

  // A target of 0 adds nothing, even where log p is -inf.
  static DEVICE W term(W t, W log_p) {
    return t == 0 ? W(0) : t * (TARGETS == DIVERGENCE ? log_p - quick_log(t) : log_p);
  }
  static DEVICE float quick_log(float t) { return __logf(t); }
  static DEVICE double quick_log(double t) { return log(t); }

  DEVICE void add(Found& found, Item<W> x) const {
    if constexpr (FROM_LOGITS) {
      const W shifted = x.first - found.field[0];
      found.field[1] += exponential(shifted);
      if constexpr (Found::FIELDS > 2) found.field[2] += target(x);
      if constexpr (Found::FIELDS > 3) found.field[3] += term(target(x), shifted);
    } else if constexpr (Found::FIELDS > 0) {
      found.field[0] += term(target(x), x.first);
    }
  }

  DEVICE void finish(Found found) {
    if constexpr (FROM_LOGITS) {
      W mass = on_label;
      if constexpr (Found::FIELDS > 2) mass = found.field[2];
      max = found.field[0];
      log_sum = log(found.field[1]);
      mass_over_sum = mass / found.field[1];
      if constexpr (!WRITES) loss = (mass == 0 ? W(0) : mass * log_sum) - found.field[3];
    } else if constexpr (Found::FIELDS > 0) {
      loss = -found.field[0];
    }
  }

  DEVICE W output(Item<W> x) const {
    const W t = target(x);
    if (RESULT == INPUT_GRADIENT)
      return counted ? factor * ((FROM_LOGITS ? exponential(x.first - max) * mass_over_sum : W(0)) - t) : W(0);
    const W log_p = FROM_LOGITS ? x.first - max - log_sum : x.first;
    return TARGETS == DENSE ? -factor * log_p : t == 0 ? W(0) : factor * (log(t) + 1 - log_p);
  }
};
