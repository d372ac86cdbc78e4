// A JPEG's Huffman codes, decoded by a whole block.
//
// Each thread takes a stretch of the bits, and guesses that a block of samples starts there. A wrong guess soon falls
// into step with the true codes. So each thread starts again from where the one before it ended, until no end moves.
// The first is right, and so then are all. A last pass, which knows what came before, writes the coefficients.

#include "../devices/common.cuh"

using Byte = unsigned char;

constexpr int HUFFMAN_THREADS = 256, QUICK_BITS = 10, LONGEST_CODE = 16;

// What a code stands for: how many bits it and its value take, how far it moves in its block, and the value's size.
struct Step {
  unsigned short packed;  // 0 for no code

  DEVICE int bits() const { return packed & 31; }
  DEVICE int size() const { return packed >> 5 & 15; }
  DEVICE int coefficients() const { return packed >> 9; }
};

struct Code {
  Step quick[1 << QUICK_BITS];  // by the next bits, for the short codes
  int limits[LONGEST_CODE];     // by length: the first 16 bits that are past its codes
  int shifts[LONGEST_CODE];     // from a code to its symbol's place
  Byte symbols[256];

  // From a table as the file has it. False if libjpeg would refuse it.
  DEVICE bool measure(const Byte* counts) {
    int code = 0, place = 0;
    bool sound = true;
    for (int at = 0; at < LONGEST_CODE; ++at, code *= 2) {
      shifts[at] = place - code, code += counts[at], place += counts[at];
      limits[at] = code << (LONGEST_CODE - 1 - at);
      sound &= code < 2 << at;
    }
    return sound && place <= 256;
  }

  DEVICE int count() const { return shifts[LONGEST_CODE - 1] + limits[LONGEST_CODE - 1]; }

  // The code that these 16 bits start with, if it has such a length.
  template <int SHORTEST, int LONGEST> DEVICE Step find(int bits, bool for_first) const {
    int length = SHORTEST;
    UNROLL for (int at = SHORTEST - 1; at < LONGEST; ++at) length += bits >= limits[at];
    if (length > LONGEST) return {0};
    const int symbol = symbols[shifts[length - 1] + (bits >> (LONGEST_CODE - length))];
    const int zeros = symbol >> 4, size = symbol & 15, coefficients = for_first || size || zeros == 15 ? zeros + 1 : 64;
    return {static_cast<unsigned short>(coefficients << 9 | size << 5 | (length + size))};
  }
};

struct Place {
  int bit;
  short block, coefficient;  // within a unit, which has the luma's blocks and then one for each colour

  DEVICE bool differs(const Place& from) const {
    return bit != from.bit || block != from.block || coefficient != from.coefficient;
  }
};

// All threads call this.
DEVICE int sum_of_earlier_threads(int own) {
  __shared__ int by_warp[HUFFMAN_THREADS / 32];
  int sum = own;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(WHOLE_WARP, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += earlier;
  }
  __syncthreads();
  if (threadIdx.x % 32 == 31) by_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  for (int warp = 0; warp < threadIdx.x / 32; ++warp) sum += by_warp[warp];
  return sum - own;
}

struct Scan {
  const Code* codes;  // for each channel, that of the first coefficient and that of the others
  const unsigned* words;
  int luma_blocks, unit_blocks, blocks;
  short* coefficients;

  DEVICE int channel_of(int block) const { return max(block - luma_blocks + 1, 0); }

  // The codes that start before `end`. It counts the blocks that end, and gives false if a code makes no sense.
  template <bool WRITES> DEVICE bool decode(Place& place, int end, int& done) const {
    int bit = place.bit, block = place.block, k = place.coefficient;
    unsigned first = words[bit >> 5], second = words[(bit >> 5) + 1], third = words[(bit >> 5) + 2];
    const Code *later = codes + 2 * channel_of(block) + 1, *code = k ? later : later - 1;
    bool sound = true;
    while (bit < end && (!WRITES || done < blocks)) {
      const int next_block = block + 1 == unit_blocks ? 0 : block + 1;
      const Code* next_code = codes + 2 * channel_of(next_block);
      const unsigned window = __funnelshift_l(second, first, bit);
      Step step = code->quick[window >> (32 - QUICK_BITS)];
      if (!step.packed) {
        step = code->find<QUICK_BITS + 1, LONGEST_CODE>(window >> 16, k == 0);
        if (!step.packed) sound = false, step.packed = 1;
      }
      k += step.coefficients();
      if (const int size = step.size(); WRITES && size && (sound &= k <= 64)) {
        const unsigned digits = window << (step.bits() - size);
        coefficients[done * 64 + k - 1] = int(digits >> (32 - size)) - (digits >> 31 ? 0 : (1 << size) - 1);
      }
      const bool ends = k >= 64;
      code = ends ? next_code : later, later = ends ? next_code + 1 : later;
      k = ends ? 0 : k, block = ends ? next_block : block, done += ends;
      const int next = bit + step.bits();
      if ((next ^ bit) & 32) first = second, second = third, third = words[(next >> 5) + 2];
      bit = next;
    }
    place = {bit, short(block), short(k)};
    return sound;
  }

