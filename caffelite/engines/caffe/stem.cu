// A first layer, straight from float32 planes. A block keeps the weights in shared memory, and takes one tile of 256
// pixels after another. It narrows the patch under a tile and interleaves its channels, so that each row of a window
// is a run of whole words.
#include "direct.cuh"

struct Geometry {
  int height, width, output_height, output_width, pad_down, pad_across, filters, y_pixel;
};

// DEPTH is CHANNELS, or one more where windows would otherwise start in the middle of a word. PRODUCTS of 8 filters.
template <class T, int CHANNELS, int DEPTH, int HEIGHT, int WIDTH, int DOWN, int ACROSS, int TILE_WIDTH, int PRODUCTS>
__global__ void __launch_bounds__(256, PRODUCTS > 4 ? 2 : 3)
    stem(Index tiles, const Geometry g, const float* x, const Arguments<T> given) {
  constexpr int TILE_HEIGHT = 256 / TILE_WIDTH, RUN = (WIDTH * DEPTH + 1) / 2, STEPS = (HEIGHT * RUN + 7) / 8;
  constexpr int ROWS = (TILE_HEIGHT - 1) * DOWN + HEIGHT, COLUMNS = (TILE_WIDTH - 1) * ACROSS + WIDTH;
  constexpr int PITCH = (COLUMNS * DEPTH + 1) / 2, STRIDE = ACROSS * DEPTH / 2, WEIGHT_WORDS = STEPS * PRODUCTS * 64;
  extern __shared__ __align__(16) unsigned words[];
  __shared__ __align__(16) float biases[8 * PRODUCTS], slopes[8 * PRODUCTS];
  unsigned* const patch = words + WEIGHT_WORDS;
  const int me = threadIdx.x, lane = me % 32, quad = lane % 4, first_pixel = me / 32 * 32 + lane / 4;

  // In the order in which lanes load them: by step, pair of products and lane.
#pragma unroll 10
  for (int at = me; at < WEIGHT_WORDS; at += 256) {
    const int word = at / (PRODUCTS * 64) * 8 + at % 2 * 4 + at / 4 % 4, row = word / RUN;
    const int filter = filter_at(at / 128 % (PRODUCTS / 2) * 2 + at / 2 % 2, at / 16 % 8);
    unsigned pair = 0;
    UNROLL for (int k = 0; k < 2; ++k) {
      const int column = (word % RUN * 2 + k) / DEPTH, channel = (word % RUN * 2 + k) % DEPTH;
      const bool real = filter < g.filters && row < HEIGHT && column < WIDTH && channel < CHANNELS;
      const unsigned bits =
          given.weights[real ? ((filter * HEIGHT + row) * WIDTH + column) * CHANNELS + channel : 0].bits;
      pair |= real ? bits << 16 * k : 0;
    }
    words[at] = pair;
  }
  for (int at = me; at < ROWS * PITCH; at += 256) patch[at] = 0;
  if (me < 8 * PRODUCTS) {
    biases[me] = given.bias && me < g.filters ? given.bias[me] : 0;
    slopes[me] = given.slopes && me < g.filters ? given.slopes[me] : given.slope;
  }
  await_earlier_kernels();

  const unsigned across = (g.output_width + TILE_WIDTH - 1) / TILE_WIDTH;
  const unsigned down = (g.output_height + TILE_HEIGHT - 1) / TILE_HEIGHT;
  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int image = tile / across / down, top = tile / across % down * TILE_HEIGHT, left = tile % across * TILE_WIDTH;
    const float* planes = x + Index(image) * CHANNELS * g.height * g.width;
    constexpr int TURNS = (ROWS * COLUMNS + 255) / 256, BATCHES = (TURNS + 7) / 8,
                  AT_ONCE = (TURNS + BATCHES - 1) / BATCHES;
#pragma unroll 1
    for (int start = me; start < TURNS * 256; start += AT_ONCE * 256) {
      float values[AT_ONCE][CHANNELS];
      UNROLL for (int turn = 0; turn < AT_ONCE; ++turn) {
        const int at = start + turn * 256;
        const unsigned row = top * DOWN - g.pad_down + at / COLUMNS,
                       column = left * ACROSS - g.pad_across + at % COLUMNS;
        const bool inside = at < ROWS * COLUMNS && row < g.height && column < g.width;
        UNROLL for (int c = 0; c < CHANNELS; ++c) values[turn][c] =
            inside ? planes[(c * g.height + row) * g.width + column] : 0;
      }
      if (start == me) __syncthreads();  // the last tile is done with the patch
      UNROLL for (int turn = 0; turn < AT_ONCE; ++turn) if (const int at = start + turn * 256; at < ROWS * COLUMNS) {
        T* pixel = reinterpret_cast<T*>(patch + at / COLUMNS * PITCH) + at % COLUMNS * DEPTH;
        UNROLL for (int c = 0; c < CHANNELS; ++c) pixel[c] = T(values[turn][c]);
      }
    }
    if (const unsigned next = tile + gridDim.x; next < tiles) {  // so that its loads find their lines in the L2 cache
      constexpr int LINES = COLUMNS / 16 + 2;
      const Index plane = next / across / down * CHANNELS;
#pragma unroll 1
      for (int at = me; at < CHANNELS * ROWS * LINES; at += 256) {
        const unsigned row = next / across % down * TILE_HEIGHT * DOWN - g.pad_down + at / LINES % ROWS;
        const unsigned column = next % across * TILE_WIDTH * ACROSS - g.pad_across + min(at % LINES * 16, COLUMNS - 1);
        if (row < g.height && column < g.width)
          prefetch(x + ((plane + at / LINES / ROWS) * g.height + row) * g.width + column);
      }
    }
    __syncthreads();
    if (top + me / 32 * 32 / TILE_WIDTH >= g.output_height) continue;

    const unsigned* corner = patch + first_pixel / TILE_WIDTH * DOWN * PITCH + first_pixel % TILE_WIDTH * STRIDE;
    UNROLL for (int pass = 0; pass < PRODUCTS; pass += 8) {  // the sums of more products would not fit the registers
      float sums[4][16];
      UNROLL for (int k = 0; k < 16; ++k) UNROLL for (int s = 0; s < 4; ++s) if (pass + k / 2 < PRODUCTS) sums[s][k] =
          biases[8 * pass + k / 8 * 32 + quad * 8 + k % 8];
#pragma unroll 2
      for (int step = 0; step < STEPS; ++step) {
        unsigned a[4][2];
        UNROLL for (int h = 0; h < 2; ++h) {
          const unsigned word = min(step * 8 + h * 4 + quad, HEIGHT * RUN - 1), at = word + word / RUN * (PITCH - RUN);
          UNROLL for (int s = 0; s < 4; ++s) a[s][h] =
              corner[at + 8 * s / TILE_WIDTH * DOWN * PITCH + 8 * s % TILE_WIDTH * STRIDE];
        }
        UNROLL for (int j = 0; j < 8 && pass + j < PRODUCTS; j += 2) {
          const uint4 four = reinterpret_cast<const uint4*>(words)[(step * PRODUCTS + pass + j) * 16 + lane];
          const unsigned b[] = {four.x, four.y, four.z, four.w};
          UNROLL for (int s = 0; s < 4; s += 2) UNROLL for (int k = 0; k < 2; ++k)
              multiply(sums[s] + 2 * (j + k), sums[s + 1] + 2 * (j + k), a[s], a[s + 1], b + 2 * k, T());
        }
      }
      UNROLL for (int s = 0; s < 4; ++s) UNROLL for (int j = 0; j < 8 && pass + j < PRODUCTS; j += 4) {
        const int row = top + (first_pixel + 8 * s) / TILE_WIDTH, column = left + (first_pixel + 8 * s) % TILE_WIDTH;
        const int filter = 8 * (pass + j) + quad * 8, pixel = (image * g.output_height + row) * g.output_width + column;
        const uint4 result = activated(sums[s] + 2 * j, given, [&](int k) { return slopes[filter + k]; });
        if (row < g.output_height && column < g.output_width && filter < g.filters)
          *reinterpret_cast<uint4*>(given.y + Index(pixel) * g.y_pixel + filter) = result;
      }
    }
  }
}
