// The ways to walk over distributions. Each reads a job's inputs into registers, reduces, and writes from those
// same registers, so memory is touched once. regimes.py picks the way and its sizes from the shape.
#include "../../devices/common.cuh"
#include "summary.cuh"
#include "jobs.cuh"

template <int COUNT, class Job, class Items>
DEVICE void absorb(const Job& job, typename Job::Found& found, Items item) {
  if constexpr (Job::Found::MAX) {
    auto highest = found.field[0];
    UNROLL for (int i = 0; i < COUNT; ++i) highest = fmax(highest, item(i).first);
    found.raise_max(highest);
  }
  UNROLL for (int i = 0; i < COUNT; ++i) job.add(found, item(i));
}

// A loss is added up in a fixed order: by thread, by block, then by `finish_loss`. So it is repeatable.
struct LossTotal {
  double loss = 0;
  unsigned counted = 0;

  template <class Job> DEVICE void add(const Job& job) {
    if constexpr (!Job::WRITES) {
      loss += job.counted ? job.loss : 0;
      counted += job.counted;
    }
  }

  template <class Job, int BLOCK> DEVICE void publish(const Arguments& given, Index place = blockIdx.x) const {
    if constexpr (!Job::WRITES) {
      Summary<double, false, 2> total = {{loss, double(counted)}};
      total.merge_group<BLOCK>();
      if (threadIdx.x == 0)
        store(given.block_losses + 2 * place, Pack<double, 2>{{total.field[0], total.field[1]}});
    }
  }
};

// One block of 1024. A `fixed_divisor` of 0 stands for the number of counted labels.
template <class W>
__global__ void finish_loss(const double* block_losses, Index blocks, double fixed_divisor, W* loss, W* divisor) {
  Summary<double, false, 2> total = {};
  for (Index block = threadIdx.x; block < blocks; block += 1024) {
    const auto pair = load<2>(block_losses + 2 * block);
    total.merge({{pair.at[0], pair.at[1]}});
  }
  total.merge_group<1024>();
  if (threadIdx.x) return;
  const double used = fixed_divisor ? fixed_divisor : fmax(total.field[1], 1.0);
  *loss = total.field[0] / used;
  *divisor = used;
}

// COUNT packs of N values from each of a job's inputs, in registers.
template <class Job, int N, int COUNT> struct Held {
  using T = typename Job::T;
  using W = typename Job::W;
  Pack<T, N> first[COUNT], second[COUNT];

  template <bool LAST_USE = false> DEVICE void fetch(const Arguments& given, int pack, Index at, bool inside) {
    UNROLL for (int k = 0; k < N; ++k) blank(pack, k);
    if (!inside) return;
    first[pack] = load<N, LAST_USE>(static_cast<const T*>(given.first) + at);
    if (Job::INPUTS > 1) second[pack] = load<N, LAST_USE>(static_cast<const T*>(given.second) + at);
  }
  DEVICE void blank(int pack, int k) { first[pack].at[k] = T(Job::padding()), second[pack].at[k] = T(W(0)); }
  DEVICE Item<W> item(int pack, int k, int channel) const {
    return {W(first[pack].at[k]), W(second[pack].at[k]), channel};
  }
};

#include "rows.cuh"
#include "columns.cuh"
#include "slabs.cuh"
#include "strips.cuh"
