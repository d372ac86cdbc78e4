// What lies between attention's products: scaling, masks, softmax and dropout. A warp takes a row of scores.
#include "dropout.cuh"

// A piece's matrices are those numbered first, first + step, ... among (batch, heads). Rows are `pitch` apart.
struct Piece {
  Index heads, queries, keys, pitch, first, step, causal, mask_strides[3], threshold;
};

template <class W, bool DROPS> struct Row {
  Index number, start, end;  // among all pieces' rows; in the piece's arrays; past the last key that it may see
  const W *scores, *mask;
  const Piece& piece;
  Mask dropout;
  W scale, factor, max, sum;

  DEVICE Row(const Piece& p, Index row, double scale, double factor, const double* drawn, const W* masks, const W* all)
      : piece(p), dropout(drawn, p.threshold), scale(scale), factor(factor) {
    const Index query = remainder(row, p.queries), matrix = p.first + quotient(row, p.queries) * p.step;
    const Index* along = p.mask_strides;
    number = matrix * p.queries + query, start = row * p.pitch, scores = all + start;
    end = p.causal && query < p.keys ? query + 1 : p.keys;
    mask = masks;
    if (mask) mask += quotient(matrix, p.heads) * along[0] + remainder(matrix, p.heads) * along[1] + query * along[2];
    max = -infinity<W>(), sum = 0;
    each_seen([&](Index key) { max = fmax(max, score(key)); });
    UNROLL for (int distance = 16; distance; distance /= 2) max = fmax(max, __shfl_xor_sync(WHOLE_WARP, max, distance));
    each_seen([&](Index key) { sum += exp(score(key) - max); });
    sum = warp_sum(sum);
  }

  DEVICE bool sees(Index key) const { return key < end && (!mask || mask[key] != 0); }
  DEVICE W score(Index key) const { return rounded_product(scores[key], scale); }
  DEVICE W share(Index key) const { return exp(score(key) - max) * (1 / sum); }
  DEVICE W kept(Index key) const { return DROPS ? dropout.keeps(number * piece.keys + key) * factor : W(1); }
  template <class Body> DEVICE void each_seen(Body body) const {
#pragma unroll 4
    for (Index key = threadIdx.x % 32; key < end; key += 32)
      if (sees(key)) body(key);
  }

  // A fused multiply-add would leave the largest score's rounding error in its exponent.
  static DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
  static DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }
};

// `log_sums` and `mask` may be null.
template <class T, bool DROPS>
__global__ void attention_shares(Index threads, const Piece piece, double scale, double factor, const double* drawn,
                                 const Wide<T>* mask, const Wide<T>* scores, T* shares, Wide<T>* log_sums,
                                 double blind) {
  using W = Wide<T>;
  FOR_EACH(thread, threads) {
    const Row<W, DROPS> row(piece, thread / 32, scale, factor, drawn, mask, scores);
    if (log_sums && thread % 32 == 0) log_sums[row.number] = row.sum == 0 ? W(blind) : row.max + log(row.sum);
#pragma unroll 4
    for (Index key = thread % 32; key < piece.keys; key += 32)
      shares[row.start + key] = T(row.sees(key) ? row.share(key) * row.kept(key) : W(0));
  }
}

// From the gradient of the shares after dropout. It writes those shares again, for the values' gradient.
template <class T, bool DROPS>
__global__ void attention_slopes(Index threads, const Piece piece, double scale, double factor, const double* drawn,
                                 const Wide<T>* mask, const Wide<T>* scores, T* shares, const Wide<T>* of_shares,
                                 T* of_scores) {
  using W = Wide<T>;
  FOR_EACH(thread, threads) {
    const Row<W, DROPS> row(piece, thread / 32, scale, factor, drawn, mask, scores);
    const W* diffs = of_shares + row.start;
    W mean = 0;
    row.each_seen([&](Index key) { mean += row.share(key) * row.kept(key) * diffs[key]; });
    mean = warp_sum(mean);
#pragma unroll 4
    for (Index key = thread % 32; key < piece.keys; key += 32) {
      W dropped = 0, slope = 0;
      if (row.sees(key)) {
        const W share = row.share(key), kept = row.kept(key);
        dropped = share * kept, slope = share * (diffs[key] * kept - mean) * row.scale;
      }
      shares[row.start + key] = T(dropped), of_scores[row.start + key] = T(slope);
    }
  }
}
