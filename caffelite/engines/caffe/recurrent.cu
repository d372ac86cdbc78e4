#include "cells.cuh"

// One step, with a thread for each unit of each row. engines/recurrent.py describes the arrays.

template <class T>
__global__ void cell_feed(Index count, Index width, const Wide<T>* state, const Wide<T>* marks, T* fed) {
  FOR_EACH(i, count) fed[i] = T(continued(state[i], mark_of(marks, quotient(i, width))));
}

template <class T, int GATES>
__global__ void cell_advance(Index count, Index width, Wide<T>* gates, const Wide<T>* bias, T* y, const Wide<T>* fixed,
                             const Wide<T>* marks, const Wide<T>* next_marks, const Wide<T>* cell_before, Wide<T>* cell,
                             Wide<T>* hidden, T* fed) {
  using W = Wide<T>;
  FOR_EACH(i, count) {
    const Index row = quotient(i, width), unit = i - row * width, first = row * GATES * width + unit;
    W g[GATES], c = GATES == 4 ? cell_before[i] : W(0);
    UNROLL for (int k = 0; k < GATES; ++k) g[k] =
        gates[first + k * width] + bias[unit + k * width] + (fixed ? fixed[first + k * width] : W(0));
    const W h = advance(g, mark_of(marks, row), c), next = continued(h, mark_of(next_marks, row));
    UNROLL for (int k = 0; k < GATES; ++k) gates[first + k * width] = g[k];
    y[i] = T(h);
    if (GATES == 4) cell[i] = c;
    if (hidden) hidden[i] = h;
    if (fed) fed[i] = T(next);
  }
}

template <class T, int GATES>
__global__ void cell_retreat(Index count, Index width, double clip, const Wide<T>* saved, const T* dy, T* of_gates,
                             const Wide<T>* of_fed, const Wide<T>* marks, const Wide<T>* next_marks,
                             const Wide<T>* cell_before, const Wide<T>* cell, Wide<T>* of_cell) {
  using W = Wide<T>;
  constexpr bool LSTM = GATES == 4;
  FOR_EACH(i, count) {
    const Index row = quotient(i, width), first = i + row * (GATES - 1) * width;
    const W dh = W(dy[i]) + (of_fed ? continued(of_fed[i], mark_of(next_marks, row)) : W(0));
    W g[GATES], dc = LSTM ? of_cell[i] : W(0);
    UNROLL for (int k = 0; k < GATES; ++k) g[k] = saved[first + k * width];
    const Slopes<W, GATES> slopes(g, LSTM ? cell_before[i] : W(0), LSTM ? cell[i] : W(0));
    slopes.retreat(dh, mark_of(marks, row), W(clip), dc, g);
    if (LSTM) of_cell[i] = dc;
    UNROLL for (int k = 0; k < GATES; ++k) of_gates[first + k * width] = T(g[k]);
  }
}
