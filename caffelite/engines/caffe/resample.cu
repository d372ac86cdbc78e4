// Planes are (outer, height, width, depth). A thread takes N values at one pixel: neighbours in depth if PACKED, and
// otherwise one from each of N planes. Each output gathers its inputs, so the transpose is the same kernel.
#include "../../devices/common.cuh"

struct Geometry {
  Index outer, height, width, depth, source_height, source_width;
};

// One output's inputs along an axis. A table's rows are the first inputs, their counts, and then the weights; a null
// table leaves the axis as it is.
template <class W> struct Band {
  const W* weights;
  int first, count, outputs;
  DEVICE Band(const W* table, int output, int outputs)
      : weights(table ? table + 2 * outputs + output : nullptr),
        first(table ? int(table[output]) : output),
        count(table ? int(table[outputs + output]) : 1),
        outputs(outputs) {}
  DEVICE W weight(int tap) const { return weights ? weights[Index(tap) * outputs] : 1; }
};

// No band is longer than TAPS, unless that is 0.
template <class From, class To, int N, bool PACKED, int TAPS>
__global__ void resample(Index threads, const Geometry g, const Wide<From>* down, const Wide<From>* across,
                         const From* __restrict__ source, To* __restrict__ target) {
  using W = Wide<From>;
  const Index depths = PACKED ? g.depth / N : g.depth, line = g.source_width * g.depth;
  const Index source_plane = g.source_height * line, plane = g.height * g.width * g.depth;
  FOR_EACH(thread, threads) {
    const Index pixel = quotient(thread, depths), row = quotient(pixel, g.width), planes = quotient(row, g.height);
    const Index outer = planes * (PACKED ? 1 : N), depth = (thread - pixel * depths) * (PACKED ? N : 1);
    const Band<W> rows(down, row - planes * g.height, g.height), columns(across, pixel - row * g.width, g.width);
    const From* corner = source + outer * source_plane + rows.first * line + columns.first * g.depth + depth;
    const int present = PACKED ? N : min(Index(N), g.outer - outer);
    W sums[N] = {};
    const auto take = [&](int i, int j) {
      const W weight = rows.weight(i) * columns.weight(j);
      const From* from = corner + i * line + j * g.depth;
      if constexpr (PACKED) {
        const auto values = load<N>(from);
        UNROLL for (int k = 0; k < N; ++k) sums[k] += weight * W(values.at[k]);
      } else {
        UNROLL for (int k = 0; k < N; ++k) if (k < present) sums[k] += weight * W(from[k * source_plane]);
      }
    };
    if constexpr (TAPS > 0) {
      UNROLL for (int i = 0; i < TAPS; ++i) UNROLL for (int j = 0; j < TAPS; ++j) {
        if (i < rows.count && j < columns.count) take(i, j);
      }
    } else {
#pragma unroll 4
      for (int tap = 0, i = 0, j = 0; tap < rows.count * columns.count; ++tap) {
        take(i, j);
        if (++j == columns.count) j = 0, ++i;
      }
    }
    To* to = target + outer * plane + (pixel - planes * g.height * g.width) * g.depth + depth;
    if constexpr (PACKED) {
      Pack<To, N> result;
      UNROLL for (int k = 0; k < N; ++k) result.at[k] = To(sums[k]);
      store(to, result);
    } else {
      UNROLL for (int k = 0; k < N; ++k) if (k < present) to[k * plane] = To(sums[k]);
    }
  }
}
