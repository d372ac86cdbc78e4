// The members of the softmax family, as jobs for the traversals in reduction.cu.
//
// A job sees one distribution at a time: `begin`, `add` for each item, `finish` with the merged summary, and then
// `output` for each item if it WRITES. Items past a distribution's ends hold `padding()` and 0. `begin` is
// `prepare`, which serves all distributions, then `turn_to` and `pick`.

// The same fields, in the same order, as _ARGUMENTS in reduction.py.
struct Arguments {
  const void *first, *second;
  void* output;
  const void *labels, *class_weights, *loss_weight, *divisor;
  double *block_losses, *fault;
  unsigned long long* mailboxes;
  void* statistics;
  const void* remembered;
  Index outer, channels, inner, parts, tiles, span, alignment, prefetch;
  Index strips, width, lanes, step, rows, halo, slots, pitch, reciprocal;  // as in tiles.cuh and strips.cuh
  double ignored, smoothing;
};

template <class W> struct Item {
  W first, second;
  int channel;
};

// What a job without labels does between distributions.
struct Unlabelled {
  static constexpr bool SUMS_FIRST = true;  // otherwise only `output` needs the first input
  static constexpr bool READS = true, WRITES = true, LABELLED = false, PICKS = false;
  DEVICE void prepare(const Arguments&) {}
  DEVICE void turn_to(const Arguments&, Index) {}
  DEVICE void pick(const Arguments&, Index) {}
  DEVICE void begin(const Arguments&, Index) {}
  static DEVICE bool is_done(const Arguments&) { return false; }
};

template <class Stored, bool LOG> struct SoftmaxForward : Unlabelled {
  using T = Stored;
  using W = Wide<T>;
  using Found = Summary<W, true, 2>;
  static constexpr int INPUTS = 1;
  W max, normaliser;

  static DEVICE W padding() { return -infinity<W>(); }
  DEVICE void add(Found& found, Item<W> x) const { found.field[1] += exponential(x.first - found.field[0]); }
  DEVICE void finish(Found found) {
    max = found.field[0];
    normaliser = LOG ? logarithm(found.field[1]) : ratio(W(1), found.field[1]);
  }
  DEVICE W output(Item<W> x) const {
    return LOG ? x.first - max - normaliser : exponential(x.first - max) * normaliser;
  }
};

// Its inputs are y and dy.
template <class Stored, bool LOG> struct SoftmaxBackward : Unlabelled {
  using T = Stored;
  using W = Wide<T>;
  using Found = Summary<W, false, 1>;
  static constexpr int INPUTS = 2;
  static constexpr bool SUMS_FIRST = !LOG;
  W total;

  static DEVICE W padding() { return 0; }
  DEVICE void add(Found& found, Item<W> y) const { found.field[0] += LOG ? y.second : y.first * y.second; }
  DEVICE void finish(Found found) { total = found.field[0]; }
  DEVICE W output(Item<W> y) const {
    return LOG ? y.second - exponential(y.first) * total : y.first * (y.second - total);
  }
};

enum Targets { LABELS, SMOOTHED_LABELS, DENSE, DIVERGENCE };
enum Result { LOSS, INPUT_GRADIENT, RECALLED_GRADIENT, TARGET_GRADIENT };

