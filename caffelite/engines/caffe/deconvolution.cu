// Deconvolution with few channels in a group, by its definition, in either layout. A row of the top meets TAPS rows of
// the kernel, a stride apart. So a thread takes R rows of the bottom, or R of the top that are a stride apart, and
// uses each weight R times and each value TAPS times. Offsets within an image fit 32 bits.
#include "teams.cuh"

struct Axis {
  int below, above, kernel, pad, stride;
};

struct Geometry {
  Axis down, across;
  int images, groups, inputs, outputs;  // the last two are a group's channels
};

// The steps in one image, or among one input's weights.
template <bool LAST> struct Steps {
  int channel, row, column, image;
  DEVICE Steps(int channels, int height, int width)
      : channel(LAST ? 1 : height * width),
        row(LAST ? width * channels : width),
        column(LAST ? channels : 1),
        image(channels * height * width) {}
};

// A thread's place, counted in memory's order.
template <bool LAST> struct Place {
  Index image;
  int channel, row, column;
  DEVICE Place(Index at, int channels, int height, int width) {
    const auto next = [&](int size) {
      const Index before = at;
      at = quotient(at, size);
      return int(before - at * size);
    };
    if (LAST) channel = next(channels);
    column = next(width), row = next(height);
    if (!LAST) channel = next(channels);
    image = at;
  }
};

template <bool LAST> struct Layout {
  Steps<LAST> below, above, weights;
  DEVICE Layout(const Geometry& g)
      : below(g.groups * g.inputs, g.down.below, g.across.below),
        above(g.groups * g.outputs, g.down.above, g.across.above),
        weights(g.outputs, g.down.kernel, g.across.kernel) {}
};

// A thread takes M of a group's outputs. `lines` counts the strips of R rows, times the stride.
template <class T, bool LAST, int TAPS, int R, int M, Rectifier ACT>
__global__ void __launch_bounds__(256)
    deconvolve(Index threads, const Geometry g, Index lines, const Coefficients<Wide<T>> coefficients, double slope,
               const T* __restrict__ x, const T* __restrict__ weights, T* __restrict__ y) {
  using W = Wide<T>;
  const Layout<LAST> steps(g);
  FOR_EACH(thread, threads) {
    const Place<LAST> at(thread, g.groups * g.outputs / M, lines, g.across.above);
    const int channel = at.channel * M, group = unsigned(channel) / g.outputs, stride = g.down.stride;
    const int strip = unsigned(at.row) / stride, phase = at.row - strip * stride;
    const int base = strip * R + g.down.pad / stride,
              last_column = unsigned(at.column + g.across.pad) / g.across.stride;
    const int first_tap = at.column + g.across.pad - last_column * g.across.stride;
    const T* image = x + at.image * steps.below.image;
    W sums[M][R] = {};
    for (int column = last_column, tap = first_tap; column >= 0 && tap < g.across.kernel;
         --column, tap += g.across.stride) {
      if (column >= g.across.below) continue;
      for (int input = group * g.inputs; input < (group + 1) * g.inputs; ++input) {
        const int corner = input * steps.below.channel + column * steps.below.column;
        const int own = input * steps.weights.image + (channel - group * g.outputs) * steps.weights.channel +
                        tap * steps.weights.column;
        W values[R + TAPS - 1];
        UNROLL for (int r = 0; r < R + TAPS - 1; ++r) {
          const int row = base + r - (TAPS - 1);
          values[r] = unsigned(row) < g.down.below ? W(image[corner + row * steps.below.row]) : W(0);
        }
        UNROLL for (int t = 0; t < TAPS; ++t) if (t < TAPS - 1 || phase + t * stride < g.down.kernel) {
          UNROLL for (int m = 0; m < M; ++m) {
            const W weight = weights[own + m * steps.weights.channel + (phase + t * stride) * steps.weights.row];
            UNROLL for (int r = 0; r < R; ++r) sums[m][r] += weight * values[r + TAPS - 1 - t];
          }
        }
      }
    }
    T* to = y + at.image * steps.above.image + at.column * steps.above.column;
    UNROLL for (int m = 0; m < M; ++m) {
      const Epilogue<W, 1, true, ACT> after(coefficients, channel + m, slope);
      UNROLL for (int r = 0; r < R; ++r) {
        const int row = (base + r) * stride + phase - g.down.pad;
        if (unsigned(row) < g.down.above)
          to[(channel + m) * steps.above.channel + row * steps.above.row] =
              T(after.activate(sums[m][r] + after.bias[0], 0));
      }
    }
  }
}

