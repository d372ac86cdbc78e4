// A JPEG's Huffman codes, decoded by a whole block.
//
// Each thread takes a stretch of the bits, and guesses that a block of samples starts there. A wrong guess soon falls
// into step with the true codes. So each thread starts again from where the one before it ended, until no end moves.
// The first is right, and so then are all. A last pass, which knows what came before, writes the coefficients.

#include "../devices/common.cuh"

using Byte = unsigned char;

constexpr int HUFFMAN_THREADS = 256, QUICK_BITS = 10, LONGEST_CODE = 16;

struct Code {
  unsigned short quick[1 << QUICK_BITS];  // by the next bits, as `find` gives it; 0 for a longer code
  int limits[LONGEST_CODE];               // by length: the first 16 bits that are past its codes
  int shifts[LONGEST_CODE];               // from a code to its symbol's place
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

  // 256 times the code's length plus its symbol, or 0 if these 16 bits start with no code of such a length.
  template <int SHORTEST, int LONGEST> DEVICE int find(int bits) const {
    int length = SHORTEST;
    UNROLL for (int at = SHORTEST - 1; at < LONGEST; ++at) length += bits >= limits[at];
    return length > LONGEST ? 0 : length << 8 | symbols[shifts[length - 1] + (bits >> (LONGEST_CODE - length))];
  }
};

struct Place {
  int bit;
  short block, coefficient;  // within a unit, which has the luma's blocks and then one for each colour

  DEVICE bool differs(const Place& from) const {
    return bit != from.bit || block != from.block || coefficient != from.coefficient;
  }
};

// A block's first coefficient is coded as its difference from that of the channel's block before.
struct Totals {
  int blocks, luma, blue, red;
};

struct Scan {
  const Code* codes;  // for each channel, that of the first coefficient and that of the others
  const unsigned* words;
  int luma_blocks, unit_blocks, blocks;

  // The codes that start before `end`. False if it writes and one makes no sense.
  template <bool WRITES> DEVICE bool decode(Place& place, int end, Totals& totals, short* coefficients) const {
    int bit = place.bit, block = place.block, k = place.coefficient;
    unsigned first = words[bit >> 5], second = words[(bit >> 5) + 1], third = words[(bit >> 5) + 2];
    bool sound = true;
    while (bit < end && (!WRITES || totals.blocks < blocks)) {
      const int channel = max(block - luma_blocks + 1, 0);
      const Code& code = codes[2 * channel + (k != 0)];
      const unsigned window = __funnelshift_l(second, first, bit);
      int found = code.quick[window >> (32 - QUICK_BITS)];
      if (!found && !(found = code.find<QUICK_BITS + 1, LONGEST_CODE>(window >> 16))) sound = false, found = 1 << 8;
      const int length = found >> 8, zeros = found >> 4 & 15, size = found & 15;
      const unsigned digits = window << length;
      int value = int(digits >> 1 >> (31 - size)) - (digits >> 31 ? 0 : (1 << size) - 1);
      if (k == 0) {
        totals.luma += channel == 0 ? value : 0, totals.blue += channel == 1 ? value : 0;
        totals.red += channel == 2 ? value : 0;
        value = channel == 0 ? totals.luma : channel == 1 ? totals.blue : totals.red;
      }
      const bool has_value = size || k == 0;
      k += has_value || zeros == 15 ? zeros : 64;
      if (WRITES && has_value) {
        if (k < 64 && value == short(value))
          coefficients[totals.blocks * 64 + k] = value;
        else
          sound = false;
      }
      if (++k >= 64) k = 0, ++totals.blocks, block = block + 1 == unit_blocks ? 0 : block + 1;
      const int next = bit + length + size;
      if ((next ^ bit) & 32) first = second, second = third, third = words[(next >> 5) + 2];
      bit = next;
    }
    place = {bit, short(block), short(k)};
    return sound;
  }

  // All threads call this, on coefficients that are zero. False in all if the bits are not a whole picture's.
  DEVICE bool decode_all(int bits, short* coefficients) const {
    __shared__ Place ends[HUFFMAN_THREADS];
    __shared__ Totals counted[HUFFMAN_THREADS];
    const int me = threadIdx.x, stretch = max(bits / HUFFMAN_THREADS + 1, 128), end = min((me + 1) * stretch, bits);
    Place start = {me * stretch, 0, 0};
    const bool works = start.bit < bits;
    bool moved = works;
    do {
      if (moved) {
        Place place = start;
        Totals own = {};
        decode<false>(place, end, own, nullptr);
        ends[me] = place, counted[me] = own;
      }
      __syncthreads();
      if ((moved = works && me && start.differs(ends[me - 1]))) start = ends[me - 1];
    } while (__syncthreads_or(moved));

    bool sound = true, finished = false;
    if (works) {
      Totals totals = {};
      for (int at = 0; at < me; ++at) {
        const Totals more = counted[at];
        totals.blocks += more.blocks, totals.luma += more.luma, totals.blue += more.blue, totals.red += more.red;
      }
      const bool needed = totals.blocks < blocks;
      sound = decode<true>(start, end, totals, coefficients);
      finished = needed && totals.blocks == blocks && start.bit <= bits;
    }
    return __syncthreads_or(finished) && !__syncthreads_or(!sound);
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
