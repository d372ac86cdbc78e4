// SSD's decoding and greedy non-maximum suppression. Each step rounds as NumPy's does, and keeps NaN where NumPy's
// does, so that the same boxes stay. Every loop that holds a barrier has bounds that the whole block agrees on.
#include "../../devices/common.cuh"

constexpr int THREADS = 512, COLUMNS = 6, SCORE = 1, BOX = 2;
enum Code { CORNER, CENTER_SIZE, CORNER_SIZE };

// As in ops.Detection, in the order of detection.py.
struct Rules {
  int priors, classes, box_classes, variance_in_target, clips, background, most_tried, most_kept;
};

// A larger key is a higher score or, of equal scores, the earlier. None is 0.
using Key = unsigned long long;
DEVICE Key key_of(float score, unsigned index) {
  const unsigned bits = __float_as_uint(score), sign = 1u << 31;
  return Key(bits > sign ? ~bits : bits | sign) << 32 | ~index;
}

// A floor from which there are `fewest` to `most` of the keys below `ceiling`. More than `most` are below it in all.
template <class Keys> DEVICE Key floor_of_best(Keys key_at, int count, Key ceiling, int fewest, int most) {
  __shared__ int tally[256], digit, above, within;
  Key floor = 0;
  for (int shift = 56, taken = 0;; shift -= 8) {
    if (threadIdx.x < 256) tally[threadIdx.x] = 0;
    __syncthreads();
    for (int at = threadIdx.x; at < count; at += THREADS) {
      const Key key = key_at(at);
      if (key && key < ceiling && (key ^ floor) >> shift < 256) atomicAdd(tally + (key >> shift & 255), 1);
    }
    __syncthreads();
    if (threadIdx.x < 32) {  // a lane to eight digits, from the highest down
      const int first = 255 - 8 * threadIdx.x;
      int own = 0;
      UNROLL for (int k = 0; k < 8; ++k) own += tally[first - k];
      int sum = own;
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const int more = __shfl_up_sync(WHOLE_WARP, sum, distance);
        if (threadIdx.x >= distance) sum += more;
      }
      sum += taken - own;
      UNROLL for (int k = 0; k < 8; ++k) {
        const int here = tally[first - k];
        if (sum < fewest && sum + here >= fewest) digit = first - k, above = sum, within = here;
        sum += here;
      }
    }
    __syncthreads();
    floor |= Key(digit) << shift, taken = above;
    if (above + within <= most) return floor;
  }
}

DEVICE float lesser(float a, float b) { return a < b || a != a ? a : b; }
DEVICE float greater(float a, float b) { return a > b || a != a ? a : b; }

using Box = Pack<float, 4>;

template <Code CODE> DEVICE Box decode(const Rules& rules, const float* prior, Box offsets) {
  const Box corners = load<4>(prior), variances = load<4>(prior + 4 * Index(rules.priors));
  UNROLL for (int k = 0; k < 4; ++k) offsets.at[k] =
      __fmul_rn(offsets.at[k], rules.variance_in_target ? 1 : variances.at[k]);
  Box box;
  UNROLL for (int k = 0; k < 4; ++k) {
    const float low = corners.at[k % 2], high = corners.at[k % 2 + 2], size = high - low;
    if (CODE == CENTER_SIZE) {
      const float centre = __fmul_rn(low + high, 0.5f) + __fmul_rn(offsets.at[k % 2], size);
      box.at[k] = centre + __fmul_rn(__fmul_rn(exp(double(offsets.at[k % 2 + 2])), size), k < 2 ? -0.5f : 0.5f);
    } else {
      box.at[k] = corners.at[k] + __fmul_rn(offsets.at[k], CODE == CORNER_SIZE ? size : 1);
    }
    if (rules.clips) box.at[k] = lesser(greater(box.at[k], 0), 1);
  }
  return box;
}

