// Concat and Slice see every blob as rows: each row of the whole holds one row of each part, side by side.
#include "../../devices/common.cuh"

template <int COUNT> struct Parts {
  Index addresses[COUNT];
  Index starts[COUNT + 1];
};

// One launch covers COUNT neighbouring parts. Sizes are in packs.
template <class T, int N, int COUNT, bool TO_PARTS>
__global__ void join(Index packs, const Parts<COUNT> parts, Index width, T* whole) {
  const Index span = parts.starts[COUNT] - parts.starts[0];
  FOR_EACH(pack, packs) {
    const Index row = quotient(pack, span), column = parts.starts[0] + pack - row * span;
    Index address = 0, offset = 0;
    UNROLL for (int k = 0; k < COUNT; ++k) if (column >= parts.starts[k]) {
      address = parts.addresses[k];
      offset = row * (parts.starts[k + 1] - parts.starts[k]) + column - parts.starts[k];
    }
    T *in_part = reinterpret_cast<T*>(address) + offset * N, *in_whole = whole + (row * width + column) * N;
    store(TO_PARTS ? in_part : in_whole, load<N>(TO_PARTS ? in_whole : in_part));
  }
}
