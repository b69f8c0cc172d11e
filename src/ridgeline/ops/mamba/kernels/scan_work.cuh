// The parameters of the scan's kernels, and a block's share of the work.
#pragma once
#include "sequences.cuh"
#include "tile.cuh"

using Element = ELEMENT;
constexpr int GROUP = MAX_STATES < 16 ? MAX_STATES : 16;    // states whose B and C are staged together
constexpr int INTERVAL = INTERVAL_BYTES / sizeof(Element);  // steps between checkpoints

enum MatrixLayout { TIME_CONTIGUOUS, STATE_CONTIGUOUS, CONSTANT };

// The tensors that pass through tiles. Backward, Y is the output's gradient. B and C are (batch, states, length) of
// their first group, or (channels, states) if constant.
enum Stream { U, DELTA, Z, Y, DU, DDELTA, DZ, B, C, STREAMS };

// `incoming` and `outgoing` are (sequences, channels, states): forward the initial and the final state, backward the
// gradients of the state after and before the launch's window of time.
struct Params {
  Array streams[STREAMS];
  i64 reaches[STREAMS];  // elements from each input's first to just past its last
  Array A, D, bias, state, incoming, outgoing;
  Array checkpoints;    // (batch, boundary, channels * states): the state before step boundary * INTERVAL
  Array aggregates;     // (sequences * segments, channels, states + 1): see scan_aggregate.cu
  Array dA, dD, dbias;  // partial sums, one for each sequence and segment
  Array dB, dC;         // partial sums: (batch * channel tiles, states, window), or like dA
  Sequences sequences;
  i64 channels, states;
  i64 channels_per_group;  // channels in a run that shares both B and C
  struct {
    i64 stride, channels_per_group;
  } groups[2];                      // of B and C
  i64 window_start, segment_steps;  // multiples of CHUNK
  i64 segments;
  i64 softplus;
  i64 adds_to_partials;  // an earlier launch has covered a later window
  i64 goes_on;           // the sequence does, on other devices, so every segment has neighbours
};

// A channel tile of channels, over the part of one sequence that lies in one segment. Chunks lie on the row's own grid
// wherever a packed sequence starts, which keeps them aligned and lets checkpoints be indexed by time.
// It lives in shared memory, where it takes no registers.
struct WorkRange {
  char* origins[STREAMS];
  i64 sequence, batch, start, end, channel;
  int rows, channel_tile, channel_tiles, segment;
  int first_chunk, end_chunk;
  int first_whole;
  u32 plain_chunks[2];  // from `first_whole` on, of the activations and of B and C

  // Called by the whole block.
  DEVICE void find(const Params& p) {
    if (threadIdx.x < WARP) {
      WorkRange own;
      own.locate(p);
      const u32 irregular = __ballot_sync(ALL_LANES, lane_id() < STREAMS && !bind(p, own, lane_id()));
      const u32 whole = p.sequences.length >> 31 ? 0 : max(int(own.end / CHUNK) - own.first_whole, 0);
      if (lane_id() == 0) {
        sequence = own.sequence, batch = own.batch, start = own.start, end = own.end, channel = own.channel;
        rows = own.rows, channel_tile = own.channel_tile, channel_tiles = own.channel_tiles, segment = own.segment;
        first_chunk = own.first_chunk, end_chunk = own.end_chunk, first_whole = own.first_whole;
        plain_chunks[0] = rows == CHANNELS && irregular % (1 << B) == 0 ? whole : 0;
        plain_chunks[1] = p.states % GROUP == 0 && irregular >> B == 0 ? whole : 0;
      }
    }
    __syncthreads();
  }

  DEVICE bool is_plain() const {
    return first_chunk >= first_whole && end_chunk - first_whole <= int(min(plain_chunks[0], plain_chunks[1]));
  }

  DEVICE i64 partial(const Params& p) const { return sequence * p.segments + segment; }

  DEVICE TileBounds bounds(int chunk) const {
    const i64 time = i64(chunk) * CHUNK;
    return {rows, int(max(start - time, i64(0))), int(min(end - time, i64(CHUNK)))};
  }

