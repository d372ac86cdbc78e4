// Pooling's mask holds places in a plane, as wide numbers. Both sides are (outer, pixels, depth): depth is the channels
// if they are last, and otherwise 1.
#include "../../devices/common.cuh"

struct Sides {
  Index pooled, whole, depth;  // the first two count pixels
};

// Where value `at` of the pooled side goes on the whole side, or -1 if its mask is bad.
template <class W> DEVICE Index destination(const Sides& s, Index at, const W* mask, double* fault) {
  const W place = mask[at];
  if (!(place >= 0 && place < s.whole && place == floor(place))) return report(fault, place), -1;
  return (quotient(at, s.pooled * s.depth) * s.whole + Index(place)) * s.depth + remainder(at, s.depth);
}

// Of the pixels that name one place, the last gets it. `sources` start as -1.
template <class W>
__global__ void claim_places(Index count, const Sides s, const W* mask, double* fault, int* sources) {
  FOR_EACH(at, count) {
    const Index to = destination(s, at, mask, fault);
    if (to >= 0) atomicMax(sources + to, int(remainder(quotient(at, s.depth), s.pooled)));
  }
}

template <class T> __global__ void unpool(Index count, const Sides s, const int* sources, const T* x, T* y) {
  FOR_EACH(at, count) {
    const Index from = (quotient(at, s.whole * s.depth) * s.pooled + sources[at]) * s.depth + remainder(at, s.depth);
    y[at] = sources[at] < 0 ? T(0.f) : x[from];
  }
}

template <class T>
__global__ void unpool_backward(Index count, const Sides s, const Wide<T>* mask, double* fault, const T* dy, T* dx) {
  FOR_EACH(at, count) {
    const Index from = destination(s, at, mask, fault);
    dx[at] = from < 0 ? T(0.f) : dy[from];
  }
}
