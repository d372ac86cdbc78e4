#include "../../devices/common.cuh"

// SSD's loss, a block to each image. Every loop that holds a barrier has bounds that the whole block agrees on.

constexpr int COLUMNS = 8, CLASS = 1, CORNERS = 3, DIFFICULT = 7;  // in a row of the labels
constexpr int NEGATIVE = -1, NEITHER = -2;                         // in place of the row that a prior matches
constexpr float LEAST_OVERLAP = 1e-6f;
enum Code { CORNER, CENTER_SIZE, CORNER_SIZE };
using Key = unsigned long long;

// As in ops.MultiBox, in the order of multibox.py.
struct Counts {
  int rows, priors, classes, label_classes, background, object_class;
  int uses_difficult, bars_crossing, variance_in_target, inside_only, smooth, logistic, scores_count;
};
struct Amounts {
  float match_overlap, negative_overlap, negatives_per_positive, location_weight;
};

struct Pair {
  float overlap;
  int prior, row;
};
struct Span {
  int first, end;
};

DEVICE Pair combine(Pair a, Pair b) {
  if (a.overlap != b.overlap) return a.overlap > b.overlap ? a : b;
  return (a.prior != b.prior ? a.prior < b.prior : a.row < b.row) ? a : b;
}
DEVICE Span combine(Span a, Span b) { return {min(a.first, b.first), max(a.end, b.end)}; }
DEVICE int combine(int a, int b) { return a + b; }
DEVICE double combine(double a, double b) { return a + b; }

// Every thread gets the result. It is also a barrier.
template <int THREADS, class T> DEVICE T over_block(T own) {
  __shared__ T all[THREADS];
  all[threadIdx.x] = own;
  __syncthreads();
  for (int half = THREADS / 2; half; half /= 2) {
    if (threadIdx.x < half) all[threadIdx.x] = combine(all[threadIdx.x], all[threadIdx.x + half]);
    __syncthreads();
  }
  const T result = all[0];
  __syncthreads();
  return result;
}

// No product is fused with a sum: priors often tie, and must do so as they do on the CPU.
DEVICE float overlap(const float* a, const float* b) {
  const float width = fminf(a[2], b[2]) - fmaxf(a[0], b[0]), height = fminf(a[3], b[3]) - fmaxf(a[1], b[1]);
  if (!(width > 0 && height > 0)) return 0;
  const float shared = __fmul_rn(width, height);
  const float share = shared / (__fmul_rn(a[2] - a[0], a[3] - a[1]) + __fmul_rn(b[2] - b[0], b[3] - b[1]) - shared);
  return share > LEAST_OVERLAP ? share : 0;
}

DEVICE bool is_outside(float corner) { return corner < 0 || corner > 1; }
DEVICE bool is_index(float value, int count) { return value >= 0 && value < count && value == floorf(value); }

DEVICE bool is_sound(const float* row, const Counts& counts, double* bad_class, double* bad_side) {
  if (!is_index(row[CLASS], counts.label_classes) || row[CLASS] == counts.background) {
    report(bad_class, row[CLASS]);
    return false;
  }
  for (int axis = 0; axis < 2; ++axis) {
    const float side = row[CORNERS + axis + 2] - row[CORNERS + axis];
    if (!(side >= 0 && side < infinity<float>())) {
      report(bad_side, side);
      return false;
    }
  }
  return true;
}

