// Which tiles of which sequence a CTA of the forward kernels takes.
#pragma once
#include "varlen.cuh"

struct WorkRange {
  i64 sequence, batch;
  i64 offset, length;  // the sequence's place on the time axis
  int segment;
  int segment_tiles;
  i64 first;  // time, in the sequence, of the first tile
  int tiles;
  bool warms_up;
  int first_start, last_remaining;

  DEVICE WorkRange(const Params& p, i64 sequence, int segment) : sequence(sequence), segment(segment) {
    const Sequence own = VARLEN ? Sequence{0, 0, 0, p.length} : p.all_sequences()[sequence];
    batch = own.batch, offset = own.start, length = own.end - own.start;
  }

  // Lays tiles from `lead` steps before the sequence. A filter with a finite history reads one tile ahead
  // of its own. Returns whether there is any work.
  DEVICE bool lay_tiles(const Params& p, int lead, bool has_history) {
    const u32 total = length + lead == 0 ? 1 : ceil_div(length + lead, TILE);
    segment_tiles = (total + u32(p.segments) - 1) / u32(p.segments);
    const i64 before = i64(segment) * segment_tiles;
    if (before >= total || (p.aggregates_only && before + segment_tiles >= total)) return false;
    warms_up = has_history && (segment > 0 || p.state_in || p.state_out);
    first = (before - warm_up_tiles()) * TILE - lead;
    tiles = clamp(total - before, 0, segment_tiles) + warm_up_tiles();
    first_start = clamp(first, -2 * TILE, 2 * TILE);
    last_remaining = clamp(length - time(tiles - 1), 0, 2 * TILE);
    return true;
  }

  DEVICE int warm_up_tiles() const { return warms_up ? 1 : 0; }
  DEVICE i64 time(int tile) const { return first + i64(tile) * TILE; }

  // The tiles that touch neither a state nor an end of the sequence, for which `TileBounds::interior` can stand.
  DEVICE int first_interior() const { return warm_up_tiles() + (first_start + warm_up_tiles() * TILE <= 0 ? 1 : 0); }
  DEVICE int interior_tiles() const {
    return max(tiles - first_interior() - (last_remaining < TILE ? 1 : 0) - (last_remaining < 2 * TILE ? 1 : 0), 0);
  }

  DEVICE TileBounds bounds(int tile) const {
    return {first_start + min(tile, 4) * TILE, last_remaining + min(tiles - 1 - tile, 2) * TILE, warms_up && tile == 0};
  }
};
