// See ops.RegionPool. In every method a bin is a span of rows by a span of columns, and a cell's weight is its row's
// times its column's. So the spans are found first, and then both passes gather, and add in a fixed order.
#include "../../devices/common.cuh"

enum Method { MAX, POSITION_SENSITIVE, ALIGN };

struct Geometry {
  int images, channels, height, width, rois, depth, down, across;  // the last four are the top's shape
};

// For each ROI: its bins down, its bins across, and its whole spans down and across. With ALIGN each bin has a row of
// weights too, as long as the map's side.
template <class W> struct Spans {
  Pack<int, 2>* ends;
  int* images;  // -1 for a bad ROI
  W* weights;

  DEVICE Pack<int, 2>& of(const Geometry& g, Index roi, int entry) const {
    return ends[roi * (g.down + g.across + 2) + entry];
  }
  DEVICE W* weights_of(const Geometry& g, Index roi, int entry) const {
    return weights + (roi * (g.down + g.across) + entry) * max(g.height, g.width);
  }
};

// The edges are found in float32 with no fused multiply-add, so that they fall where the layers' own maths puts them.
template <Method METHOD> DEVICE Pack<int, 2> edges(float first, float last, float scale, int bin, int bins, int size) {
  float low, high;
  if (METHOD == MAX) {
    first = roundf(__fmul_rn(first, scale)), last = roundf(__fmul_rn(last, scale));
    const float step = fmaxf(last - first + 1, 1.f) / bins;
    low = first + floorf(__fmul_rn(bin, step)), high = first + ceilf(__fmul_rn(bin + 1, step));
  } else {
    first = __fmul_rn(roundf(first), scale), last = __fmul_rn(roundf(last) + 1, scale);
    const float step = fmaxf(last - first, 0.1f) / bins;
    low = floorf(__fmul_rn(bin, step) + first), high = ceilf(__fmul_rn(bin + 1, step) + first);
  }
  return {{int(fminf(fmaxf(low, 0.f), size)), int(fminf(fmaxf(high, 0.f), size))}};
}

// Each cell's share of a bin's bilinear samples. Only those near the map are visited, however large the ROI is.
template <class W>
DEVICE Pack<int, 2> sample(float first, float last, float scale, int bin, int bins, int size, int samples, W* shares) {
  first = __fmul_rn(first, scale);
  const float length = fmaxf(__fmul_rn(last, scale) - first, 1.f) / bins;
  const double count = samples ? samples : ceilf(length), step = length / count, start = first + bin * double(length);
  const double skipped = fmax(floor((-1 - start) / step) - 1, 0.0);
  Pack<int, 2> span = {{0, 0}};
  for (double number = skipped; number < count; ++number) {
    const double place = start + __dmul_rn(number + 0.5, step), inside = fmin(fmax(place, 0.0), size - 1.0);
    if (place > size) break;
    if (place < -1) continue;
    const int cell = inside;
    if (span.at[1] == 0) span = {{cell, cell}};
    for (; span.at[1] < min(cell + 2, size); ++span.at[1]) shares[span.at[1]] = 0;
    shares[cell] += (1 - (inside - cell)) / count;
    if (cell + 1 < size) shares[cell + 1] += (inside - cell) / count;
  }
  return span;
}

// A thread for each ROI and axis. A bad ROI is copied to `evidence`, for the message.
template <class W, Method METHOD>
__global__ void find_spans(Index threads, const Geometry g, const Spans<W> spans, double scale, Index samples,
                           const W* rois, W* evidence, double* fault) {
  FOR_EACH(thread, threads) {
    const Index roi = thread / 2;
    const bool across = thread % 2;
    const W* own = rois + 5 * roi;
    const float image = own[0], first = own[2 - across], last = own[4 - across];
    bool good = image >= 0 && image < g.images && image == floorf(image);
    UNROLL for (int k = 1; k < 5; ++k) good &= fabsf(float(own[k])) * fmaxf(scale, 1.f) < 2147483648.f;
    if (!across) spans.images[roi] = good ? int(image) : -1;
    if (!across && !good) {
      UNROLL for (int k = 0; k < 5; ++k) evidence[5 * roi + k] = own[k];
      report(fault, roi);
    }
    const int bins = across ? g.across : g.down, size = across ? g.width : g.height;
    Pack<int, 2> whole = {{size, 0}};
    for (int bin = 0; bin < bins; ++bin) {
      const int entry = across * g.down + bin;
      Pack<int, 2> span = {{0, 0}};
      if (good && METHOD == ALIGN)
        span = sample(first, last, scale, bin, bins, size, samples, spans.weights_of(g, roi, entry));
      else if (good)
        span = edges<METHOD>(first, last, scale, bin, bins, size);
      spans.of(g, roi, entry) = span;
      if (span.at[0] < span.at[1]) whole = {{min(whole.at[0], span.at[0]), max(whole.at[1], span.at[1])}};
    }
    spans.of(g, roi, g.down + g.across + across) = whole;
  }
}

