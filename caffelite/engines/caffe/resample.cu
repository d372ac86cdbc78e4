// Planes are (outer, height, width, depth), and a line is one row of one of them. A thread takes one place in each of
// LINES lines: N neighbours in depth or, where the depth is 1, COLUMNS neighbours across. Each output gathers its
// inputs, so the transpose is the same kernel.
#include "../../devices/common.cuh"

// The tables have a row of so many values for each output: its first input, the count of them, and their weights.
struct Geometry {
  int height, width, depth, source_height, source_width, down_row, across_row;
};

// One output's inputs along an axis. There are at most TAPS, unless that is 0.
template <class W, int TAPS> struct Band {
  const W* weights;
  int first, count;
  W held[2];

  DEVICE void fetch(const W* row) {
    const auto start = load<PER_PACK<W>>(row);
    first = start.at[0], count = start.at[1], weights = row + 2;
    UNROLL for (int tap = 0; tap < 2; ++tap) held[tap] =
        sizeof(W) == 4 ? start.at[(2 + tap) % PER_PACK<W>] : weights[tap];
  }
  DEVICE bool has(int tap) const { return TAPS == 0 || tap < count; }
  DEVICE W weight(int tap) const { return TAPS == 0 ? weights[tap] : tap ? held[1] : held[0]; }
};

// An axis whose bands may have any length takes one line, or one column, to a thread.
template <class From, class To, int N, int COLUMNS, int LINES, int DOWN, int ACROSS>
__global__ void __launch_bounds__(256)
    resample(Index threads, Index lines, const Geometry g, const Wide<From>* __restrict__ down,
             const Wide<From>* __restrict__ across, const From* __restrict__ source, To* __restrict__ target) {
  using W = Wide<From>;
  constexpr int EACH = N * COLUMNS;
  const int length = g.width * g.depth, source_length = g.source_width * g.depth;
  FOR_EACH(thread, threads) {
    const Index strip = quotient(thread, length / EACH), first_line = strip * LINES;
    const int place = thread * EACH - strip * length, column = unsigned(place) / g.depth;
    Index outer = quotient(first_line, g.height);
    Band<W, ACROSS> columns[COLUMNS];
    Band<W, DOWN> rows[LINES];
    const From* starts[LINES];
    UNROLL for (int c = 0; c < COLUMNS; ++c) columns[c].fetch(across + Index(column + c) * g.across_row);
    int row = first_line - outer * g.height;
    UNROLL for (int l = 0; l < LINES; ++l) {
      rows[l].fetch(down + Index(row) * g.down_row);
      starts[l] = source + (outer * g.source_height + rows[l].first) * source_length + (place - column * g.depth);
      if (first_line + l + 1 < lines && ++row == g.height) row = 0, ++outer;  // lines past the end repeat the last
    }
    W sums[LINES][EACH] = {};
#pragma unroll 4
    for (int i = 0; i < (DOWN ? DOWN : rows[0].count); ++i) {
#pragma unroll 4
      for (int j = 0; j < (ACROSS ? ACROSS : columns[0].count); ++j) {
        UNROLL for (int l = 0; l < LINES; ++l) UNROLL for (int c = 0; c < COLUMNS; ++c) {
          Pack<From, N> values = {};
          if (rows[l].has(i) && columns[c].has(j))
            values = load<N>(starts[l] + Index(i) * source_length + (columns[c].first + j) * g.depth);
          const W weight = rows[l].weight(i) * columns[c].weight(j);
          UNROLL for (int k = 0; k < N; ++k) sums[l][c * N + k] += weight * W(values.at[k]);
        }
      }
    }
    UNROLL for (int l = 0; l < LINES; ++l) {
      Pack<To, EACH> result;
      UNROLL for (int k = 0; k < EACH; ++k) result.at[k] = To(sums[l][k]);
      if (first_line + l < lines) store(target + (first_line + l) * length + place, result);
    }
  }
}
