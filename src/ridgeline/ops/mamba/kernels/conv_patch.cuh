// Patches of ROWS channels by STEPS steps in a thread's registers, moved as vectors along the contiguous axis.
#pragma once
#include "conv.cuh"

using Element = ELEMENT;
constexpr int HISTORY = TAPS - 1;
constexpr int WIDTH = CHANNEL_LAST ? ROWS : VECTOR_BYTES / sizeof(Element);  // elements in a fragment
constexpr int FRAGMENT_STEPS = CHANNEL_LAST ? 1 : WIDTH;
constexpr bool CUTS = FRAGMENT_STEPS > 4;  // at a sequence's ends; shorter fragments are as quick to gather
static_assert((CHANNEL_LAST || ROWS == 1) && STEPS % FRAGMENT_STEPS == 0);

// The fragment of channel-last rows of odd width, in which no wider access is aligned.
struct Single {
  Element value;

  DEVICE float operator[](int) const { return widen(value); }
};
using Fragment = Choose<WIDTH == 1, Single, Vector<Element, WIDTH + WIDTH % 2>>::Type;

template <int N>
DEVICE auto to_fragment(const float (&values)[N]) {
  if constexpr (N == 1) return Single{narrow<Element>(values[0])};
  else return to_vector<Element, N>(values);
}

// A thread's channels, and the part of one sequence that it is working on. Steps count from the start of its range.
struct PatchBounds {
  u32 channel, sequence;
  int rows;
  const i64& channels;  // of the tensor; as a reference it holds no register
  int low, high;        // the sequence's ends; exact only near the range

  DEVICE bool holds(int step, int steps = 1) const { return step >= low && step + steps <= high; }
};

// A thread's channels of a tensor, from the start of its range on.
struct Cursor {
  const Array& array;
  Element* origin;
  bool has_vectors;

  DEVICE Cursor(const Array& array, u32 batch, const PatchBounds& bounds, i64 time)
      : array(array), origin(array.at<Element>(batch, bounds.channel, time)) {
    const i64 gap = CHANNEL_LAST ? array.stride[2] * i64(sizeof(Element)) : 0;
    has_vectors = array.stride[CHANNEL_LAST ? 1 : 2] == 1 && bounds.rows == ROWS && gap == int(gap) &&
                  (u32(reinterpret_cast<i64>(origin)) | u32(gap)) % sizeof(Fragment) == 0;
  }

  // The fragment at step `start + offset`. With a constant offset and a 32-bit gap its address takes one instruction.
  DEVICE Fragment& fragment(int start, int offset = 0) const {
    if (!CHANNEL_LAST) return *reinterpret_cast<Fragment*>(origin + start + offset);
    const int gap = int(array.stride[2]) * int(sizeof(Element));
    return *reinterpret_cast<Fragment*>(advance(advance(reinterpret_cast<char*>(origin), start, gap), offset, gap));
  }

  DEVICE bool runs_on(const PatchBounds& bounds) const {
    return optimization_barrier(int(bounds.channel)) + 1 < int(bounds.channels) && array.can_run_on(1, WIDTH);
  }

  DEVICE Element& element(int row, int step) const { return origin[array.offset(0, row, step)]; }
};

constexpr int fragments_before(int step) {
  return (step + TAPS * FRAGMENT_STEPS) / FRAGMENT_STEPS - TAPS;
}  // rounds down

// The steps [FROM, TO) after a patch's start. Outside the sequence they are zero, or the state if IS_INPUT.
template <int FROM, int TO, bool IS_INPUT>
struct Window {
  static constexpr int FIRST = fragments_before(FROM), END = fragments_before(TO + FRAGMENT_STEPS - 1);
  Fragment fragments[END > FIRST ? END - FIRST : 1];

  DEVICE void load(const Cursor& cursor, const Array& state, const PatchBounds& bounds, int start) {
    if (cursor.has_vectors && bounds.holds(start + FIRST * FRAGMENT_STEPS, (END - FIRST) * FRAGMENT_STEPS)) {
#pragma unroll
      for (int k = FIRST; k < END; ++k) fragments[k - FIRST] = cursor.fragment(start, k * FRAGMENT_STEPS);
      return;
    }
    if constexpr (CHANNEL_LAST && ROWS > 1 && !PACKED)
      if (bounds.rows == ROWS && bounds.holds(start + FIRST, END - FIRST)) {  // odd offsets: no load waits for another
        const Element* source = &cursor.element(0, optimization_barrier(start) + FIRST);
#pragma unroll
        for (int k = 0; k < END - FIRST; ++k, source += cursor.array.stride[2])
#pragma unroll
          for (int row = 0; row < ROWS; ++row) push(fragments[k], source[row * cursor.array.stride[1]]);
        return;
      }
    const int low = IS_INPUT && state ? bounds.low - HISTORY : bounds.low;
#pragma unroll
    for (int k = FIRST; k < END; ++k) {
      const int step = start + k * FRAGMENT_STEPS;
      Fragment& fragment = fragments[k - FIRST];
      fragment = {};
      if (cursor.has_vectors && bounds.holds(step, FRAGMENT_STEPS)) fragment = cursor.fragment(step);
      else if (step + FRAGMENT_STEPS <= low || step >= bounds.high) continue;
      else if (CUTS && low == bounds.low && cursor.has_vectors && cursor.runs_on(bounds))
        cut(fragment, cursor, bounds, optimization_barrier(step));
      else gather(fragment, cursor, state, bounds, optimization_barrier(step), low);
    }
  }