 private:
  DEVICE void locate(const Params& p) {
    const u32 channels_per_group = p.channels_per_group, group_tiles = (channels_per_group + CHANNELS - 1) / CHANNELS;
    channel_tiles = u32(p.channels) / channels_per_group * group_tiles;
    channel_tile = blockIdx.x % channel_tiles;
    const u32 rest = blockIdx.x / channel_tiles, channel_in_group = channel_tile % group_tiles * CHANNELS;
    channel = channel_tile / group_tiles * channels_per_group + channel_in_group;
    rows = min(channels_per_group - channel_in_group, u32(CHANNELS));

    segment = rest % u32(p.segments);
    const Sequence whole = p.sequences[rest / u32(p.segments)];
    sequence = whole.index, batch = whole.batch, start = whole.start, end = whole.end;
    const i64 segment_start = p.window_start + segment * p.segment_steps;
    const i64 low = max(start, segment_start), high = min(end, segment_start + p.segment_steps);
    first_chunk = low / CHUNK;
    end_chunk = low < high ? ceil_div(high, CHUNK) : first_chunk;
    first_whole = ceil_div(start, CHUNK);
  }

  // Notes a stream's origin, and returns whether its whole tiles are plain.
  DEVICE bool bind(const Params& p, const WorkRange& own, int stream) {
    constexpr u32 LAST = (U_LAST << U | U_LAST << DU | DELTA_LAST << DELTA | DELTA_LAST << DDELTA) |
                         (Z_LAST << Z | Z_LAST << DZ | Y_LAST << Y) |
                         ((B_LAYOUT == STATE_CONTIGUOUS) << B | (C_LAYOUT == STATE_CONTIGUOUS) << C);
    const Array& array = p.streams[stream];
    if (!array || (stream == B && B_LAYOUT == CONSTANT) || (stream == C && C_LAYOUT == CONSTANT)) return true;
    const int bytes = array.dtype == F32 ? 4 : 2, channel_last = LAST >> stream & 1;
    const auto& group = p.groups[stream == C];
    const i64 offset =
        stream < B ? own.channel * array.stride[1] : u32(own.channel) / u32(group.channels_per_group) * group.stride;
    char* origin = origins[stream] = array.data + (own.batch * array.stride[0] + offset) * bytes;
    const i64 across = array.stride[channel_last ? 2 : 1], along = array.stride[channel_last ? 1 : 2];
    const int fragment = stream < B && channel_last ? fragment_bytes(CHANNELS * sizeof(Element)) : VECTOR_BYTES;
    return along == 1 && across >> 31 == 0 && ((reinterpret_cast<i64>(origin) | across * bytes) & (fragment - 1)) == 0;
  }
};

// A tile of a stream; see `Tile`. Those of B and C hold the states from `first_state` on.
struct TileView {
  const Params& p;
  const WorkRange& work;
  const Array& array;
  Stream stream;
  int chunk, first_state;
  bool is_plain;

  DEVICE TileView(const Params& p, const WorkRange& work, Stream stream, int chunk, int first_state = 0)
      : p(p),
        work(work),
        array(p.streams[stream]),
        stream(stream),
        chunk(chunk),
        first_state(first_state),
        is_plain(u32(chunk - work.first_whole) < work.plain_chunks[stream >= B]) {}

  template <class T>
  DEVICE T* origin() const {
    return reinterpret_cast<T*>(work.origins[stream]) + first_state * array.stride[1];
  }

  template <class T>
  DEVICE T* end() const {
    return reinterpret_cast<T*>(array.data) + p.reaches[stream];
  }

  DEVICE TileBounds bounds() const {
    TileBounds bounds = work.bounds(optimization_barrier(chunk));
    if (stream >= B) bounds.rows = min(int(p.states) - first_state, GROUP);
    return bounds;
  }
};

// Makes a block's views. Most blocks have only PLAIN tiles, and their mainloop is compiled without the checks, whose
// branches would keep each tile's loads from overlapping the next one's.
template <bool PLAIN>
struct Views {
  static constexpr bool ARE_PLAIN = PLAIN;
  const Params& p;
  const WorkRange& work;

  DEVICE TileView operator()(Stream stream, int chunk, int first_state = 0) const {
    TileView view(p, work, stream, chunk, first_state);
    view.is_plain = PLAIN || view.is_plain;
    return view;
  }
};
