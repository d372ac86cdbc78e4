#include "cells.cuh"
#include "recurrent_teams.cuh"

// Each gate's recurrent matrix, or its transpose, padded with zeros to `rows` by `columns`.
template <class T, bool TENSOR>
__global__ void team_weights(Index count, Index width, Index rows, Index columns, Index transposed, const T* weights,
                             T* matrices) {
  FOR_EACH(i, count) {
    const Index line = quotient(i, columns), gate = quotient(line, rows);
    const Index row = line - gate * rows, column = i - line * columns;
    const Index at = gate * width * width + (transposed ? column * width + row : row * width + column);
    matrices[i] = row < width && column < width ? rounded<TENSOR>(weights[at]) : T(0.f);
  }
}

// All the steps of a sequence in one launch. engines/recurrent.py describes the arrays. A thread keeps the states of
// its items, and reads what they need from memory a step ahead.

template <class L, class T = typename L::T>
__global__ void __launch_bounds__(TEAM_THREADS, 1)
    team_advance(const Sizes sizes, const T* weights, T* mailbox, float* gates, const float* bias, T* y,
                 const float* fixed, const float* marks, float* hiddens, float* cells) {
  constexpr int GATES = L::GATES, ITEMS = L::ITEMS;
  struct Inputs {
    float gates[GATES], next_mark;
  } ahead[ITEMS] = {};
  const typename L::template Block<false> block(sizes, weights, mailbox);
  float constant[ITEMS][GATES] = {}, cell[ITEMS] = {}, mark[ITEMS] = {};
  auto fetch = [&](int step, int item) {
    if (step == sizes.steps || !block.has(item)) return;
    UNROLL for (int k = 0; k < GATES; ++k) ahead[item].gates[k] = gates[block.gate_at(step, item, k)];
    ahead[item].next_mark = mark_of(marks, min(step + 1, sizes.steps - 1) * sizes.streams + block.stream(item));
  };

  UNROLL for (int item = 0; item < ITEMS; ++item) {
    float h = 0;
    if (block.has(item)) {
      UNROLL for (int k = 0; k < GATES; ++k) constant[item][k] =
          bias[k * sizes.width + block.unit(item)] + (fixed ? fixed[block.gate_at(0, item, k)] : 0.f);
      h = hiddens[block.state_at(0, item)], mark[item] = mark_of(marks, block.stream(item));
      if (GATES == 4) cell[item] = cells[block.state_at(0, item)];
    }
    block.post(0, item, 0, continued(h, mark[item]));
    fetch(0, item);
  }
  for (int step = 0; step < sizes.steps; ++step) {
    Inputs now[ITEMS];
    float h[ITEMS] = {};
    UNROLL for (int item = 0; item < ITEMS; ++item) now[item] = ahead[item], fetch(step + 1, item);
    block.multiply(step);
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      if (block.has(item)) {
        UNROLL for (int k = 0; k < GATES; ++k) now[item].gates[k] += constant[item][k] + block.product(step, item, k);
        h[item] = advance(now[item].gates, mark[item], cell[item]);
      }
      mark[item] = now[item].next_mark;
      if (step + 1 < sizes.steps) block.post(step + 1, item, 0, continued(h[item], mark[item]));
    }
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      if (!block.has(item)) continue;
      UNROLL for (int k = 0; k < GATES; ++k) gates[block.gate_at(step, item, k)] = now[item].gates[k];
      y[block.state_at(step, item)] = T(h[item]);
      hiddens[block.state_at(step + 1, item)] = h[item];
      if (GATES == 4) cells[block.state_at(step + 1, item)] = cell[item];
    }
  }
}

template <class L, class T = typename L::T>
__global__ void __launch_bounds__(TEAM_THREADS, 1)
    team_retreat(const Sizes sizes, const T* weights, T* mailbox, double clip, const float* saved, const T* dy,
                 T* of_gates, const float* marks, const float* cells, float* of_fed, float* of_cell) {
  constexpr int GATES = L::GATES, ITEMS = L::ITEMS;
  struct Inputs {
    float saved[GATES], cell_before, mark;
    T dy;
  } ahead[ITEMS] = {};
  const typename L::template Block<true> block(sizes, weights, mailbox);
  const int last = sizes.steps - 1;
  Slopes<float, GATES> slopes[ITEMS];
  float dh[ITEMS] = {}, dc[ITEMS] = {}, cell[ITEMS] = {}, mark[ITEMS], of_y[ITEMS];
  auto fetch = [&](int step, int item) {
    if (step < 0 || !block.has(item)) return;
    UNROLL for (int k = 0; k < GATES; ++k) ahead[item].saved[k] = saved[block.gate_at(step, item, k)];
    if (GATES == 4) ahead[item].cell_before = cells[block.state_at(step, item)];
    ahead[item].mark = mark_of(marks, step * sizes.streams + block.stream(item));
    ahead[item].dy = dy[block.state_at(step, item)];
  };
  auto prepare = [&](int step, int item) {
    slopes[item] = Slopes<float, GATES>(ahead[item].saved, ahead[item].cell_before, cell[item]);
    cell[item] = ahead[item].cell_before, mark[item] = ahead[item].mark, of_y[item] = ahead[item].dy;
    fetch(step - 1, item);
  };

  UNROLL for (int item = 0; item < ITEMS; ++item) {
    if (block.has(item)) dh[item] = of_fed[block.state_at(0, item)];
    if (block.has(item) && GATES == 4)
      dc[item] = of_cell[block.state_at(0, item)], cell[item] = cells[block.state_at(last + 1, item)];
    fetch(last, item);
    prepare(last, item);
  }
  for (int step = last; step >= 0; --step) {
    float g[ITEMS][GATES], later_mark[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      slopes[item].retreat(of_y[item] + dh[item], mark[item], float(clip), dc[item], g[item]);
      UNROLL for (int k = 0; k < GATES; ++k) block.post(step, item, k, g[item][k]);
    }
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      later_mark[item] = step ? mark[item] : 1.f;  // the first step's is applied by the caller
      if (!block.has(item)) continue;
      UNROLL for (int k = 0; k < GATES; ++k) of_gates[block.gate_at(step, item, k)] = T(g[item][k]);
      prepare(step - 1, item);
    }
    block.multiply(step);
    UNROLL for (int item = 0; item < ITEMS; ++item) if (block.has(item)) dh[item] =
        continued(block.product(step, item), later_mark[item]);
  }
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    if (block.has(item)) of_fed[block.state_at(0, item)] = dh[item];
    if (block.has(item) && GATES == 4) of_cell[block.state_at(0, item)] = dc[item];
  }
}
