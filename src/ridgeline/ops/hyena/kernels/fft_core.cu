// Fused FFT convolution by overlap-save: y = gate * (irfft(rfft(u) * rfft(h)) + skip * u). The transform, the pointwise
// product and the inverse all run in shared memory, so no spectrum is ever in global memory.
//
// For each of its jobs, a block transforms a filter once and then takes a part of its group's windows. If FUSED, a
// window fits a block, which reads and writes the tensors itself. Otherwise fft_edge.cu has split each window into
// segments, and a block has one of those, in place. With BACKWARD the same spectra give the gradients of the input, the
// gate and the filter.
#include "block_fft.cuh"
#include "windows.cuh"

using T = ELEMENT;
constexpr int WARPS = THREADS / WARP;
#if BACKWARD
constexpr int STORED = 6;  // of a thread's sums for dh, for which no registers are left
#endif

// Unless FUSED, the `values` of a signal are a plane: (row, segment and point), as pairs of floats.
struct Params {
  Signal filter, u, y;      // with BACKWARD, y is the gate's gradient, if there is a gate
  Signal g, du, own_u, dh;  // g is the convolution's gradient; own_u is u in g's windows, without their overlap
  Array skip;               // (channel)
  Array dskip_partials;     // (window, segment and warp; -; channel)
  Chunk chunk;
  Level level;  // of the segments
  Divisor channels_per_group, parts;
  i64 first_group;
  i64 part_items;        // windows of single channels
  i64 continues;         // dh holds the sum of earlier chunks
  i64 jobs, block_jobs;  // parts of all groups, and how many a block takes
};

struct Shared {
  BlockFft fft;
  Shelves<OWN, THREADS> response;
#if BACKWARD
  Complex dh[STORED][THREADS];
#endif
};

struct Block {
  const Params& p;
  const u32 segment;
  Shared& shared = shared_memory<Shared>();

  template <class Element = T>
  DEVICE Steps<Element, OWN, true> steps(const Signal& signal, const Window& window) const {
    return {signal, window, u32(optimization_barrier(int(threadIdx.x))), THREADS};
  }

  DEVICE Complex* points(const Signal& signal, const Window& window) const {
    return reinterpret_cast<Complex*>(signal.values.at<float>(window.row)) + i64(segment) * POINTS;
  }

  template <bool MAY_HAVE_FACTOR, class Element = T>
  DEVICE void read(Complex* x, const Signal& signal, const Window& window) const {
    if (FUSED) return steps<Element>(signal, window).template read<MAY_HAVE_FACTOR>(x);
    const Complex* source = points(signal, window) + optimization_barrier(int(threadIdx.x));
#pragma unroll
    for (int i = 0; i < OWN; ++i) x[i] = source[i * THREADS];
  }

  template <class Element = T>
  DEVICE void write(const Complex* x, const Signal& signal, const Window& window) const {
    if (FUSED) return steps<Element>(signal, window).write(x);
    Complex* target = points(signal, window) + optimization_barrier(int(threadIdx.x));
#pragma unroll
    for (int i = 0; i < OWN; ++i) target[i * THREADS] = x[i];
  }

  // Starts to bring a window into L2, while the block computes.
  template <class Element = T, bool VALUES = true>
  DEVICE void prefetch(const Signal& signal, const Window& window) const {
    if (!FUSED) return prefetch_l2(points(signal, window) + optimization_barrier(int(threadIdx.x)) * OWN);
    const Steps<Element, OWN, true> run{signal, window, threadIdx.x * 2 * OWN, 1};
    if (VALUES && run.holds(0)) prefetch_l2(run.origin(signal.values));
    if (run.holds(0) && signal.factor) prefetch_l2(run.origin(signal.factor));
  }

  DEVICE float scale() const { return 1.f / POINTS / p.level.count(); }

  template <bool CORRELATES>
  DEVICE void filter(Complex* x, float skip) const {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      Complex response = shared.response.get(threadIdx.x, i);
      response.re += skip;
      x[i] = x[i] * (CORRELATES ? response.conjugate() : response);
    }
  }

  DEVICE void finish_output(Complex* x, const Window& window, float skip) const {
    filter<false>(x, skip);
    const auto own = steps(p.y, window);
    const auto gate = FUSED ? own.load_factor() : Steps<T, OWN, true>::Loaded{};
    shared.fft.inverse(x);
    if (FUSED) own.apply_factor(x, gate);
    write(x, p.y, window);
  }

  // The skip term's gradient is the correlation at lag 0, which is the mean of its spectrum.
  DEVICE void write_dskip(float sum, u32 window, i64 channel) const {
#pragma unroll
    for (int lanes = WARP / 2; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
    const i64 part = ((p.chunk.first_window + window) * p.level.count() + segment) * WARPS + threadIdx.x / WARP;
    if (lane_id() == 0) *p.dskip_partials.at<float>(part, 0, channel) = sum * scale();
  }

  DEVICE void write_dh(Complex* sum, u32 group, u32 part) const {
    shared.fft.repeat_direction();
    shared.fft.inverse(sum);
    const i64 row = group * p.parts.value + part;
    const Window window{row, 0, row, 0};
    if (!FUSED && p.continues) {
      Complex earlier[OWN];
      read<false>(earlier, p.dh, window);
#pragma unroll
      for (int i = 0; i < OWN; ++i) sum[i] = sum[i] + earlier[i];
    }
    if (!FUSED || p.dh.values.dtype == F32) write<f32>(sum, p.dh, window);
    else write<FILTER_ELEMENT>(sum, p.dh, window);
  }
};

