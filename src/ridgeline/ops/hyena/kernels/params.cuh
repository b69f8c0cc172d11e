// The arguments of the filters' kernels, in the order that `arguments.py` packs them.
#pragma once
#include "sequences.cuh"

struct Params {
  Array x2, x1, v, y;              // (batch, channel, time). In a block all three inputs are the projection.
  Array weights, log_poles;        // (group, size): taps with lag 0 first, or residues and their poles
  Array skip, bias;                // (channel)
  Array state_in, state_out;       // (sequence, channel, history or mode)
  Array mask;                      // (batch, time)
  Array cu_seqlens;                // (sequence + 1)
  Array short_weight, short_bias;  // (column, tap) with the current token last, and (column)
  Array short_in, short_out;       // (sequence, column, history)
  Array carries;                   // (sequence, channel, segment and mode): what each segment adds to the state
  Array checkpoints;               // (batch, slot, channel and mode): the state before each tile but the first
  i64 sequences, channels, length, group_size;
  i64 size;        // taps or modes
  i64 short_taps;  // 0 outside a block
  i64 head_size, interleaved, flipped;
  i64 segments;         // parts that each sequence is cut into
  i64 aggregates_only;  // fill `carries` and write nothing else

  // The three streams are stored in the order x2, x1, v; `flipped` swaps the roles of the first two.
  DEVICE const Array& stream(int slot) const { return slot == 0 ? x2 : slot == 1 ? x1 : v; }

  // Where a channel's stream lies in a block's projection. Divisions are far cheaper in 32 bits.
  DEVICE u32 column(u32 slot, u32 channel) const {
    const u32 head = head_size, width = channels;
    const u32 split = (channel / head * 3 + slot) * head + channel % head;
    return interleaved ? split % width * 3 + split / width : split;
  }

  DEVICE Sequences all_sequences() const { return {cu_seqlens, sequences, length}; }
  DEVICE bool is_token(i64 batch, i64 time) const { return !mask || *mask.at<char>(batch, time); }
};
