#include "huffman.cuh"

// Baseline JPEGs to the pixels that libjpeg-turbo gives, bit for bit: so its whole-number inverse DCT, its triangle
// filter for the colours, and its roundings. A kernel that meets anything doubtful sets `doubt`, and the host decodes.

struct Picture {
  int channels;  // 0 if the host has decoded it, and its "file" is the pixels that are wanted
  int height, width, half_across, half_down, scan;
  struct {
    int quantiser, codes[2];
  } tables[3];  // these and `scan` are places in the file
  int file, size, first_block, blocks, top, left;

  DEVICE int luma_blocks() const { return 1 << (half_across + half_down); }
  DEVICE int unit_blocks() const { return luma_blocks() + channels - 1; }
};

// A block for each picture. 8 x 8 samples have 64 coefficients, in the file's order. `spare` is as large as `files`.
template <class Coefficient>
__global__ void __launch_bounds__(HUFFMAN_THREADS)
    jpeg_coefficients(const Picture* pictures, const Byte* files, Byte* spare, Coefficient* coefficients, int* doubt) {
  __shared__ Code codes[6];
  const Picture& picture = pictures[blockIdx.x];
  if (!picture.channels) return;
  const Byte* file = files + picture.file;
  const int me = threadIdx.x, count = 2 * picture.channels;
  auto table = [&](int at) { return file + picture.tables[at / 2].codes[at % 2]; };
  bool sound = !__syncthreads_or(me < count && !codes[me].measure(table(me)));
  for (int at = 0; at < count && sound; ++at)
    if (me < codes[at].count()) sound = (codes[at].symbols[me] = table(at)[LONGEST_CODE + me]) < 16 || at % 2;
  if ((sound = !__syncthreads_or(!sound))) {
    for (int at = 0; at < count; ++at)
      for (int bits = me; bits < 1 << QUICK_BITS; bits += HUFFMAN_THREADS)
        codes[at].quick[bits] = codes[at].find<1, QUICK_BITS>(bits << (LONGEST_CODE - QUICK_BITS), at % 2 == 0);
    short* own = coefficients + Index(picture.first_block) * 64;
    for (int at = me; at < picture.blocks * 8; at += HUFFMAN_THREADS) store(own + 8 * at, Pack<short, 8>{});
    // The room that the header took is enough to align them, and to read ahead.
    unsigned* words = reinterpret_cast<unsigned*>(spare) + (picture.file + 3) / 4;
    const int bytes = unstuff(file + picture.scan, picture.size - picture.scan - 2, words);
    __syncthreads();
    const Scan scan = {codes, words, picture.luma_blocks(), picture.unit_blocks(), picture.blocks, own};
    sound = bytes > 0 && scan.decode_all(8 * bytes);
  }
  if (!sound) *doubt = 1;
}

// Loeffler, Ligtenberg and Moschytz's transform, with factors of 13 bits. The results lose their last SHIFT bits.
template <int STEP, int SHIFT> DEVICE void inverse_dct(int* v) {
  const int turn = (v[2 * STEP] + v[6 * STEP]) * 4433;
  const int outer = turn + v[2 * STEP] * 6270, inner = turn - v[6 * STEP] * 15137;
  const int sum = (v[0] + v[4 * STEP]) * 8192 + (1 << (SHIFT - 1)), gap = sum - v[4 * STEP] * 16384;
  const int even[4] = {sum + outer, gap + inner, gap - inner, sum - outer};
  const int a = v[STEP], b = v[3 * STEP], c = v[5 * STEP], d = v[7 * STEP], all = (a + b + c + d) * 9633;
  const int ad = (a + d) * -7373, bc = (b + c) * -20995, bd = all - (b + d) * 16069, ac = all - (a + c) * 3196;
  const int odd[4] = {a * 12299 + ad + ac, b * 25172 + bc + bd, c * 16819 + bc + ac, d * 2446 + ad + bd};
  UNROLL for (int at = 0; at < 4; ++at) {
    v[at * STEP] = (even[at] + odd[at]) >> SHIFT;
    v[(7 - at) * STEP] = (even[at] - odd[at]) >> SHIFT;
  }
}

// The file's order zigzags along the diagonals, from the top left.
DEVICE constexpr int zigzag(int row, int column) {
  const bool late = row + column > 7;
  if (late) row = 7 - row, column = 7 - column;
  const int diagonal = row + column, at = diagonal * (diagonal + 1) / 2 + (diagonal % 2 ? row : column);
  return late ? 63 - at : at;
}

template <int BITS> DEVICE bool fit(const int (&values)[64]) {
  unsigned all = 0;
  UNROLL for (int at = 0; at < 64; ++at) all |= values[at] + (1 << (BITS - 1));
  return !(all >> BITS);
}

