// What turns tokens into vectors.
#include "channels.cuh"

template <class W> DEVICE bool is_index(W value, Index rows) { return value >= 0 && value < rows && value == floor(value); }

// `bias` may be null. A bad index is reported, and gives the bias alone.
template <class T, int N>
__global__ void embed(Index packs, Index rows, Index width, const Wide<T>* indices, const Wide<T>* weights,
                      const Wide<T>* bias, T* y, double* fault) {
  using W = Wide<T>;
  FOR_EACH(pack, packs) {
    const Index item = quotient(pack * N, width), column = pack * N - item * width;
    const W index = indices[item];
    const bool valid = is_index(index, rows);
    if (!valid && column == 0) report(fault, index);
    const Channelwise<W, N, true> row(valid ? weights + Index(index) * width : nullptr, column, 0), add(bias, column, 0);
    Pack<T, N> values;
    UNROLL for (int k = 0; k < N; ++k) values.at[k] = T(row[k] + add[k]);
    store(y + pack * N, values);
  }
}

template <class T>
__global__ void embed_back(Index count, Index rows, Index width, const Wide<T>* indices, const T* dy, Wide<T>* diff) {
  FOR_EACH(at, count) {
    const Index item = quotient(at, width);
    if (const auto index = indices[item]; is_index(index, rows))
      atomicAdd(diff + (Index(index) - item) * width + at, Wide<T>(dy[at]));
  }
}

// A thread finds one value of the waves, in double as large angles need, and adds it in each sample. `y` may be `x`.
template <class T> __global__ void add_waves(Index count, Index batch, Index embed, const T* x, T* y) {
  using W = Wide<T>;
  FOR_EACH(at, count) {
    const Index step = quotient(at, embed), place = at - step * embed;
    const double angle = step * exp(place * (-2 * log(10000.0) / embed));
    const W wave = place % 2 ? cos(angle) : sin(angle), scale = sqrt(double(embed));
#pragma unroll 4
    for (Index own = at; own < batch * count; own += count) y[own] = T(W(x[own]) * scale + wave);
  }
}
