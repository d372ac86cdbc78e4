// See ops.PlaneLRN. Planes are (outer, height, width, depth): depth is the channels if they are last, and otherwise 1.
#include "../../devices/common.cuh"

struct Geometry {
  Index height, width, depth, reach;
};

// The sum of term(position) over the square around a value.
template <class W, class Term> DEVICE W square_sum(const Geometry& g, Index at, Term term) {
  const Index pixel = quotient(at, g.depth), line = quotient(pixel, g.width);
  const Index row = remainder(line, g.height), column = pixel - line * g.width;
  W sum = 0;
  for (Index down = max(-g.reach, -row); down <= min(g.reach, g.height - 1 - row); ++down)
    for (Index across = max(-g.reach, -column); across <= min(g.reach, g.width - 1 - column); ++across)
      sum += term(at + (down * g.width + across) * g.depth);
  return sum;
}

// Writes y, or with BACK each value's factor, and the term that it adds to its neighbours' gradients.
template <class T, bool BACK>
__global__ void plane_lrn(Index count, const Geometry g, double weight, double beta, const T* x, const T* dy, T* y,
                          Wide<T>* factors, Wide<T>* terms) {
  using W = Wide<T>;
  FOR_EACH(at, count) {
    const W scale = 1 + W(weight) * square_sum<W>(g, at, [&](Index near) { return W(x[near]) * W(x[near]); });
    const W factor = pow(scale, W(-beta));
    if (BACK)
      factors[at] = factor, terms[at] = W(dy[at]) * factor * W(x[at]) / scale;
    else
      y[at] = T(W(x[at]) * factor);
  }
}

template <class T>
__global__ void plane_lrn_backward(Index count, const Geometry g, double weight, double beta, const T* x, const T* dy,
                                   T* dx, const Wide<T>* factors, const Wide<T>* terms) {
  using W = Wide<T>;
  FOR_EACH(at, count) {
    const W around = square_sum<W>(g, at, [&](Index near) { return terms[near]; });
    dx[at] = T(W(dy[at]) * factors[at] - W(2 * weight * beta) * W(x[at]) * around);
  }
}