// `parts` blocks for each picture. A thread's 64 samples replace the first half of its coefficients.
template <class Coefficient>
__global__ void jpeg_samples(Index parts, const Picture* pictures, const Byte* files, Coefficient* coefficients,
                             int* doubt) {
  __shared__ int quantisers[3][65];
  const Picture& picture = pictures[blockIdx.x / int(parts)];
  if (!picture.channels) return;
  for (int at = threadIdx.x; at < 3 * 64; at += blockDim.x)
    quantisers[at / 64][at % 64] = files[picture.file + picture.tables[at / 64].quantiser + at % 64];
  __syncthreads();
  for (int block = blockIdx.x % int(parts) * blockDim.x + threadIdx.x; block < picture.blocks;
       block += parts * blockDim.x) {
    short* own = coefficients + Index(picture.first_block + block) * 64;
    const int* quantiser = quantisers[max(block % picture.unit_blocks() - picture.luma_blocks() + 1, 0)];
    Pack<short, 8> packs[8];
    int v[64];
    UNROLL for (int at = 0; at < 8; ++at) packs[at] = load<8>(own + 8 * at);
    UNROLL for (int at = 0; at < 64; ++at) {
      const int k = zigzag(at / 8, at % 8);
      v[at] = packs[k / 8].at[k % 8] * quantiser[k];
    }
    // Past these sizes, which no picture gives, libjpeg-turbo's results depend on the processor.
    bool sound = fit<14>(v);
    UNROLL for (int column = 0; column < 8; ++column) inverse_dct<8, 11>(v + column);
    sound &= fit<14>(v);
    UNROLL for (int row = 0; row < 8; ++row) inverse_dct<1, 18>(v + 8 * row);
    if (!(sound && fit<10>(v))) *doubt = 1;
    UNROLL for (int part = 0; part < 4; ++part) {
      Pack<unsigned, 4> words = {};
      UNROLL for (int at = 0; at < 16; ++at) {
        words.at[at / 4] |= min(max(v[16 * part + at] + 128, 0), 255) << at % 4 * 8;
      }
      store(reinterpret_cast<unsigned*>(own) + 4 * part, words);
    }
  }
}

// Pixels are grey bytes, or words with red in the lowest byte.
template <class Pixel> struct Samples {
  const Byte* blocks;
  int channels, height, width, across, down, unit_blocks;

  DEVICE const Byte* at(int unit_row, int unit_column, int block, int y, int x) const {
    const int unit = unit_row * (((width - 1) >> (3 + across)) + 1) + unit_column;
    return blocks + (unit * unit_blocks + block) * 128 + (y & 7) * 8 + (x & 7);
  }

  // Blue, and red in the upper half.
  DEVICE unsigned colours(int y, int x) const {
    const Byte* blue = at(y >> 3, x >> 3, unit_blocks - 2, y, x);
    return blue[0] | blue[128] << 16;
  }

  static DEVICE int neighbour(int place, int size) {
    return min(max((place >> 1) + (place & 1) * 2 - 1, 0), (size - 1) >> 1);
  }

  DEVICE unsigned enlarged_colours(int y, int x) const {
    if (!across) return colours(y, x);
    const int beside = neighbour(x, width);
    auto row = [&](int own) { return 3 * colours(own, x >> 1) + colours(own, beside); };
    if (!down) return (row(y) + (1 + (x & 1)) * 0x10001) >> 2;
    return (3 * row(y >> 1) + row(neighbour(y, height)) + (8 - (x & 1)) * 0x10001) >> 4;
  }

  DEVICE unsigned pixel(int y, int x) const {
    const int luma = *at(y >> (3 + down), x >> (3 + across), (y >> 3 & down) * 2 + (x >> 3 & across), y, x);
    if (sizeof(Pixel) == 1 || channels == 1) return luma * 0x10101;
    const unsigned both = enlarged_colours(y, x);
    const int blue = int(both & 255) - 128, red = int(both >> 16 & 255) - 128;
    auto level = [&](int tint) { return min(max(luma + ((tint + 32768) >> 16), 0), 255); };
    return level(91881 * red) | level(-22554 * blue - 46802 * red) << 8 | level(116130 * blue) << 16;
  }
};

// The two old pixels under a new one, and their weights, as in resize.py.
struct Taps {
  int places[2], weights[2];

  DEVICE Taps(int at, int old, int size, bool clamp) {
    float centre = __dmul_rn(at + 0.5, 1 / (double(size) / old)) - 0.5;
    if (clamp) centre = min(max(centre, 0.f), old - 1.f);
    const float below = floorf(centre), share = centre - below;
    UNROLL for (int tap = 0; tap < 2; ++tap) places[tap] = min(max(int(below) + tap, 0), old - 1);
    weights[0] = rintf((1 - share) * 2048), weights[1] = rintf(share * 2048);
  }
};

// `parts` blocks for each picture's window of `height` by `width`. With RESIZES, that is in a picture of the new size.
template <class Pixel, bool RESIZES>
__global__ void jpeg_pixels(Index parts, const Picture* pictures, const Byte* files, const Byte* blocks, Pixel* out,
                            Index height, Index width, Index new_height, Index new_width) {
  const Picture picture = pictures[blockIdx.x / int(parts)];
  const Samples<Pixel> samples = {blocks + Index(picture.first_block) * 128,
                                  picture.channels,
                                  picture.height,
                                  picture.width,
                                  picture.half_across,
                                  picture.half_down,
                                  picture.unit_blocks()};
  const int count = height * width;
  out += Index(blockIdx.x / int(parts)) * count;
  for (int at = blockIdx.x % int(parts) * blockDim.x + threadIdx.x; at < count; at += parts * blockDim.x) {
    const int y = picture.top + at / int(width), x = picture.left + at % int(width);
    if (!picture.channels) {
      out[at] = reinterpret_cast<const Pixel*>(files + picture.file)[at];
    } else if (!RESIZES) {
      out[at] = samples.pixel(y, x);
    } else {
      const Taps rows(y, picture.height, new_height, false), columns(x, picture.width, new_width, true);
      int sums[3] = {2, 2, 2};
      UNROLL for (int tap = 0; tap < 2; ++tap) {
        const unsigned left = samples.pixel(rows.places[tap], columns.places[0]);
        const unsigned right = samples.pixel(rows.places[tap], columns.places[1]);
        UNROLL for (int c = 0; c < 3; ++c) {
          const int mixed = (left >> 8 * c & 255) * columns.weights[0] + (right >> 8 * c & 255) * columns.weights[1];
          sums[c] += (mixed >> 4) * rows.weights[tap] >> 16;
        }
      }
      out[at] = sums[0] >> 2 | sums[1] >> 2 << 8 | sums[2] >> 2 << 16;
    }
  }
}
