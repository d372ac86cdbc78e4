// Masks for cuDNN's attention.
#include "../../devices/common.cuh"

// The bias has rows of `pitch` values.
template <class T> __global__ void mask_to_bias(Index count, Index keys, Index pitch, const float* mask, T* bias) {
  FOR_EACH(at, count) {
    const Index row = quotient(at, pitch), key = at - row * pitch;
    bias[at] = T(key < keys && mask[row * keys + key] != 0 ? 0 : -infinity<float>());
  }
}

struct Masking {
  Index heads, queries, keys, depth, causal, mask_strides[3];
};

// cuDNN makes no promise for a query that sees no key. A warp to each query. `log_sums` may be null.
template <class T>
__global__ void clear_blind_rows(Index threads, const Masking m, const float* mask, T* y, float* log_sums,
                                 double blind) {
  FOR_EACH(thread, threads) {
    const Index row = thread / 32, matrix = quotient(row, m.queries), query = row - matrix * m.queries;
    const Index sample = quotient(matrix, m.heads), head = matrix - sample * m.heads;
    const Index end = m.causal && query < m.keys ? query + 1 : m.keys;
    const float* own = mask + sample * m.mask_strides[0] + head * m.mask_strides[1] + query * m.mask_strides[2];
    bool sees = false;
    for (Index key = thread % 32; !sees && key - thread % 32 < end; key += 32)
      sees = __any_sync(WHOLE_WARP, key < end && own[key] != 0);
    if (sees) continue;
    T* out = y + ((sample * m.queries + query) * m.heads + head) * m.depth;
    for (Index at = thread % 32; at < m.depth; at += 32) out[at] = T(0.0f);
    if (log_sums) log_sums[row] = blind;
  }
}
