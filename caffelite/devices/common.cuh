// Types and helpers for every kernel. No CUDA header is included, so NVRTC needs no toolkit and compiles fast.

using Index = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define FOR_EACH(i, count) \
  for (Index i = blockIdx.x * Index(blockDim.x) + threadIdx.x; i < (count); i += gridDim.x * Index(blockDim.x))

constexpr unsigned WHOLE_WARP = 0xffffffffu;

// In a graph a kernel may start early, and until this returns it may read nothing but weights; see head_starts.py.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Half {
  unsigned short bits;
  Half() = default;
  DEVICE explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  DEVICE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  unsigned short bits;
  BFloat16() = default;
  DEVICE explicit BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  DEVICE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

DEVICE float half_of(unsigned pair, bool high, BFloat16) {
  return __uint_as_float(high ? pair & 0xffff0000 : pair << 16);
}
DEVICE float half_of(unsigned pair, bool high, Half half) { return half.bits = pair >> 16 * high, half; }

// The type that arithmetic on T is done in.
template <class T> struct Widen {
  using Type = float;
};
template <> struct Widen<double> {
  using Type = double;
};
template <class T> using Wide = typename Widen<T>::Type;

template <class W> DEVICE W lowest() { return sizeof(W) == 8 ? W(-1.7976931348623157e308) : W(-3.4028234663852886e38); }
template <class W> DEVICE W infinity() { return W(__uint_as_float(0x7f800000u)); }

// Dividing 64-bit numbers takes a subroutine of about 100 instructions, and most indices are small.
DEVICE Index quotient(Index a, Index b) { return (a | b) >> 32 ? a / b : unsigned(a) / unsigned(b); }
DEVICE Index remainder(Index a, Index b) { return a - quotient(a, b) * b; }

// N neighbours that move in one load or store. Buffers are aligned and padded to whole 16-byte packs.
template <class T, int N> struct alignas(sizeof(T) * N) Pack {
  T at[N];
};
template <class T> constexpr int PER_PACK = 16 / sizeof(T);

// Moving a pack as plain words makes it one instruction, whatever T is.
template <int BYTES> struct WordsOf {
  using Type = uint4;
};
template <> struct WordsOf<8> {
  using Type = uint2;
};
template <> struct WordsOf<4> {
  using Type = unsigned;
};
template <> struct WordsOf<2> {
  using Type = unsigned short;
};
template <> struct WordsOf<1> {
  using Type = unsigned char;
};
template <class T, int N> union PackBits {
  using Words = typename WordsOf<sizeof(T) * N>::Type;
  Pack<T, N> pack;
  Words words;
};

// LAST_USE tells the caches to evict these lines first.
template <int N, bool LAST_USE = false, class T> DEVICE Pack<T, N> load(const T* from) {
  PackBits<T, N> bits;
  auto* words = reinterpret_cast<const typename PackBits<T, N>::Words*>(from);
  bits.words = LAST_USE ? __ldcs(words) : *words;
  return bits.pack;
}

// Zeros unless `inside`. Only whole words are chosen between: with packs, the compiler moves each byte, and each load
// waits for the last.
template <int N, class T, class W> DEVICE void load_wide(W (&to)[N], const T* from, bool inside) {
  if constexpr (sizeof(T) * N < 4 || sizeof(T) > 2) {
    Pack<T, N> values = {};
    if (inside) values = load<N>(from);
    UNROLL for (int k = 0; k < N; ++k) to[k] = values.at[k];
  } else {
    Pack<unsigned, N / 2> pairs = {};
    if (inside) pairs = load<N / 2>(reinterpret_cast<const unsigned*>(from));
    UNROLL for (int k = 0; k < N; ++k) to[k] = half_of(pairs.at[k / 2], k % 2, T());
  }
}

template <bool LAST_USE = false, int N, class T> DEVICE void store(T* to, Pack<T, N> pack) {
  PackBits<T, N> bits;
  auto* words = reinterpret_cast<typename PackBits<T, N>::Words*>(to);
  bits.pack = pack;
  if (LAST_USE)
    __stcs(words, bits.words);
  else
    *words = bits.words;
}

DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

template <class W> DEVICE W warp_sum(W value) {
  UNROLL for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

// Tells the host about bad data; see faults.py. The value lands before the flag does.
DEVICE void report(double* fault, double value) {
  volatile double* record = fault;
  record[1] = value;
  __threadfence_system();
  record[0] = 1;
}