// -sum(t * log p). A gradient finds the softmax again, unless it is RECALLED from the `statistics` that the loss left.
template <class Stored, Targets TARGETS, bool FROM_LOGITS, Result RESULT> struct CrossEntropy {
  using T = Stored;
  using W = Wide<T>;
  static constexpr bool LABELLED = TARGETS == LABELS || TARGETS == SMOOTHED_LABELS;
  static constexpr bool WRITES = RESULT != LOSS, RECALLS = RESULT == RECALLED_GRADIENT;
  static constexpr bool READS = FROM_LOGITS || TARGETS != LABELS;
  static constexpr bool PICKS = TARGETS == LABELS && !WRITES;  // the one value at its label
  static constexpr bool SUMS = FROM_LOGITS && !RECALLS, SUMS_FIRST = true;
  static constexpr int INPUTS = LABELLED ? 1 : 2;
  static constexpr int TARGET_SUMS = TARGETS == LABELS || RESULT == TARGET_GRADIENT ? 0 : WRITES ? 1 : 2;
  using Found = Summary<W, SUMS, SUMS ? 2 + TARGET_SUMS : !WRITES && !PICKS>;
  using Statistics = Pack<W, 2>;  // the maximum, and the targets' mass over the sum of exponentials

  const W* class_weights;
  int label, classes;
  bool counted;
  W bad_label;  // the last one met, or 0
  W ignored, unsmoothed, on_label, on_every_class, factor, picked, max, log_sum, mass_over_sum, loss;

  static DEVICE W padding() { return -infinity<W>(); }

  // A loss that runs only for its statistics need not, if the forward pass left them.
  static DEVICE bool is_done(const Arguments& given) {
    return !WRITES && given.remembered && *static_cast<const W*>(given.remembered);
  }

  DEVICE void prepare(const Arguments& given) {
    counted = true, factor = 1, bad_label = 0;
    if (WRITES && given.loss_weight)
      factor = *static_cast<const W*>(given.loss_weight) / fmax(*static_cast<const W*>(given.divisor), W(1));
    classes = int(given.channels), class_weights = static_cast<const W*>(given.class_weights);
    ignored = given.ignored, unsmoothed = TARGETS == LABELS ? W(1) : 1 - W(given.smoothing);
    on_every_class = W(given.smoothing) / classes;
  }

  DEVICE void take_label(W value) {
    label = int(value);
    const bool valid = W(label) == value && unsigned(label) < unsigned(classes);
    if (!valid && value != ignored) bad_label = value;
    counted = valid && value != ignored;
    if (!counted) label = 0;
    on_label = class_weights ? unsmoothed * class_weights[label] : unsmoothed;
  }

  DEVICE void turn_to(const Arguments& given, Index distribution) {
    if constexpr (LABELLED) take_label(static_cast<const W*>(given.labels)[distribution]);
    if constexpr (RECALLS) {
      const Statistics saved = load<2>(static_cast<const W*>(given.statistics) + 2 * distribution);
      max = saved.at[0], mass_over_sum = saved.at[1];
    }
  }

  DEVICE void pick(const Arguments& given, Index distribution) {
    if constexpr (PICKS) {
      const Index slab = given.inner == 1 ? distribution : quotient(distribution, given.inner);
      picked = static_cast<const T*>(given.first)[distribution + (slab * (classes - 1) + label) * given.inner];
    }
  }

  DEVICE void begin(const Arguments& given, Index distribution) {
    prepare(given), turn_to(given, distribution), pick(given, distribution);
  }

  DEVICE void remember(const Arguments& given, Index distribution) const {
    if (FROM_LOGITS && given.statistics)
      store(static_cast<W*>(given.statistics) + 2 * distribution, Statistics{{max, mass_over_sum}});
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
    return t == 0 ? W(0) : t * (TARGETS == DIVERGENCE ? log_p - logarithm(t) : log_p);
  }

  DEVICE void add(Found& found, Item<W> x) const {
    if constexpr (SUMS) {
      const W shifted = x.first - found.field[0];
      found.field[1] += exponential(shifted);
      if constexpr (Found::FIELDS > 2) found.field[2] += target(x);
      if constexpr (Found::FIELDS > 3) found.field[3] += term(target(x), shifted);
    } else if constexpr (Found::FIELDS > 0) {
      found.field[0] += term(target(x), x.first);
    }
  }

  DEVICE void finish(Found found) {
    if constexpr (SUMS) {
      W mass = on_label;
      if constexpr (Found::FIELDS > 2) mass = found.field[2];
      max = found.field[0];
      log_sum = logarithm(found.field[1]);
      mass_over_sum = ratio(mass, found.field[1]);
      if constexpr (Found::FIELDS > 3) loss = (mass == 0 ? W(0) : mass * log_sum) - found.field[3];
    } else if constexpr (Found::FIELDS > 0) {
      loss = -found.field[0];
    }
    if constexpr (PICKS) loss = on_label == 0 ? W(0) : on_label * (FROM_LOGITS ? log_sum - (picked - max) : -picked);
  }

  DEVICE W output(Item<W> x) const {
    const W t = target(x);
    if constexpr (RESULT != TARGET_GRADIENT) {
      // An ignored distribution's NaN must not show. Any other's does, through its sum.
      const W own_factor = counted ? factor : W(0), scale = counted && FROM_LOGITS ? factor * mass_over_sum : W(0);
      W gradient = FROM_LOGITS ? saturated(exponential(x.first - max)) * scale : W(0);
      if (TARGETS != LABELS || x.channel == label) gradient -= own_factor * (TARGETS == LABELS ? on_label : t);
      return gradient;
    }
    const W log_p = FROM_LOGITS ? x.first - max - log_sum : x.first;
    return TARGETS == DENSE ? -factor * log_p : t == 0 ? W(0) : factor * (log(t) + 1 - log_p);
  }
};