// One part of one group's windows.
struct Job {
  const Params& p;
  u32 group;
  const u32 part = p.parts.take(group), first = part * u32(p.part_items);
  const u32 end = min(first + u32(p.part_items), u32(p.channels_per_group.value* p.chunk.windows));

  DEVICE Window filter() const { return {group, 0, p.first_group + group, 0}; }
  DEVICE Window locate(u32 item) const {
    const u32 channel_in_group = p.channels_per_group.take(item);
    return p.chunk.at(item, group * u32(p.channels_per_group.value) + channel_in_group);
  }
};

DEVICE void prefetch(const Block& block, const Job& job, u32 item) {
  if (item >= job.end) return;
  block.prefetch(BACKWARD ? job.p.own_u : job.p.u, job.locate(item));
  if (BACKWARD) block.prefetch(job.p.g, job.locate(item));
  else if (FUSED) block.prefetch<T, false>(job.p.y, job.locate(item));
}

DEVICE void run(const Params& p, const Block& block, const Job& job) {
  BlockFft& fft = block.shared.fft;
  Complex x[OWN];
  block.read<false, FILTER_ELEMENT>(x, p.filter, job.filter());
  fft.forward(x);
#pragma unroll
  for (int i = 0; i < OWN; ++i) x[i] = x[i] * block.scale();
  block.shared.response.put(threadIdx.x, x);
  fft.repeat_direction();
#if BACKWARD
  Complex held[OWN];
  const auto dh = [&](int i) -> Complex& { return i < STORED ? block.shared.dh[i][threadIdx.x] : held[i]; };
#pragma unroll
  for (int i = 0; i < OWN; ++i) dh(i) = {};
#endif

#pragma unroll 1
  for (u32 item = job.first; item < job.end; ++item) {
    const auto here = [&] {
      return job.locate(optimization_barrier(int(item)));
    };  // cheaper to find again than to keep
    const auto skip = [&] { return p.skip.load_or(0.f, here().channel) * block.scale(); };
    prefetch(block, job, item + 1);
#if !BACKWARD
    block.read<true>(x, p.u, here());
    const float own_skip = skip();
    fft.forward(x);
    block.finish_output(x, here(), own_skip);
#else
    Complex g[OWN];
    block.read<true>(g, p.g, here());
    fft.forward(g);
    block.read<false>(x, p.own_u, here());
    fft.repeat_direction();
    fft.forward(x);
    float dskip = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      dh(i) = dh(i).plus_product(g[i], x[i].conjugate());
      dskip = fmaf(g[i].im, x[i].im, fmaf(g[i].re, x[i].re, dskip));
    }
    u32 window = item;
    p.channels_per_group.take(window);
    if (p.dskip_partials) block.write_dskip(dskip, window, here().channel);
    block.filter<true>(g, skip());
    fft.inverse(g);
    block.write(g, p.du, here());
    if (!p.y.values) continue;
    if (p.u.values) {  // windows overlap, so this is not own_u
      block.read<false>(x, p.u, here());
      fft.forward(x);
    } else {
      fft.repeat_direction();
    }
    block.finish_output(x, here(), skip());
#endif
  }
#if BACKWARD
#pragma unroll
  for (int i = 0; i < OWN; ++i) x[i] = dh(i) * block.scale();
  block.write_dh(x, job.group, job.part);
#endif
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  const Block block{p, FUSED ? 0 : blockIdx.x % p.level.count()};
  // From the last job to the first, so that L2 still holds what the kernel before wrote last.
  const int first = p.jobs - 1 - (FUSED ? blockIdx.x : blockIdx.x / p.level.count()) * p.block_jobs;
  const int end = max(first - int(p.block_jobs), -1);
  const auto approach = [&](int index) {
    const Job job{p, u32(index)};
    block.prefetch<FILTER_ELEMENT>(p.filter, job.filter());
    prefetch(block, job, job.first);
  };
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  approach(first);
  block.shared.fft.prepare(p.level, block.segment);
#pragma unroll 1
  for (int index = first; index > end; --index) {
    if (index - 1 > end) approach(index - 1);
    run(p, block, {p, u32(index)});
  }
}
