// Rotary position embedding (RoPE) in the half-split, GPT-NeoX convention: elements i and i + dim / 2 of each head turn
// by the angle whose cosine and sine the tables give. The inverse rotation is the backward pass.
//
// A thread has one fragment of pairs in HEADS heads of one token, so it reads the tables once for them.
//
// Parameters: ELEMENT, COS, SIN, WHOLE, THREADS, HEADS.
#include "fragments.cuh"

struct Params {
  Array x, cos, sin, y;  // the last axis of each is dense
  i64 tokens, length, heads, pairs, inverse;
  Divisor token_threads, head_threads;
};

// Each THREADS tokens are dealt out fragment by fragment, which keeps the numbers that are divided small.
KERNEL(THREADS, 1, Params) {
  u32 token_tile = blockIdx.x;
  u32 index = p.token_threads.take(token_tile) * THREADS + threadIdx.x;
  u32 head_group = p.token_threads.take(index);
  const int column = p.head_threads.take(head_group) * FRAGMENT;
  const i64 token = i64(token_tile) * THREADS + index, batch = token / p.length, time = token - batch * p.length;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (token >= p.tokens) return;

  float cosine[FRAGMENT], sine[FRAGMENT], first[HEADS][FRAGMENT], second[HEADS][FRAGMENT];
  load_fragment(cosine, p.cos.at<COS>(batch, time), column, p.pairs);
  load_fragment(sine, p.sin.at<SIN>(batch, time), column, p.pairs);
  const auto head = [&](int j) { return i64(head_group) * HEADS + j; };
  const auto pairs = [&](int j) { return head(j) < p.heads ? int(p.pairs) : 0; };
#pragma unroll
  for (int j = 0; j < HEADS; ++j) {
    const ELEMENT* x = p.x.at<ELEMENT>(batch, time, head(j));
    load_fragment(first[j], x, column, pairs(j));
    load_fragment(second[j], x + p.pairs, column, pairs(j));
  }
#pragma unroll
  for (int j = 0; j < HEADS; ++j) {
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) {
      const float a = first[j][i], b = second[j][i], turn = p.inverse ? -sine[i] : sine[i];
      first[j][i] = a * cosine[i] - b * turn, second[j][i] = a * turn + b * cosine[i];
    }
    ELEMENT* y = p.y.at<ELEMENT>(batch, time, head(j));
    store_fragment(y, column, pairs(j), first[j]);
    store_fragment(y + p.pairs, column, pairs(j), second[j]);
  }
}