  DEVICE float operator()(int row, int step) const {
    const int index = step - FIRST * FRAGMENT_STEPS;
    return fragments[index / FRAGMENT_STEPS][CHANNEL_LAST ? row : index % FRAGMENT_STEPS];
  }

 private:
  // Loads a whole 16-bit fragment at an end of the sequence, and zeroes what lies beside it.
  template <class Whole>
  static DEVICE void cut(Whole& fragment, const Cursor& cursor, const PatchBounds& bounds, int first) {
    if constexpr (CUTS) {
      const u32 inside = (1u << min(bounds.high - first, WIDTH)) - (1u << max(bounds.low - first, 0));
      fragment = cursor.fragment(first);
#pragma unroll
      for (int w = 0; w < WIDTH / 2; ++w) {
        const u32 pair = inside >> 2 * w;
        fragment.word[w] &= (pair & 1) * 0xffffu + (pair & 2) * (0xffff0000u / 2);
      }
    }
  }

  // Shifts the elements in one by one, since indexing the fragment at run time would move it out of registers.
  static DEVICE void gather(Fragment& fragment, const Cursor& cursor, const Array& state, const PatchBounds& bounds,
                            int first, int low) {
#pragma unroll 1
    for (int i = 0; i < WIDTH; ++i) {
      const int row = CHANNEL_LAST ? i : 0, step = CHANNEL_LAST ? first : first + i;
      Element value = {};
      if (row < bounds.rows && bounds.holds(step)) value = cursor.element(row, step);
      else if (IS_INPUT && row < bounds.rows && step >= low && step < bounds.low)
        value = narrow<Element>(state.load(optimization_barrier(int(bounds.sequence)),
                                           optimization_barrier(int(bounds.channel)) + row, step - low));
      push(fragment, value);
    }
  }

  static DEVICE void push(Single& fragment, Element value) { fragment.value = value; }

  template <class T, int N>
  static DEVICE void push(Vector<T, N>& fragment, T value) {
    constexpr int WORDS = sizeof(fragment) / 4;
#pragma unroll
    for (int w = 0; w < WORDS; ++w) {
      const u32 next = fragment.word[(w + 1) % WORDS];
      if constexpr (SAME<T, f32>) fragment.word[w] = w + 1 < WORDS ? next : __float_as_uint(value);
      else fragment.word[w] = fragment.word[w] >> 16 | (w + 1 < WORDS ? next : value.bits) << 16;
    }
  }
};

// Stores value(row, step) for a patch's own steps. It is called on them in order of time.
template <class Value>
DEVICE void store_patch(const Cursor& cursor, const PatchBounds& bounds, int start, Value value) {
  constexpr int FRAGMENTS = STEPS / FRAGMENT_STEPS;
  Fragment fragments[FRAGMENTS];
#pragma unroll
  for (int k = 0; k < FRAGMENTS; ++k) {
    float values[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = CHANNEL_LAST ? value(i, k) : value(0, k * WIDTH + i);
    fragments[k] = to_fragment(values);
  }
  if (cursor.has_vectors && bounds.holds(start, STEPS)) {
#pragma unroll
    for (int k = 0; k < FRAGMENTS; ++k) cursor.fragment(start, k * FRAGMENT_STEPS) = fragments[k];
    return;
  }
#pragma unroll
  for (int k = 0; k < FRAGMENTS; ++k) {
    const int first = optimization_barrier(start) + k * FRAGMENT_STEPS;
    Element* target = &cursor.element(0, first);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i, target += cursor.array.stride[CHANNEL_LAST ? 1 : 2])
      if (CHANNEL_LAST ? i < bounds.rows && bounds.holds(first) : bounds.holds(first + i))
        *target = narrow<Element>(fragments[k][i]);
  }
}