DEVICE float overlap(const Box& a, const Box& b) {
  const auto side = [&](int k) { return greater(lesser(a.at[k + 2], b.at[k + 2]) - greater(a.at[k], b.at[k]), 0); };
  const auto area = [](const Box& box) { return __fmul_rn(box.at[2] - box.at[0], box.at[3] - box.at[1]); };
  const float shared = __fmul_rn(side(0), side(1));
  return shared > 0 ? shared / (area(a) + area(b) - shared) : shared;
}

DEVICE bool is_finite(float value) { return fabsf(value) < infinity<float>(); }

// A block to each class of each image. It takes its candidates best first, a thread to each, in as many turns as it
// needs. It leaves `counts` rows in `boxes` and `kept_scores`, or a count of -1 if its share of the inputs is not
// finite.
template <Code CODE>
__global__ void __launch_bounds__(THREADS)
    suppress(const Rules rules, double least_score, double first_threshold, double eta, const float* offsets,
             const float* scores, const float* priors, Key* keys, Box* boxes, float* kept_scores, int* counts) {
  __shared__ int found, chosen, kept_after[THREADS / 32];
  __shared__ Key unsorted[THREADS], sorted[THREADS];
  __shared__ Box fresh[THREADS];
  __shared__ double latest_threshold;
  const int image = blockIdx.x / rules.classes, label = blockIdx.x % rules.classes, me = threadIdx.x;
  offsets += Index(image) * rules.priors * rules.box_classes * 4, scores += Index(image) * rules.priors * rules.classes;
  keys += Index(blockIdx.x) * rules.priors;
  boxes += Index(blockIdx.x) * rules.most_kept, kept_scores += Index(blockIdx.x) * rules.most_kept;
  if (me == 0) found = 0, latest_threshold = first_threshold;
  __syncthreads();

  bool sound = true;
  const auto check = [&](const float* values, int packs) {
#pragma unroll 4
    for (int at = label * THREADS + me; at < packs; at += rules.classes * THREADS) {
      const Box pack = load<4>(values + 4 * Index(at));
      UNROLL for (int k = 0; k < 4; ++k) sound &= is_finite(pack.at[k]);
    }
  };
  check(offsets, rules.priors * rules.box_classes), check(priors, 2 * rules.priors);
  const Key least = key_of(least_score, 0);
  for (int first = me; first < rules.priors; first += 4 * THREADS) {
    float own[4];
    UNROLL for (int k = 0; k < 4; ++k) own[k] =
        scores[min(first + k * THREADS, rules.priors - 1) * rules.classes + label];
    UNROLL for (int k = 0; k < 4; ++k) {
      const Key key = key_of(own[k], first + k * THREADS);
      sound &= is_finite(own[k]);
      if (first + k * THREADS < rules.priors && key > least && label != rules.background)
        keys[atomicAdd(&found, 1)] = key;
    }
  }
  if (__syncthreads_or(!sound)) {
    if (me == 0) counts[blockIdx.x] = -1;
    return;
  }

  int kept = 0;
  Key ceiling = ~Key(0);
  for (int tried = 0; tried < min(found, rules.most_tried) && kept < rules.most_kept;) {
    const int turn = min(min(found, rules.most_tried) - tried, THREADS), room = min(2 * turn, THREADS);
    const auto key_at = [&](int at) { return keys[at]; };
    const Key floor = found - tried > room ? floor_of_best(key_at, found, ceiling, turn, room) : 0;
    if (me == 0) chosen = 0;
    __syncthreads();
    for (int at = me; at < found; at += THREADS)
      if (const Key key = keys[at]; key >= floor && key < ceiling) unsorted[atomicAdd(&chosen, 1)] = key;
    __syncthreads();
    if (me < chosen) {
      const Key own = unsorted[me];
      int rank = 0;
#pragma unroll 8
      for (int other = 0; other < chosen; ++other) rank += unsorted[other] > own;
      sorted[rank] = own;
    }
    __syncthreads();

    const int prior = me < turn ? ~unsigned(sorted[me]) : 0, before = kept;
    const Box box = decode<CODE>(rules, priors + 4 * prior,
                                 load<4>(offsets + 4 * (Index(prior) * rules.box_classes + label % rules.box_classes)));
    const float score = scores[prior * rules.classes + label];
    float worst = -infinity<float>();
    for (int rival = 0; rival < before && me < turn; ++rival) worst = greater(worst, overlap(box, boxes[rival]));
    // One warp after another settles its own candidates, and then the later warps meet those that stayed.
    for (int warp = 0; 32 * warp < turn && kept < rules.most_kept; ++warp) {
      if (me / 32 == warp) {
        double threshold = latest_threshold;
        unsigned waiting = __ballot_sync(WHOLE_WARP, me < turn && worst <= float(threshold));
        int place = kept, own_place = -1;
        for (; waiting && place < rules.most_kept; ++place) {
          const int lane = __ffs(waiting) - 1;
          Box stays;
          UNROLL for (int k = 0; k < 4; ++k) stays.at[k] = __shfl_sync(WHOLE_WARP, box.at[k], lane);
          if (me % 32 == lane) own_place = place;
          if (threshold > 0.5) threshold *= eta;
          worst = greater(worst, overlap(box, stays));
          waiting &= (waiting - 1) & __ballot_sync(WHOLE_WARP, worst <= float(threshold));
        }
        if (own_place >= 0) boxes[own_place] = fresh[own_place - before] = box, kept_scores[own_place] = score;
        __syncwarp();
        if (me % 32 == 0) kept_after[warp] = place, latest_threshold = threshold;
      }
      __syncthreads();
      if (me / 32 > warp && me < turn) {
#pragma unroll 4
        for (int rival = kept; rival < kept_after[warp]; ++rival)
          worst = greater(worst, overlap(box, fresh[rival - before]));
      }
      kept = kept_after[warp];
    }
    tried += turn, ceiling = sorted[turn - 1];
  }
  if (me == 0) counts[blockIdx.x] = kept;
}