// A thread takes M of a group's inputs. A `team` of neighbouring threads, up to a warp, shares the kernel's columns.
template <class T, bool LAST, int TAPS, int R, int M>
__global__ void __launch_bounds__(256) deconvolve_backward(const Geometry g, Index team, const T* __restrict__ dy,
                                                           const T* __restrict__ weights, T* __restrict__ dx) {
  using W = Wide<T>;
  const Layout<LAST> steps(g);
  const Index thread = blockIdx.x * Index(256) + threadIdx.x;
  const Place<LAST> at(quotient(thread, team), g.groups * g.inputs / M, (g.down.below + R - 1) / R, g.across.below);
  const int member = threadIdx.x & (team - 1), input = at.channel * M, stride = g.down.stride;
  const T* image = dy + at.image * steps.above.image + input / g.inputs * g.outputs * steps.above.channel;
  W sums[M][R] = {};
  for (int tap = member; tap < g.across.kernel && at.image < g.images; tap += team) {
    const int column = at.column * g.across.stride - g.across.pad + tap;
    if (unsigned(column) >= g.across.above) continue;
    for (int output = 0; output < g.outputs; ++output) {
      const int corner = output * steps.above.channel + column * steps.above.column;
      const int own = input * steps.weights.image + output * steps.weights.channel + tap * steps.weights.column;
      for (int phase = 0; phase < min(stride, g.down.kernel); ++phase) {
        W diffs[R + TAPS - 1];
        UNROLL for (int r = 0; r < R + TAPS - 1; ++r) {
          const int row = (at.row * R + r) * stride + phase - g.down.pad;
          diffs[r] = unsigned(row) < g.down.above ? W(image[corner + row * steps.above.row]) : W(0);
        }
        UNROLL for (int t = 0; t < TAPS; ++t) if (t < TAPS - 1 || phase + t * stride < g.down.kernel) {
          UNROLL for (int m = 0; m < M; ++m) {
            const W weight = weights[own + m * steps.weights.image + (phase + t * stride) * steps.weights.row];
            UNROLL for (int r = 0; r < R; ++r) sums[m][r] += weight * diffs[r + t];
          }
        }
      }
    }
  }
  team_sum<M * R>(sums[0], (team - 1) & 31);
  if (member || at.image >= g.images) return;
  T* to = dx + at.image * steps.below.image + input * steps.below.channel + at.column * steps.below.column;
  UNROLL for (int m = 0; m < M; ++m) UNROLL for (int r = 0; r < R; ++r) {
    const int row = at.row * R + r;
    if (row < g.down.below) to[m * steps.below.channel + row * steps.below.row] = T(sums[m][r]);
  }
}

// A thread takes TAPS weights between each of I inputs and O outputs, over one split of the top's rows that meet them.
// `partials` are in Caffe's order.
template <class T, bool LAST, int TAPS, int I, int O>
__global__ void __launch_bounds__(256)
    deconvolve_weights(Index threads, const Geometry g, Index splits, const T* __restrict__ x, const T* __restrict__ dy,
                       Wide<T>* partials) {
  using W = Wide<T>;
  const Layout<LAST> steps(g);
  const int stride = g.down.stride, inputs = g.groups * g.inputs, lines = g.down.below + TAPS - 1;
  FOR_EACH(thread, threads) {
    const Place<LAST> at(thread, inputs / I * (g.outputs / O), min(stride, g.down.kernel), g.across.kernel);
    const int input = at.channel / (g.outputs / O) * I, output = at.channel % (g.outputs / O) * O;
    const int above = input / g.inputs * g.outputs + output, shift = at.column - g.across.pad, step = g.across.stride;
    const int first = shift < 0 ? (step - 1 - shift) / step : 0;
    const int end = min(g.across.below, (g.across.above - shift + step - 1) / step);
    W sums[I][O][TAPS] = {};
    for (Index all = at.image; all < Index(g.images) * lines; all += splits) {
      const Index image = quotient(all, lines);
      const int line = all - image * lines, row = line * stride + at.row - g.down.pad;
      if (unsigned(row) >= g.down.above) continue;
      const T* diffs = dy + image * steps.above.image + above * steps.above.channel + row * steps.above.row;
      const T* values = x + image * steps.below.image + input * steps.below.channel;
#pragma unroll 4
      for (int column = first; column < end; ++column) {
        W diff[O];
        UNROLL for (int o = 0; o < O; ++o) diff[o] =
            diffs[o * steps.above.channel + (column * step + shift) * steps.above.column];
        UNROLL for (int i = 0; i < I; ++i) UNROLL for (int t = 0; t < TAPS; ++t) {
          const int from = i * steps.below.channel + (line - t) * steps.below.row + column * steps.below.column;
          const W value = unsigned(line - t) < g.down.below ? W(values[from]) : W(0);
          UNROLL for (int o = 0; o < O; ++o) sums[i][o][t] += diff[o] * value;
        }
      }
    }
    UNROLL for (int i = 0; i < I; ++i) UNROLL for (int o = 0; o < O; ++o) UNROLL for (int t = 0; t < TAPS; ++t) {
      const Index pair = (at.image * inputs + input + i) * g.outputs + output + o;
      const int row = at.row + t * stride;
      if (row < g.down.kernel) partials[(pair * g.down.kernel + row) * g.across.kernel + at.column] = sums[i][o][t];
    }
  }
}