// Where a pack lies in (outer, channels, height, width), with the channels LAST or not.
template <bool LAST> struct Cell {
  Index outer;
  int channel, row, column;
  DEVICE Cell(Index at, int channels, int height, int width) {
    const Index pixels = Index(height) * width, further = quotient(at, LAST ? channels : pixels);
    outer = quotient(further, LAST ? pixels : channels);
    channel = LAST ? at - further * channels : further - outer * channels;
    const int pixel = LAST ? further - outer * pixels : at - further * pixels;
    row = pixel / width, column = pixel - row * width;
  }
};

template <bool LAST> DEVICE Index position(Index outer, int channel, int pixel, int channels, int pixels) {
  return LAST ? (outer * pixels + pixel) * channels + channel : (outer * channels + channel) * pixels + pixel;
}

// With WINNERS it writes where each maximum lies in its plane, and not y. Of equal values the earliest wins.
template <class T, int N, bool LAST, Method METHOD, bool WINNERS>
__global__ void pool_regions(Index packs, const Geometry g, const Spans<Wide<T>> spans, const T* x, T* y,
                             int* winners) {
  using W = Wide<T>;
  FOR_EACH(pack, packs) {
    const Cell<LAST> bin(pack * N, g.depth, g.down, g.across);
    const auto rows = spans.of(g, bin.outer, bin.row), columns = spans.of(g, bin.outer, g.down + bin.column);
    const W *down = spans.weights_of(g, bin.outer, bin.row),
            *across = spans.weights_of(g, bin.outer, g.down + bin.column);
    const int image = spans.images[bin.outer];
    const int channel =
        METHOD == POSITION_SENSITIVE ? (bin.channel * g.down + bin.row) * g.across + bin.column : bin.channel;
    W result[N] = {};
    int winner[N], cells = 0;
    UNROLL for (int k = 0; k < N; ++k) winner[k] = -1;
    for (int row = rows.at[0]; row < rows.at[1]; ++row) {
      for (int column = columns.at[0]; column < columns.at[1]; ++column, ++cells) {
        const int pixel = row * g.width + column;
        const auto values = load<N>(x + position<LAST>(image, channel, pixel, g.channels, g.height * g.width));
        const W weight = METHOD == ALIGN ? down[row] * across[column] : 1;
        UNROLL for (int k = 0; k < N; ++k) {
          const W value = values.at[k];
          if (METHOD != MAX)
            result[k] += weight * value;
          else if (!cells || value > result[k] || value != value)
            result[k] = value, winner[k] = pixel;
        }
      }
    }
    Pack<T, N> pooled;
    UNROLL for (int k = 0; k < N; ++k) pooled.at[k] =
        T(METHOD == POSITION_SENSITIVE ? result[k] / max(cells, 1) : result[k]);
    if (!WINNERS) store(y + pack * N, pooled);
    UNROLL for (int k = 0; k < N; ++k) if (WINNERS) winners[pack * N + k] = winner[k];
  }
}

template <class T, int N, bool LAST, Method METHOD>
__global__ void pool_regions_backward(Index packs, const Geometry g, const Spans<Wide<T>> spans, const T* dy,
                                      const int* winners, T* dx) {
  using W = Wide<T>;
  constexpr bool ONE_BIN = METHOD == POSITION_SENSITIVE;
  const auto holds = [](Pack<int, 2> span, int place) { return place >= span.at[0] && place < span.at[1]; };
  FOR_EACH(pack, packs) {
    const Cell<LAST> in(pack * N, g.channels, g.height, g.width);
    const int bins = g.down * g.across, channel = ONE_BIN ? in.channel / bins : in.channel;
    const int first_row = ONE_BIN ? in.channel % bins / g.across : 0,
              first_column = ONE_BIN ? in.channel % g.across : 0;
    W sums[N] = {};
    for (int roi = 0; roi < g.rois; ++roi) {
      const int image = spans.images[roi];
      const auto tall = spans.of(g, roi, g.down + g.across), wide = spans.of(g, roi, g.down + g.across + 1);
      if (image != in.outer || !holds(tall, in.row) || !holds(wide, in.column)) continue;
      for (int i = first_row; i < (ONE_BIN ? first_row + 1 : g.down); ++i) {
        const auto rows = spans.of(g, roi, i);
        if (!holds(rows, in.row)) continue;
        for (int j = first_column; j < (ONE_BIN ? first_column + 1 : g.across); ++j) {
          const auto columns = spans.of(g, roi, g.down + j);
          if (!holds(columns, in.column)) continue;
          const Index at = position<LAST>(roi, channel, i * g.across + j, g.depth, bins);
          const auto diffs = load<N>(dy + at);
          W weight = ONE_BIN ? 1 / (W(rows.at[1] - rows.at[0]) * (columns.at[1] - columns.at[0])) : 1;
          if (METHOD == ALIGN)
            weight = spans.weights_of(g, roi, i)[in.row] * spans.weights_of(g, roi, g.down + j)[in.column];
          UNROLL for (int k = 0; k < N; ++k) {
            if (METHOD != MAX || winners[at + k] == in.row * g.width + in.column) sums[k] += weight * W(diffs.at[k]);
          }
        }
      }
    }
    Pack<T, N> result;
    UNROLL for (int k = 0; k < N; ++k) result.at[k] = T(sums[k]);
    store(dx + pack * N, result);
  }
}
