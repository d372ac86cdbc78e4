// See ops.Total. The totals and their diffs are wide.
#include "teams.cuh"

enum Term { VALUE, ABSOLUTE, SQUARE };

// Writes the totals, or in the phase MAP dx from their diffs.
template <class T, int N, bool COLUMNS, Phase PHASE, Term TERM>
__global__ void __launch_bounds__(256)
    total(const Walk walk, Wide<T>* partials, double factor, const T* x, Wide<T>* totals, T* dx) {
  using W = Wide<T>;
  using Own = Team<N, COLUMNS>;
  const Own team(walk);
  if constexpr (PHASE == MAP) {
    const Channelwise<W, N, COLUMNS> diff(totals, team.set, 0);
    team.each([&](Index at) {
      auto values = load<N>(x + at);
      UNROLL for (int k = 0; k < N; ++k) {
        const W value = values.at[k];
        values.at[k] = T(W(factor) * diff[k] * (TERM == VALUE ? 1 : TERM == SQUARE ? 2 * value : sign(value)));
      }
      store(dx + at, values);
    });
  } else {
    W sums[Own::SETS][1] = {};
    team.template total<PHASE>(sums, partials, [&](Index at) {
      const auto values = load<N>(x + at);
      UNROLL for (int k = 0; k < N; ++k) {
        const W value = values.at[k];
        sums[k % Own::SETS][0] += TERM == VALUE ? value : TERM == SQUARE ? value * value : fabs(value);
      }
    });
    UNROLL for (int k = 0; k < Own::SETS; ++k) if (PHASE != SUM && team.leads()) totals[team.set + k] =
        W(factor) * sums[k][0];
  }
}
