#include "../../devices/common.cuh"

// Copies or adds a matrix to one of another size, with zeros where the source has no values. Rows start anywhere, so
// only the stores are whole packs: the few values past the target's end belong to its padding.
template <class T, bool ADD>
__global__ void resize_matrix(Index packs, const T* from, Index rows, Index columns, T* to, Index new_columns) {
  using W = Wide<T>;
  constexpr int N = PER_PACK<T>;
  FOR_EACH(pack, packs) {
    Index row = quotient(pack * N, new_columns), column = pack * N - row * new_columns;
    auto values = ADD ? load<N>(to + pack * N) : Pack<T, N>{};
    UNROLL for (int k = 0; k < N; ++k) {
      if (row < rows && column < columns) {
        const T value = from[row * columns + column];
        values.at[k] = ADD ? T(W(values.at[k]) + W(value)) : value;
      }
      if (++column == new_columns) column = 0, ++row;
    }
    store(to + pack * N, values);
  }
}