template <Code CODE>
DEVICE float location(const Counts& counts, float weight, const float* prior, const float* box, const float* offsets,
                      float* gradients) {
  const float* variances = prior + 4 * Index(counts.priors);
  float total = 0;
  UNROLL for (int k = 0; k < 4; ++k) {
    if (counts.inside_only && is_outside(prior[k])) continue;
    const int low = k % 2, high = low + 2;
    const float size = prior[high] - prior[low];
    float target = box[k] - prior[k];
    if (CODE == CORNER_SIZE) target /= size;
    if (CODE == CENTER_SIZE && k < 2) target = ((box[low] + box[high]) - (prior[low] + prior[high])) * 0.5f / size;
    if (CODE == CENTER_SIZE && k >= 2) target = logf((box[high] - box[low]) / size);
    const float slope = counts.variance_in_target ? 1 / variances[k] : 1;
    const float miss = offsets[k] * slope - target / variances[k];
    const bool linear = counts.smooth && fabsf(miss) >= 1;
    total += linear ? fabsf(miss) - 0.5f : 0.5f * miss * miss;
    gradients[k] = weight * slope * (linear ? (miss > 0 ? 1 : -1) : miss);
  }
  return weight * total;
}

// The loss of one prior. `gradients` may be null. With the logistic loss, `label` may be no class.
DEVICE float confidence(const Counts& counts, const float* scores, int label, float* gradients) {
  float total = 0;
  if (counts.logistic) {
    for (int at = 0; at < counts.classes; ++at) {
      const float x = scores[at];
      total += fmaxf(at == label ? -x : x, 0) + log1pf(expf(-fabsf(x)));
      if (gradients) gradients[at] = 1 / (1 + expf(-x)) - (at == label);
    }
    return total;
  }
  float peak = scores[0];
  for (int at = 1; at < counts.classes; ++at) peak = fmaxf(peak, scores[at]);
  for (int at = 0; at < counts.classes; ++at) total += expf(scores[at] - peak);
  for (int at = 0; gradients && at < counts.classes; ++at)
    gradients[at] = expf(scores[at] - peak) / total - (at == label);
  return logf(total) + (peak - scores[label]);
}

