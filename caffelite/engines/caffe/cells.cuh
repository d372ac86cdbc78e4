// The maths of one unit of a recurrent layer. An LSTM's gates are in the order input, forget, output, candidate.

#include "../../devices/common.cuh"

DEVICE double logistic(double x) { return 1 / (1 + exp(-x)); }
// An exact division has a branch, which would keep the gates from overlapping.
DEVICE float logistic(float x) { return __fdividef(1, 1 + __expf(-x)); }

template <class W> DEVICE W mark_of(const W* marks, Index row) { return marks ? marks[row] : W(1); }

// A new sequence starts from zeros, even if the last one ended in NaN.
template <class W> DEVICE W continued(W value, W mark) { return mark == 0 ? W(0) : mark * value; }

// Returns the hidden state, and moves an LSTM's cell on.
template <class W, int GATES> DEVICE W advance(const W (&g)[GATES], W mark, W& cell) {
  if constexpr (GATES == 4) {
    cell = continued(logistic(g[1]) * cell, mark) + logistic(g[0]) * tanh(g[3]);
    return logistic(g[2]) * tanh(cell);
  } else {
    return tanh(g[0]);
  }
}

// What a step back needs of the forward pass. It does not depend on any gradient, so it can be made while waiting.
template <class W, int GATES> struct Slopes {
  W gates[GATES], into_cell, forget;

  Slopes() = default;

  // `saved` has an LSTM's gates, or the result of an RNN's tanh.
  DEVICE Slopes(const W (&saved)[GATES], W cell_before, W cell) {
    if constexpr (GATES == 4) {
      const W input = logistic(saved[0]), output = logistic(saved[2]), candidate = tanh(saved[3]),
              squashed = tanh(cell);
      forget = logistic(saved[1]);
      into_cell = output * (1 - squashed * squashed);
      gates[0] = candidate * input * (1 - input);
      gates[1] = cell_before * forget * (1 - forget);
      gates[2] = squashed * output * (1 - output);
      gates[3] = input * (1 - candidate * candidate);
    } else {
      gates[0] = 1 - saved[0] * saved[0];
    }
  }

  // The gates' gradients, from the hidden state's. `of_cell` becomes that of the cell before.
  DEVICE void retreat(W dh, W mark, W bound, W& of_cell, W (&g)[GATES]) const {
    if constexpr (GATES == 4) {
      const W dc = of_cell + dh * into_cell;
      g[0] = dc * gates[0], g[1] = continued(dc * gates[1], mark), g[2] = dh * gates[2], g[3] = dc * gates[3];
      of_cell = continued(dc * forget, mark);
      UNROLL for (int k = 0; k < 4; ++k) g[k] = fabs(g[k]) > bound ? copysign(bound, g[k]) : g[k];
    } else {
      g[0] = dh * gates[0];
    }
  }
};
