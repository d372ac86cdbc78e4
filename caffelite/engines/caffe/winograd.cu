// The transforms of Winograd's F(4 x 4, 3 x 3), on channels-last float32: y = At [(G w Gt) * (Bt x B)] A.
// A thread takes one channel of one tile, so that a warp's loads and stores are neighbours.
#include "channels.cuh"

// Interpolating here and at infinity gives a fifth of the error of the usual 0, 1, -1, 2 and -2.
DEVICE constexpr double point(int j) { return j == 0 ? 0 : (j < 3 ? 0.75 : 1.5) * (j % 2 ? 1 : -1); }
DEVICE constexpr double power(double base, int exponent) { return exponent ? base * power(base, exponent - 1) : 1; }

enum Kind { A, BT, G };
template <Kind KIND> constexpr int COLUMNS = KIND == A ? 4 : KIND == BT ? 6 : 3;

template <Kind KIND> struct Matrix {
  float at[6][6] = {};

  DEVICE constexpr Matrix() {
    for (int j = 0; j < 6; ++j) {
      // The polynomial whose roots are the other points, and its value at this one.
      double coefficients[6] = {1}, value = 1;
      for (int other = 0; other < 5; ++other) {
        if (other == j) continue;
        for (int i = 5; i >= 0; --i) coefficients[i] = (i ? coefficients[i - 1] : 0) - point(other) * coefficients[i];
        if (j < 5) value *= point(j) - point(other);
      }
      for (int i = 0; i < COLUMNS<KIND>; ++i) {
        const double powers = j < 5 ? power(point(j), i) : i == COLUMNS<KIND> - 1;
        at[j][i] = KIND == BT ? coefficients[i] : KIND == A ? powers : powers / value;
      }
    }
  }
};

// put(M get() Mt), where M is the matrix, or with BACK its transpose.
template <Kind KIND, bool BACK, class Get, class Put> DEVICE void transform(Get get, Put put) {
  constexpr Matrix<KIND> m;
  constexpr int FROM = BACK ? 6 : COLUMNS<KIND>, TO = BACK ? COLUMNS<KIND> : 6;
  float given[FROM][FROM];
  UNROLL for (int at = 0; at < FROM * FROM; ++at) given[at / FROM][at % FROM] = get(at / FROM, at % FROM);
  UNROLL for (int i = 0; i < TO; ++i) {
    float row[FROM] = {};
    UNROLL for (int k = 0; k < FROM; ++k) if (const float factor = BACK ? m.at[k][i] : m.at[i][k]) {
      UNROLL for (int l = 0; l < FROM; ++l) row[l] += factor * given[k][l];
    }
    UNROLL for (int j = 0; j < TO; ++j) {
      float sum = 0;
      UNROLL for (int l = 0; l < FROM; ++l) if (const float factor = BACK ? m.at[l][j] : m.at[j][l]) sum +=
          factor * row[l];
      put(i, j, sum);
    }
  }
}

// One side of a convolution, and the `count` tiles from `first` that a launch covers. Their spectra are
// (36, groups, count, channels of a group).
struct Side {
  Index images, height, width, channels, gap, groups, top_pad, left_pad, down, across, first, count;
};

struct Tile {
  Index pixel, spectrum;  // where its corner would be in the images, and its first term in the spectra
  int channel, top, left, height, width;

  DEVICE Tile(const Side& s, Index thread) : width(s.width) {
    const Index number = quotient(thread, s.channels), depth = quotient(s.channels, s.groups);
    const Index line = quotient(s.first + number, s.across), image = quotient(line, s.down);
    channel = thread - number * s.channels;
    const Index group = quotient(channel, depth);
    top = 4 * (line - image * s.down) - s.top_pad, left = 4 * (s.first + number - line * s.across) - s.left_pad;
    height = image < s.images ? s.height : 0;  // the last launch may have tiles to spare
    pixel = (image * s.height + top) * s.width + left;
    spectrum = (group * s.count + number - group) * depth + channel;
  }
  DEVICE bool has(int i, int j) const { return unsigned(top + i) < height && unsigned(left + j) < width; }
  DEVICE Index at(int i, int j, Index pitch) const { return pixel * pitch + channel + i * (width * pitch) + j * pitch; }
};

// BT for the images that the kernel slides over, and A for the diff of its results.
template <Kind KIND>
__global__ void to_spectra(Index threads, const Side s, const float* __restrict__ images, float* spectra) {
  FOR_EACH(thread, threads) {
    const Tile tile(s, thread);
    transform<KIND, false>([&](int i, int j) { return tile.has(i, j) ? images[tile.at(i, j, s.channels + s.gap)] : 0; },
                           [&](int i, int j, float term) { spectra[(i * 6 + j) * threads + tile.spectrum] = term; });
  }
}

// `addend` may be null.
template <Rectifier ACT>
__global__ void from_spectra(Index threads, const Side s, const Coefficients<float> coefficients, double slope,
                             const float* spectra, const float* __restrict__ addend, float* __restrict__ images) {
  FOR_EACH(thread, threads) {
    const Tile tile(s, thread);
    const Epilogue<float, 1, true, ACT> own(coefficients, tile.channel, slope);
    transform<A, true>([&](int i, int j) { return spectra[(i * 6 + j) * threads + tile.spectrum]; },
                       [&](int i, int j, float sum) {
                         if (!tile.has(i, j)) return;
                         const float more = addend ? addend[tile.at(i, j, s.channels)] : 0;
                         images[tile.at(i, j, s.channels + s.gap)] = own.activate(own.affine(sum, 0) + more, 0);
                       });
  }
}

// From (filters, 3, 3, depth) to (36, filters, depth). The data's gradient wants the kernel turned round.
template <bool TURNED>
__global__ void weight_spectra(Index threads, Index depth, const float* weights, float* spectra) {
  FOR_EACH(thread, threads) {
    const float* own = weights + thread + quotient(thread, depth) * 8 * depth;
    transform<G, false>([&](int i, int j) { return own[(TURNED ? 8 - i * 3 - j : i * 3 + j) * depth]; },
                        [&](int i, int j, float term) { spectra[(i * 6 + j) * threads + thread] = term; });
  }
}

// From (36, groups, splits, `each` pairs of a filter and a channel) to Caffe's layout.
template <class>
__global__ void add_weight_spectra(Index threads, Index each, Index splits, const float* spectra, float* gradient) {
  FOR_EACH(thread, threads) {
    const float* own = spectra + thread + quotient(thread, each) * (splits - 1) * each;
    float sums[36] = {};
    for (Index split = 0; split < splits; ++split)
      UNROLL for (int term = 0; term < 36; ++term) sums[term] += own[term * threads * splits + split * each];
    transform<G, true>([&](int i, int j) { return sums[i * 6 + j]; },
                       [&](int i, int j, float sum) { gradient[thread * 9 + i * 3 + j] += sum; });
  }
}