// `bests` is scratch for each row, and `matches` and `keys` for each prior of each image. Gradients arrive as zeros.
// `sums` takes each image's loss and positives.
template <int THREADS, Code CODE>
__global__ void __launch_bounds__(THREADS)
    multibox_images(Counts counts, Amounts amounts, const float* offsets, const float* scores, const float* priors,
                    const float* labels, Pair* bests, int* matches, Key* keys, float* offset_gradients,
                    float* score_gradients, double* sums, double* bad_image, double* bad_class, double* bad_side) {
  const int image = blockIdx.x, thread = threadIdx.x, count = counts.priors;
  const Index start = Index(image) * count, classes = counts.classes;
  matches += start, keys += start, offsets += 4 * start, offset_gradients += 4 * start;
  scores += classes * start, score_gradients += classes * start;

  // This image's rows lie within `span`, perhaps among those of others. One that takes no part has overlap 0.
  Span span{counts.rows, 0};
  for (int row = thread; row < counts.rows; row += THREADS) {
    const float* label = labels + row * COLUMNS;
    if (image == 0 && label[0] != -1 && !is_index(label[0], gridDim.x)) report(bad_image, label[0]);
    if (label[0] != image) continue;
    const bool used = is_sound(label, counts, bad_class, bad_side) && (counts.uses_difficult || label[DIFFICULT] == 0);
    bests[row] = {used ? infinity<float>() : 0.f, -1, row};
    span = combine(span, Span{row, row + 1});
  }
  span = over_block<THREADS>(span);

  // Each prior takes its best box, if that is good enough. For now a key says that no box may claim the prior.
  for (int at = thread; at < count; at += THREADS) {
    const float* prior = priors + 4 * at;
    bool barred = false;
    for (int k = 0; k < 4; ++k) barred |= counts.bars_crossing && is_outside(prior[k]);
    Pair best{0, at, -1};
    for (int row = span.first; row < span.end && !barred; ++row) {
      if (labels[row * COLUMNS] != image || bests[row].overlap == 0) continue;
      const float shared = overlap(prior, labels + row * COLUMNS + CORNERS);
      if (shared > best.overlap) best = {shared, at, row};
    }
    const bool matched = best.row >= 0 && best.overlap >= amounts.match_overlap;
    matches[at] = matched ? best.row : !barred && best.overlap < amounts.negative_overlap ? NEGATIVE : NEITHER;
    keys[at] = barred;
  }
  __syncthreads();

  // The best free pair, again and again. A box looks for another prior only once it leads and its own is gone.
  while (true) {
    Pair lead{0, -1, -1};
    for (int row = span.first + thread; row < span.end; row += THREADS)
      if (labels[row * COLUMNS] == image) lead = combine(lead, bests[row]);
    lead = over_block<THREADS>(lead);
    if (lead.overlap == 0) break;
    const bool is_free = lead.prior >= 0 && !keys[lead.prior];
    Pair next{0, -1, lead.row};
    for (int at = thread; at < count && !is_free; at += THREADS)
      if (!keys[at])
        next = combine(next, Pair{overlap(priors + 4 * at, labels + lead.row * COLUMNS + CORNERS), at, lead.row});
    next = over_block<THREADS>(next);
    if (thread == 0) {
      bests[lead.row] = next;
      if (is_free) matches[lead.prior] = lead.row, keys[lead.prior] = 1;
    }
    __syncthreads();
  }

  // From here on, a thread touches only its own priors. Keys differ, and order negatives by loss, then earliest first.
  double total = 0;
  int positives = 0, index_bits = 0;
  while ((count - 1) >> index_bits) ++index_bits;
  for (int at = thread; at < count; at += THREADS) {
    keys[at] = 0;
    if (matches[at] >= 0) {
      const float* label = labels + matches[at] * COLUMNS;
      const int wanted = counts.object_class >= 0 ? counts.object_class : int(label[CLASS]);
      ++positives;
      if (amounts.location_weight != 0)
        total += location<CODE>(counts, amounts.location_weight, priors + 4 * at, label + CORNERS, offsets + 4 * at,
                                offset_gradients + 4 * at);
      if (counts.scores_count)
        total += confidence(counts, scores + classes * at, wanted, score_gradients + classes * at);
    } else if (matches[at] == NEGATIVE && counts.scores_count) {
      const float loss = confidence(counts, scores + classes * at, counts.background, nullptr);
      keys[at] = Key((__float_as_uint(loss) & 0x7fffffffu) + 1) << index_bits | Key(count - 1 - at);  // NaN is hardest
    }
  }
  positives = over_block<THREADS>(positives);

  // Bit by bit, the highest key that `quota` negatives reach. It is 0 if there are too few.
  const int quota = int(fminf(positives * amounts.negatives_per_positive, count));
  Key least = 0;
  for (int bit = 31 + index_bits; bit >= 0 && quota; --bit) {
    const Key trial = least | Key(1) << bit;
    int reaching = 0;
    for (int at = thread; at < count; at += THREADS) reaching += keys[at] >= trial;
    if (over_block<THREADS>(reaching) >= quota) least = trial;
  }
  for (int at = thread; at < count && quota; at += THREADS)
    if (keys[at] && keys[at] >= least)
      total += confidence(counts, scores + classes * at, counts.background, score_gradients + classes * at);
  total = over_block<THREADS>(total);
  if (thread == 0) sums[2 * image] = total, sums[2 * image + 1] = positives;
}

// One block. A `fixed` divisor of 0 stands for the positives.
template <int THREADS>
__global__ void __launch_bounds__(THREADS)
    multibox_total(Index images, Index fixed, const double* sums, float* loss, float* divisor) {
  double total = 0, positives = 0;
  for (Index image = threadIdx.x; image < images; image += THREADS)
    total += sums[2 * image], positives += sums[2 * image + 1];
  total = over_block<THREADS>(total);
  positives = over_block<THREADS>(positives);
  const double used = fixed ? double(fixed) : fmax(positives, 1.0);
  if (threadIdx.x == 0) *divisor = used, *loss = total / used;
}

template <class T>
__global__ void multibox_backward(Index count, const float* weight, const float* divisor, const float* saved, T* diff) {
  const float factor = *weight / fmaxf(*divisor, 1);
  FOR_EACH(at, count) diff[at] = T(saved[at] * factor);
}
