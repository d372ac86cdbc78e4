// What our convolutions on the tensor cores share.
#include "../../devices/common.cuh"

// A warp adds 16 x 16 values times 16 x 8 weights to its sums. Lane 4 * row + quad gives two words of that row, two of
// the row 8 below and two of column `row`, and has the sums of those two rows in columns 2 * quad and the next.
using Words = const unsigned*;
#if __CUDA_ARCH__ >= 800
DEVICE void multiply(float* upper, float* lower, Words a, Words below, Words b, Half) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a[0]), "r"(below[0]), "r"(a[1]), "r"(below[1]), "r"(b[0]), "r"(b[1]));
}
DEVICE void multiply(float* upper, float* lower, Words a, Words below, Words b, BFloat16) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a[0]), "r"(below[0]), "r"(a[1]), "r"(below[1]), "r"(b[0]), "r"(b[1]));
}
DEVICE void narrow(unsigned& pair, const float* z, bool relu, Half) {
  if (relu)
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(z[1]), "f"(z[0]));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(z[1]), "f"(z[0]));
}
DEVICE void narrow(unsigned& pair, const float* z, bool relu, BFloat16) {
  if (relu)
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(z[1]), "f"(z[0]));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(z[1]), "f"(z[0]));
}
#else
template <class T> DEVICE void narrow(unsigned&, const float*, bool, T) { __trap(); }
template <class T> DEVICE void multiply(float*, float*, Words, Words, Words, T) { __trap(); }
#endif

// The filter for a column of product j. With these, a thread's sums from four products are of 8 neighbouring filters.
DEVICE int filter_at(int j, int column) { return j / 4 * 32 + column / 2 * 8 + j % 4 * 2 + column % 2; }

template <class T> struct Arguments {
  const T *weights, *addend;
  const float *bias, *slopes;
  T* y;
  float slope, ceiling;  // a slope of 1 is no activation
};

// Eight sums through any of the ReLUs, which all keep NaN, as whole words.
template <class T, class Slopes> DEVICE uint4 activated(float* z, const Arguments<T>& given, Slopes slope_of) {
  if (given.ceiling != infinity<float>())
    UNROLL for (int k = 0; k < 8; ++k) z[k] = z[k] > given.ceiling ? given.ceiling : z[k];
  if (given.slopes || (given.slope != 0 && given.slope != 1)) {
    UNROLL for (int k = 0; k < 8; ++k) {
      const float slope = slope_of(k);
      z[k] = (z[k] < 0 & slope == 0 ? 0 : z[k]) * (z[k] < 0 ? slope : 1);
    }
  }
  unsigned words[4];
  UNROLL for (int k = 0; k < 4; ++k) narrow(words[k], z + 2 * k, !given.slopes && given.slope == 0, T());
  return {words[0], words[1], words[2], words[3]};
}
