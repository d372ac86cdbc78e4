// The same mask as `mask_bits` in randomness.py: each 64-bit word decides four values, in Caffe's order.
#include "../../devices/common.cuh"

using Word = unsigned long long;

DEVICE Word mix(Word word) {
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ word >> 27) * 0x94D049BB133111EBull;
  return word ^ word >> 31;
}

struct Mask {
  Word seed;
  Index threshold;

  DEVICE Mask(const double* number, Index threshold) : seed(number ? mix(Word(*number)) : 0), threshold(threshold) {}
  DEVICE bool keeps(Index at) const {
    return Index(mix(seed + Word(at / 4) * 0x9E3779B97F4A7C15ull) >> at % 4 * 16 & 0xffff) >= threshold;
  }
};
