// The arguments of the backward kernel, and the order in which a worker takes its tiles.
//
// All sequences lie end to end on one axis, which is cut into ranges of equal length. A worker owns the tiles that
// begin in its range, and walks them from the last to the first, across any boundaries. So its work and its part of
// the weights' gradients do not depend on how many sequences there are, or how uneven.
#pragma once
#include "row.cuh"

// `y` is the output's gradient, and `state_out` and `short_out` are those of the final states. `segments` counts the
// workers of a channel. `carries` is (channel, worker, mode).
struct Gradients : Params {
  Array dx2, dx1, dv;  // in a block all three are the projection's
  Array dstate, dshort_state;
  // Each worker's part of a gradient, as (channel or column and worker, 1, size).
  Array weight_parts, pole_parts, skip_parts, bias_parts, short_weight_parts, short_bias_parts;
  i64 range;  // steps of a worker
  i64 leads;  // tiles are laid as in time_contiguous.cu

  DEVICE const Array& gradient(int slot) const { return slot == 0 ? dx2 : slot == 1 ? dx1 : dv; }
};

enum Role : int {
  OWN,
  WARM_UP,  // the tile after the worker's last, which only gives it the gradients that flow back
  HISTORY,  // the tile before its first, which is only read
  NONE
};

// What the walk knows of a tile.
struct alignas(VECTOR_BYTES) Stop {
  int start, remaining;  // as in `Place`
  Role role;
  int is_plain;       // it is owned, and neither it nor the tile before meets a state or a mask
  i64 batch, time;    // of its first step
  const float* kept;  // the band's checkpoints, if it has any
  int opens, closes;  // its sequence
  i64 offset, end;    // of its sequence
  i64 sequence;
  int is_edge;  // some of its steps may be padding, or lie outside the sequence
  int alike;    // tiles next in the walk that differ only in their time

  DEVICE Stop as_plain() const { return {2 * TILE, 2 * TILE, OWN, true, 0, 0, nullptr, opens, closes}; }
  DEVICE Place place() const { return {start, remaining, false}; }
};

struct Walk {
  const Gradients& p;
  const int channel;
  const u32 worker;

  DEVICE i64 low() const { return worker * p.range; }
  DEVICE bool is_last() const { return worker + 1 == p.segments; }

  // A summary is for the workers before this one, so it covers only the sequence that reaches into their ranges.
  DEVICE Stop first() const {
    const i64 reached = low() + (p.summarise ? 0 : p.range) - 1;
    const bool takes_last = is_last() && !p.summarise;
    Stop stop = enter(takes_last ? p.sequences - 1 : p.all_sequences().holding(reached / p.length, reached).index);
    const i64 later = is_last() ? 0 : (position(stop) - low() - p.range) / TILE;
    if (later > 0) stop.time -= later * TILE, stop.closes = false;
    return classified(stop);
  }

  DEVICE Stop next(Stop stop) const {
    if (stop.alike > 0) {
      stop.time -= TILE, --stop.alike;
      if (MODAL && !STATES_ONLY) stop.kept = checkpoint(p, stop.batch, stop.time, opaque(channel));
      return stop;
    }
    if (stop.role >= HISTORY || (stop.opens && stop.sequence == 0)) {
      stop.role = NONE, stop.is_plain = false;
      return stop;
    }
    if (stop.opens) return classified(enter(stop.sequence - 1));
    stop.time -= TILE, stop.closes = false;
    return classified(stop);
  }

  // The workers after this one in whose ranges the stop's sequence has tiles.
  DEVICE int later_workers(const Stop& stop) const { return position(enter(stop.sequence)) / p.range - worker; }

 private:
  // A history comes before its sequence as a tile of its own.
  DEVICE bool has_prelude() const { return (!MODAL && p.state_in) || p.short_in; }
  DEVICE i64 position(const Stop& stop) const { return stop.batch * p.length + max(stop.time, stop.offset); }

  // Returns the last tile of a sequence, or of the last one up to it that has any work.
  DEVICE Stop enter(i64 index) const {
    Sequence sequence = p.all_sequences()[index];
    while (sequence.start == sequence.end && !p.state_in && !p.short_in && sequence.index > 0)
      sequence = p.all_sequences()[sequence.index - 1];
    const int lead = p.leads ? lead_of(p, sequence.batch, opaque(channel), sequence.start) : 0;
    Stop stop{};
    stop.sequence = sequence.index, stop.batch = sequence.batch, stop.offset = sequence.start, stop.end = sequence.end;
    stop.time = stop.offset - lead + (stop.end - stop.offset + lead - 1) / TILE * TILE;
    stop.closes = true;
    return stop;
  }

  DEVICE Stop classified(Stop stop) const {
    stop.start = clamp(stop.time - stop.offset, -2 * TILE, 2 * TILE);
    stop.remaining = clamp(stop.end - stop.time, 0, 2 * TILE);
    stop.opens = stop.start <= (has_prelude() ? -TILE : 0);
    stop.is_edge = !stop.place().is_inside() || p.mask;
    // The tile that an earlier worker warms up on is no part of a summary.
    const i64 along = position(stop) - low();
    stop.role = along < (p.summarise ? TILE : 0) ? HISTORY : along >= p.range && !is_last() ? WARM_UP : OWN;
    const bool meets_initial = stop.start < (MODAL ? 1 : TILE) && (p.state_in || p.short_in);
    const bool meets_final = stop.remaining < 2 * TILE && (p.state_out || p.short_out);
    stop.is_plain = stop.role == OWN && !p.mask && !meets_initial && !meets_final;
    const bool is_far = stop.role == OWN && stop.remaining == 2 * TILE;
    stop.alike = is_far ? clamp(min(stop.time - stop.offset, along) / TILE - 2, 0, 1 << 30) : 0;
    const bool has_checkpoint = MODAL && !STATES_ONLY && stop.role < HISTORY && stop.start > 0;
    stop.kept = has_checkpoint ? checkpoint(p, stop.batch, stop.time, opaque(channel)) : nullptr;
    return stop;
  }
};
