// The arguments of the backward kernel, and its tile scheduler.
//
// All sequences lie end to end on one axis, which is cut into ranges of equal length. A persistent CTA owns the tiles
// that begin in its range, and takes them from the last to the first, across any boundaries. So its work and its
// partial sums of the weights' gradients do not depend on how many sequences there are, or how uneven.
#pragma once
#include "row.cuh"

// `y` is the output's gradient, and `state_out` and `short_out` are those of the final states. `segments` counts the
// CTAs of a channel. `carries` is (channel, CTA, mode).
struct BackwardParams : Params {
  Array dx2, dx1, dv;  // in a block all three are the projection's
  Array dstate, dshort_state;
  // Each CTA's partial sum of a gradient, as (channel or column and CTA, 1, size).
  Array weight_partials, pole_partials, skip_partials, bias_partials, short_weight_partials, short_bias_partials;
  i64 range;  // steps of a CTA
  i64 leads;  // tiles are laid as in time_contiguous.cu

  DEVICE const Array& gradient(int slot) const { return slot == 0 ? dx2 : slot == 1 ? dx1 : dv; }
};

enum Role : int {
  OWN,
  WARM_UP,  // the tile after the CTA's last, which only gives it the gradients that flow back
  HISTORY,  // the tile before its first, which is only read
  NONE
};

// What the scheduler knows of a tile.
struct alignas(VECTOR_BYTES) TileInfo {
  int start, remaining;  // as in `TileBounds`
  Role role;
  int is_plain;        // it is owned, and neither it nor the tile before meets a state or a mask
  i64 batch, time;     // of its first step
  const float* saved;  // the channel tile's checkpoints, if it has any
  int opens, closes;   // its sequence
  i64 offset, end;     // of its sequence
  i64 sequence;
  int is_edge;  // some of its steps may be padding, or lie outside the sequence
  int alike;    // coming tiles that differ only in their time

  DEVICE TileInfo as_plain() const { return {2 * TILE, 2 * TILE, OWN, true, 0, 0, nullptr, opens, closes}; }
  DEVICE TileBounds bounds() const { return {start, remaining, false}; }
};

struct TileScheduler {
  const BackwardParams& p;
  const int channel;
  const u32 cta;

  DEVICE i64 low() const { return cta * p.range; }
  DEVICE bool is_last() const { return cta + 1 == p.segments; }

  // An aggregate is for the CTAs before this one, so it covers only the sequence that reaches into their ranges.
  DEVICE TileInfo first() const {
    const i64 reached = low() + (p.aggregates_only ? 0 : p.range) - 1;
    const bool takes_last = is_last() && !p.aggregates_only;
    TileInfo info = enter(takes_last ? p.sequences - 1 : p.all_sequences().holding(reached / p.length, reached).index);
    const i64 later = is_last() ? 0 : (position(info) - low() - p.range) / TILE;
    if (later > 0) info.time -= later * TILE, info.closes = false;
    return classified(info);
  }

  DEVICE TileInfo next(TileInfo info) const {
    if (info.alike > 0) {
      info.time -= TILE, --info.alike;
      if (MODAL && !STATES_ONLY) info.saved = checkpoint(p, info.batch, info.time, optimization_barrier(channel));
      return info;
    }
    if (info.role >= HISTORY || (info.opens && info.sequence == 0)) {
      info.role = NONE, info.is_plain = false;
      return info;
    }
    if (info.opens) return classified(enter(info.sequence - 1));
    info.time -= TILE, info.closes = false;
    return classified(info);
  }

  // The CTAs after this one in whose ranges the tile's sequence has tiles.
  DEVICE int later_ctas(const TileInfo& info) const { return position(enter(info.sequence)) / p.range - cta; }

 private:
  // A history comes before its sequence as a tile of its own.
  DEVICE bool has_prelude() const { return (!MODAL && p.state_in) || p.short_in; }
  DEVICE i64 position(const TileInfo& info) const { return info.batch * p.length + max(info.time, info.offset); }

  // Returns the last tile of a sequence, or of the last one up to it that has any work.
  DEVICE TileInfo enter(i64 index) const {
    Sequence sequence = p.all_sequences()[index];
    while (sequence.start == sequence.end && !p.state_in && !p.short_in && sequence.index > 0)
      sequence = p.all_sequences()[sequence.index - 1];
    const int lead = p.leads ? lead_of(p, sequence.batch, optimization_barrier(channel), sequence.start) : 0;
    TileInfo info{};
    info.sequence = sequence.index, info.batch = sequence.batch, info.offset = sequence.start, info.end = sequence.end;
    info.time = info.offset - lead + (info.end - info.offset + lead - 1) / TILE * TILE;
    info.closes = true;
    return info;
  }

  DEVICE TileInfo classified(TileInfo info) const {
    info.start = clamp(info.time - info.offset, -2 * TILE, 2 * TILE);
    info.remaining = clamp(info.end - info.time, 0, 2 * TILE);
    info.opens = info.start <= (has_prelude() ? -TILE : 0);
    info.is_edge = !info.bounds().is_inside() || p.mask;
    // The tile that an earlier CTA warms up on is no part of an aggregate.
    const i64 along = position(info) - low();
    info.role = along < (p.aggregates_only ? TILE : 0) ? HISTORY : along >= p.range && !is_last() ? WARM_UP : OWN;
    const bool meets_initial = info.start < (MODAL ? 1 : TILE) && (p.state_in || p.short_in);
    const bool meets_final = info.remaining < 2 * TILE && (p.state_out || p.short_out);
    info.is_plain = info.role == OWN && !p.mask && !meets_initial && !meets_final;
    const bool is_interior = info.role == OWN && info.remaining == 2 * TILE;
    info.alike = is_interior ? clamp(min(info.time - info.offset, along) / TILE - 2, 0, 1 << 30) : 0;
    const bool has_checkpoint = MODAL && !STATES_ONLY && info.role < HISTORY && info.start > 0;
    info.saved = has_checkpoint ? checkpoint(p, info.batch, info.time, optimization_barrier(channel)) : nullptr;
    return info;
  }
};
