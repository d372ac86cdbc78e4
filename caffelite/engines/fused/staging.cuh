// Copies from global to shared memory that go on while the thread does. Before Ampere they are ordinary ones.

DEVICE char* dynamic_shared() {
  extern __shared__ uint4 all_shared[];
  return reinterpret_cast<char*>(all_shared);
}

// What is not `wanted` is not read, and leaves junk.
DEVICE void stage(void* to, const void* from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(to), bytes = wanted ? 16 : 0;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes) : "memory");
#else
  if (wanted) *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#endif
}

DEVICE void end_batch() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `pending` of this thread's batches are under way. The instruction takes only a constant.
template <int MOST = 3> DEVICE void await_batches(int pending) {
#if __CUDA_ARCH__ >= 800
  if (MOST == 0 || pending >= MOST)
    asm volatile("cp.async.wait_group %0;" ::"n"(MOST) : "memory");
  else if constexpr (MOST > 0)
    await_batches<MOST - 1>(pending);
#endif
}

DEVICE void prefetch_to_l2(const void* address, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The compiler sometimes splits a plain store of a pack into words.
template <bool LAST_USE = false, int N, class T> DEVICE void store_whole(T* to, Pack<T, N> pack) {
  PackBits<T, N> bits;
  auto* words = reinterpret_cast<typename PackBits<T, N>::Words*>(to);
  bits.pack = pack;
  LAST_USE ? __stcs(words, bits.words) : __stwb(words, bits.words);
}