  // A block's first coefficient is coded as its difference from that of the channel's block before.
  DEVICE bool add_up_firsts() const {
    const int share = (blocks / unit_blocks / HUFFMAN_THREADS + 1) * unit_blocks;
    const int first = threadIdx.x * share, end = min(first + share, blocks);
    bool sound = true;
    for (int channel = 0; channel <= unit_blocks - luma_blocks; ++channel) {
      const int own = channel ? luma_blocks + channel - 1 : 0, count = channel ? 1 : luma_blocks;
      int sum = 0;
      for (int unit = first; unit < end; unit += unit_blocks)
        for (int at = 0; at < count; ++at) sum += coefficients[(unit + own + at) * 64];
      sum = sum_of_earlier_threads(sum);
      for (int unit = first; unit < end; unit += unit_blocks)
        for (int at = 0; at < count; ++at) {
          short& coefficient = coefficients[(unit + own + at) * 64];
          coefficient = sum += coefficient;
          sound &= sum == short(sum);
        }
    }
    return sound;
  }

  // All threads call this, on coefficients that are zero. False in some if the bits are not a whole picture's.
  DEVICE bool decode_all(int bits) const {
    __shared__ Place ends[HUFFMAN_THREADS];
    const int me = threadIdx.x, stretch = max(bits / HUFFMAN_THREADS + 1, 128), end = min((me + 1) * stretch, bits);
    Place start = {me * stretch, 0, 0};
    const bool works = start.bit < bits;
    bool moved = works;
    int done = 0;
    do {
      if (moved) {
        Place place = start;
        decode<false>(place, end, done = 0);
        ends[me] = place;
      }
      __syncthreads();
      if ((moved = works && me && start.differs(ends[me - 1]))) start = ends[me - 1];
    } while (__syncthreads_or(moved));

    done = sum_of_earlier_threads(done);
    const bool needed = works && done < blocks, sound = !needed || decode<true>(start, end, done);
    const bool finished = __syncthreads_or(needed && done == blocks && start.bit <= bits);
    return add_up_firsts() && sound && finished;
  }
};

// Drops the zero that follows each byte of 255, and writes the rest as words whose first byte is the highest.
// All threads call this. It gives the number of bytes, or -1 if a marker lies among them.
DEVICE int unstuff(const Byte* bytes, int count, unsigned* words) {
  constexpr int WARPS = HUFFMAN_THREADS / 32;
  __shared__ int kept_by[WARPS];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, share = (count / WARPS + 32) / 32 * 32;
  const int first = warp * share, end = min(first + share, count);
  int kept = 0, total = 0;
  bool marker = false;
#pragma unroll 4
  for (int at = first + lane; at < end; at += 32) {
    kept += !at || bytes[at - 1] != 255;
    marker |= bytes[at] == 255 && bytes[at + 1] != 0;
  }
  kept = warp_sum(kept);
  if (lane == 0) kept_by[warp] = kept;
  if (__syncthreads_or(marker)) return -1;
  kept = 0;
  for (int other = 0; other < WARPS; ++other) total += kept_by[other], kept += other < warp ? kept_by[other] : 0;
  for (int row = first; row < end; row += 32) {
    const int at = row + lane;
    const bool keeps = at < end && (!at || bytes[at - 1] != 255);
    const unsigned keepers = __ballot_sync(WHOLE_WARP, keeps);
    if (keeps) reinterpret_cast<Byte*>(words)[(kept + __popc(keepers & ((1u << lane) - 1))) ^ 3] = bytes[at];
    kept += __popc(keepers);
  }
  return total;
}
