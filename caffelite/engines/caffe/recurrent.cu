#include "../../devices/common.cuh"

// A thread for each unit of each row. engines/recurrent.py describes the arrays.

template <class W> DEVICE W logistic(W x) { return 1 / (1 + exp(-x)); }

// A new sequence starts from zeros, even if the last one ended in NaN.
template <class W> DEVICE W continued(W value, const W* marks, Index row) {
  const W mark = marks ? marks[row] : W(1);
  return mark == 0 ? W(0) : mark * value;
}

template <class T>
__global__ void cell_feed(Index count, Index width, const Wide<T>* state, const Wide<T>* marks, T* fed) {
  FOR_EACH(i, count) fed[i] = T(continued(state[i], marks, quotient(i, width)));
}

// An LSTM's gates lie side by side in the order input, forget, output, candidate.
template <class T, bool LSTM>
__global__ void cell_advance(Index count, Index width, Wide<T>* gates, const Wide<T>* bias, T* y, const Wide<T>* fixed,
                             const Wide<T>* marks, const Wide<T>* next_marks, const Wide<T>* cell_before, Wide<T>* cell,
                             Wide<T>* hidden, T* fed) {
  using W = Wide<T>;
  constexpr int GATES = LSTM ? 4 : 1;
  FOR_EACH(i, count) {
    const Index row = quotient(i, width), unit = i - row * width, first = row * GATES * width + unit;
    W g[GATES], h;
    UNROLL for (int k = 0; k < GATES; ++k) g[k] =
        gates[first + k * width] + bias[unit + k * width] + (fixed ? fixed[first + k * width] : W(0));
    if constexpr (LSTM) {
      const W c = continued(logistic(g[1]) * cell_before[i], marks, row) + logistic(g[0]) * tanh(g[3]);
      h = logistic(g[2]) * tanh(c);
      cell[i] = c;
    } else {
      h = tanh(g[0]);
    }
    const W next = continued(h, next_marks, row);
    UNROLL for (int k = 0; k < GATES; ++k) gates[first + k * width] = g[k];
    y[i] = T(h);
    if (hidden) hidden[i] = h;
    if (fed) fed[i] = T(next);
  }
}

template <class T, bool LSTM>
__global__ void cell_retreat(Index count, Index width, double clip, const Wide<T>* saved, const T* dy, T* of_gates,
                             const Wide<T>* of_fed, const Wide<T>* marks, const Wide<T>* next_marks,
                             const Wide<T>* cell_before, const Wide<T>* cell, Wide<T>* of_cell) {
  using W = Wide<T>;
  FOR_EACH(i, count) {
    const Index row = quotient(i, width);
    const W dh = W(dy[i]) + (of_fed ? continued(of_fed[i], next_marks, row) : W(0));
    if constexpr (LSTM) {
      const Index first = i + row * 3 * width;
      const W input = logistic(saved[first]), forget = logistic(saved[first + width]);
      const W output = logistic(saved[first + 2 * width]), candidate = tanh(saved[first + 3 * width]);
      const W squashed = tanh(cell[i]), dc = of_cell[i] + dh * output * (1 - squashed * squashed), bound = W(clip);
      const W g[4] = {dc * candidate * input * (1 - input),
                      continued(dc * cell_before[i] * forget * (1 - forget), marks, row),
                      dh * squashed * output * (1 - output), dc * input * (1 - candidate * candidate)};
      of_cell[i] = continued(dc * forget, marks, row);
      UNROLL for (int k = 0; k < 4; ++k) of_gates[first + k * width] =
          T(g[k] > bound ? bound : g[k] < -bound ? -bound : g[k]);
    } else {
      of_gates[i] = T(dh * (1 - saved[i] * saved[i]));
    }
  }
}
