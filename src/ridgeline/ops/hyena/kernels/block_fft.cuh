// A thread block's transform of 16 values for each thread: three splits by 16, with two exchanges between them.
// Thread t starts with the values t, t + THREADS and so on, and ends with 16 adjacent ones. With 512 threads, the
// second split leaves remainders of 32 values, which pairs of lanes halve by shuffles.
#pragma once
#include "fourier.cuh"

constexpr int OWN = 16;
constexpr int POINTS = OWN * THREADS;

struct alignas(16) ComplexPair {
  Complex of[2];
};

// COUNT values for each of SLOTS, without bank conflicts between adjacent slots.
template <int COUNT, int SLOTS>
struct Shelves {
  ComplexPair pairs[COUNT / 2][SLOTS];

  DEVICE void put(int slot, const Complex* x) {
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) pairs[i][slot] = {x[2 * i], x[2 * i + 1]};
  }
  DEVICE Complex get(int slot, int i) const { return ComplexPair(pairs[i / 2][slot]).of[i % 2]; }
};

class BlockFft {
  using Split = Splitter<OWN>;
  static constexpr int TEAM = THREADS / OWN;  // threads that share a remainder after the first split, all of one warp
  static constexpr bool HAS_PAIRS = TEAM > OWN;
  static constexpr int DONE =
      HAS_PAIRS ? 0 : BITS<OWN> - BITS<TEAM>;                   // levels of the last split that the second has made
  static constexpr int SECOND = THREADS, FIRST = SECOND + OWN;  // slots of the roots

  Shelves<Split::ROOTS, FIRST + 1> roots;
  Complex cells[POINTS + THREADS];              // a spare one after every 16 avoids bank conflicts
  Complex pair_roots[HAS_PAIRS ? THREADS : 2];  // 1 in the even lane

  // x becomes the sum of the pair's values in the even lane, and their difference in the odd one.
  static DEVICE void butterfly(Complex& x) {
    const float sign = threadIdx.x % 2 ? -1.f : 1.f;
    x = {fmaf(sign, x.re, __shfl_xor_sync(ALL_LANES, x.re, 1)), fmaf(sign, x.im, __shfl_xor_sync(ALL_LANES, x.im, 1))};
  }

  template <bool INVERSE>
  DEVICE void mix_pairs(Complex* x) const {
    if constexpr (HAS_PAIRS) {
      const Complex root = pair_roots[threadIdx.x];
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        if (INVERSE) butterfly(x[i]), x[i] = x[i] * root.conjugate();
        else x[i] = x[i] * root, butterfly(x[i]);
      }
    }
  }

  DEVICE Split splitter(int slot) const {
    Split found;
#pragma unroll
    for (int i = 0; i < Split::ROOTS; ++i) found.roots[i] = roots.get(slot, i);
    return found;
  }

  // The thread's values lie SPACING apart.
  template <int SPACING, bool WRITES>
  DEVICE void move(Complex* x) {
    const u32 first = threadIdx.x / SPACING * SPACING * OWN + threadIdx.x % SPACING;
    Complex* own = cells + first + first / OWN;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      Complex& cell = own[i * SPACING + i * SPACING / OWN];
      if (WRITES) cell = x[i];
      else x[i] = cell;
    }
  }

  template <int FROM, int TO>
  DEVICE void exchange(Complex* x) {
    move<FROM, true>(x);
    if (FROM == THREADS || TO == THREADS) __syncthreads();
    else __syncwarp();
    move<TO, false>(x);
  }

 public:
  DEVICE void prepare(Level level, u32 index) {
    const u32 t = threadIdx.x;
    roots.put(t, Split::at(level.deeper(BITS<THREADS>).angle(index * THREADS + t)).roots);
    if constexpr (HAS_PAIRS)
      pair_roots[t] = half_turns(t % 2 ? level.deeper(BITS<THREADS> - 1).angle((index * THREADS + t) / 2) : 0.f);
    if (t <= OWN) {
      const float angle = t < OWN ? level.deeper(BITS<OWN>).angle(index * OWN + t) : level.angle(index);
      roots.put(SECOND + t, Split::at(angle).roots);
    }
    __syncthreads();
  }

  // In turns, the two directions need no barrier between them, since each writes first where the other read last.
  DEVICE void repeat_direction() { __syncthreads(); }

  DEVICE void forward(Complex* x) {
    splitter(FIRST).split(x);
    exchange<THREADS, TEAM>(x);
    splitter(SECOND + threadIdx.x / TEAM).split(x);
    exchange<TEAM, 1>(x);
    mix_pairs<false>(x);
    splitter(threadIdx.x).split<DONE>(x);
  }

  // Gives POINTS times the original.
  DEVICE void inverse(Complex* x) {
    splitter(threadIdx.x).merge<DONE>(x);
    mix_pairs<true>(x);
    exchange<1, TEAM>(x);
    splitter(SECOND + threadIdx.x / TEAM).merge(x);
    exchange<TEAM, THREADS>(x);
    splitter(FIRST).merge(x);
  }
};