// A block to each image copies its best `most_rows` rows to its table, class by class. Of a class, those come first.
template <class W>
__global__ void __launch_bounds__(THREADS)
    gather_detections(const Rules rules, Index most_rows, const Box* boxes, const W* scores, int* counts, W* table) {
  __shared__ int total;
  const int slots = rules.classes * rules.most_kept, me = threadIdx.x;
  boxes += Index(blockIdx.x) * slots, scores += Index(blockIdx.x) * slots, counts += Index(blockIdx.x) * rules.classes;
  table += blockIdx.x * (1 + most_rows) * COLUMNS;
  if (me == 0) total = 0;
  __syncthreads();
  bool sound = true;
  for (int label = me; label < rules.classes; label += THREADS)
    sound &= counts[label] >= 0, atomicAdd(&total, counts[label]);
  sound = !__syncthreads_or(!sound);
  if (me == 0) table[0] = sound ? min(Index(total), most_rows) : -1;
  if (!sound) return;

  if (total > most_rows) {
    const auto key_at = [&](int at) {
      return at % rules.most_kept < counts[at / rules.most_kept] ? key_of(scores[at], at) : 0;
    };
    const Key floor = floor_of_best(key_at, slots, ~Key(0), most_rows, most_rows);
    for (int label = me / 32; label < rules.classes; label += THREADS / 32) {
      int best = 0;
      for (int at = me % 32; at < counts[label]; at += 32) best += key_at(label * rules.most_kept + at) >= floor;
      best = warp_sum(best);
      if (me % 32 == 0) counts[label] = best;
    }
    __syncthreads();
  }
  for (int label = me / 32; label < rules.classes; label += THREADS / 32) {
    int first = 0;
    for (int earlier = me % 32; earlier < label; earlier += 32) first += counts[earlier];
    first = warp_sum(first);
    for (int at = me % 32; at < counts[label]; at += 32) {
      W* row = table + Index(1 + first + at) * COLUMNS;
      const Box box = boxes[label * rules.most_kept + at];
      row[0] = label, row[SCORE] = scores[label * rules.most_kept + at];
      UNROLL for (int k = 0; k < 4; ++k) row[BOX + k] = box.at[k];
    }
  }
}
