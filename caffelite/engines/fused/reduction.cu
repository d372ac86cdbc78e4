// The ways to walk over distributions. Each reads a job's inputs onto the chip, reduces, and writes from there, so
// memory is touched once if they fit. regimes.py picks the way and its sizes from the shape.
#include "../../devices/common.cuh"
#include "summary.cuh"
#include "jobs.cuh"
#include "staging.cuh"
#include "teams.cuh"

#if __CUDA_ARCH__ >= 800
DEVICE unsigned pair_of(BFloat16, float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE unsigned pair_of(Half, float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

// N results in their stored type. Converting two at once is several times as fast as converting each.
template <class T, int N, class Result> DEVICE Pack<T, N> packed(Result result) {
  Pack<T, N> pack;
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2 && N > 1) {
    Pack<unsigned, N / 2> pairs;
    UNROLL for (int k = 0; k < N; k += 2) pairs.at[k / 2] = pair_of(T(), result(k), result(k + 1));
    memcpy(&pack, &pairs, sizeof(pack));
  } else
#endif
  {
    UNROLL for (int k = 0; k < N; ++k) pack.at[k] = T(result(k));
  }
  return pack;
}
template <class T> DEVICE T narrowed(Wide<T> value) {
  return packed<T, 2>([&](int k) { return k ? 0 : value; }).at[0];
}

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

  template <class Job> DEVICE void add(const Arguments& given, const Job& job, Index distribution) {
    if constexpr (!Job::WRITES) {
      job.remember(given, distribution);
      if (job.bad_label != 0) report(given.fault, job.bad_label);
      loss += job.counted ? job.loss : 0;
      counted += job.counted;
    }
  }

  template <class Job> DEVICE void publish(const Arguments& given) const {
    if constexpr (!Job::WRITES) {
      using Total = Summary<double, false, 2>;
      __shared__ Total of_warp[32];
      Total total = {{loss, double(counted)}};
      total.merge_lanes<1, 32>();
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
      __syncthreads();
      if (threadIdx.x) return;
      for (int warp = 1; warp < blockDim.x / 32; ++warp) total.merge(of_warp[warp]);
      store(given.block_losses + 2 * blockIdx.x, Pack<double, 2>{{total.field[0], total.field[1]}});
    }
  }
};

// One block of 1024. A `fixed_divisor` of 0 stands for the number of counted labels.
template <class W>
__global__ void finish_loss(const double* block_losses, Index blocks, double fixed_divisor, Index left_statistics,
                            W* loss, W* divisor, W* remembered) {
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
  *remembered = left_statistics;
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
#include "tiles.cuh"
#include "strips.cuh"
