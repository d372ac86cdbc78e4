#include "../../devices/common.cuh"

// A warp to each distribution. `tally` is the hits and the labels counted.
template <class T>
__global__ void count_hits(Index threads, Index classes, Index inner, Index top_k, double ignored, const T* scores,
                           const Wide<T>* labels, unsigned long long* tally, double* fault) {
  FOR_EACH(thread, threads) {
    const Index at = thread / 32, lane = thread % 32;
    const Wide<T> label = labels[at];
    if (label == ignored) continue;
    if (!(label >= 0 && label < classes && label == floor(label))) {
      if (lane == 0) report(fault, label);
      continue;
    }
    const T* own = scores + at / inner * classes * inner + at % inner;
    const Wide<T> mark = own[Index(label) * inner];
    int below = 0;
    for (Index other = lane; other < classes; other += 32) below += Wide<T>(own[other * inner]) < mark;
    const Index rank = classes - warp_sum(below);
    if (lane == 0) atomicAdd(tally, rank <= top_k && mark == mark), atomicAdd(tally + 1, 1);
  }
}

template <class W> __global__ void share_of_hits(Index, const unsigned long long* tally, W* result) {
  if (threadIdx.x == 0) *result = double(tally[0]) / max(tally[1], 1ull);
}
