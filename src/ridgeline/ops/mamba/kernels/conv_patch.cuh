// Patches of ROWS channels by STEPS steps in a thread's registers, moved as vectors along the contiguous axis.
#pragma once
#include "conv.cuh"

using Element = ELEMENT;
constexpr int HISTORY = TAPS - 1;
constexpr int WIDTH = CHANNEL_LAST ? ROWS : VECTOR_BYTES / sizeof(Element);  // elements in a piece
constexpr int PIECE_STEPS = CHANNEL_LAST ? 1 : WIDTH;
constexpr bool CUTS = PIECE_STEPS > 4;  // at a sequence's ends; shorter pieces are as quick to gather
static_assert((CHANNEL_LAST || ROWS == 1) && STEPS % PIECE_STEPS == 0);

// The piece of channel-last rows of odd width, in which no wider access is aligned.
struct Single {
  Element value;

  DEVICE float operator[](int) const { return widen(value); }
};
using Piece = Choose<WIDTH == 1, Single, Vector<Element, WIDTH + WIDTH % 2>>::Type;

template <int N>
DEVICE auto to_piece(const float (&values)[N]) {
  if constexpr (N == 1) return Single{narrow<Element>(values[0])};
  else return to_vector<Element, N>(values);
}

// A thread's channels, and the part of one sequence that it is working on. Steps count from the start of its span.
struct Place {
  u32 channel, sequence;
  int rows;
  const i64& channels;  // of the tensor; as a reference it holds no register
  int low, high;        // the sequence's ends; exact only near the span

  DEVICE bool holds(int step, int steps = 1) const { return step >= low && step + steps <= high; }
};

// A thread's channels of a tensor, from the start of its span on.
struct Cursor {
  const Array& array;
  Element* origin;
  bool has_vectors;

  DEVICE Cursor(const Array& array, u32 batch, const Place& place, i64 time)
      : array(array), origin(array.at<Element>(batch, place.channel, time)) {
    const i64 gap = CHANNEL_LAST ? array.stride[2] * i64(sizeof(Element)) : 0;
    has_vectors = array.stride[CHANNEL_LAST ? 1 : 2] == 1 && place.rows == ROWS && gap == int(gap) &&
                  (u32(reinterpret_cast<i64>(origin)) | u32(gap)) % sizeof(Piece) == 0;
  }

  // The piece at step `start + offset`. With a constant offset and a 32-bit gap its address takes one instruction.
  DEVICE Piece& piece(int start, int offset = 0) const {
    if (!CHANNEL_LAST) return *reinterpret_cast<Piece*>(origin + start + offset);
    const int gap = int(array.stride[2]) * int(sizeof(Element));
    return *reinterpret_cast<Piece*>(advance(advance(reinterpret_cast<char*>(origin), start, gap), offset, gap));
  }

  // Whether a piece that reaches past the end of the row stays inside the tensor. Its start always does.
  DEVICE bool goes_on(const Place& place) const {
    return opaque(int(place.channel)) + 1 < int(place.channels) && array.stride[1] >= WIDTH;
  }

  DEVICE Element& element(int row, int step) const { return origin[array.offset(0, row, step)]; }
};

constexpr int pieces_before(int step) { return (step + TAPS * PIECE_STEPS) / PIECE_STEPS - TAPS; }  // rounds down

// The steps [FROM, TO) after a patch's start. Outside the sequence they are zero, or the state if IS_INPUT.
template <int FROM, int TO, bool IS_INPUT>
struct Window {
  static constexpr int FIRST = pieces_before(FROM), END = pieces_before(TO + PIECE_STEPS - 1);
  Piece pieces[END > FIRST ? END - FIRST : 1];

  DEVICE void load(const Cursor& cursor, const Array& state, const Place& place, int start) {
    if (cursor.has_vectors && place.holds(start + FIRST * PIECE_STEPS, (END - FIRST) * PIECE_STEPS)) {
#pragma unroll
      for (int k = FIRST; k < END; ++k) pieces[k - FIRST] = cursor.piece(start, k * PIECE_STEPS);
      return;
    }
    if constexpr (CHANNEL_LAST && ROWS > 1 && !PACKED)
      if (place.rows == ROWS && place.holds(start + FIRST, END - FIRST)) {  // odd offsets: no load waits for another
        const Element* source = &cursor.element(0, opaque(start) + FIRST);
#pragma unroll
        for (int k = 0; k < END - FIRST; ++k, source += cursor.array.stride[2])
#pragma unroll
          for (int row = 0; row < ROWS; ++row) push(pieces[k], source[row * cursor.array.stride[1]]);
        return;
      }
    const int low = IS_INPUT && state ? place.low - HISTORY : place.low;
#pragma unroll
    for (int k = FIRST; k < END; ++k) {
      const int step = start + k * PIECE_STEPS;
      Piece& piece = pieces[k - FIRST];
      piece = {};
      if (cursor.has_vectors && place.holds(step, PIECE_STEPS)) piece = cursor.piece(step);
      else if (step + PIECE_STEPS <= low || step >= place.high) continue;
      else if (CUTS && low == place.low && cursor.has_vectors && cursor.goes_on(place))
        cut(piece, cursor, place, opaque(step));
      else gather(piece, cursor, state, place, opaque(step), low);
    }
  }

  DEVICE float operator()(int row, int step) const {
    const int index = step - FIRST * PIECE_STEPS;
    return pieces[index / PIECE_STEPS][CHANNEL_LAST ? row : index % PIECE_STEPS];
  }

 private:
  // Loads a whole 16-bit piece at an end of the sequence, and zeroes what lies beside it.
  template <class Whole>
  static DEVICE void cut(Whole& piece, const Cursor& cursor, const Place& place, int first) {
    if constexpr (CUTS) {
      const u32 inside = (1u << min(place.high - first, WIDTH)) - (1u << max(place.low - first, 0));
      piece = cursor.piece(first);
#pragma unroll
      for (int w = 0; w < WIDTH / 2; ++w) {
        const u32 pair = inside >> 2 * w;
        piece.word[w] &= (pair & 1) * 0xffffu + (pair & 2) * (0xffff0000u / 2);
      }
    }
  }

  // Shifts the elements in one by one, since indexing the piece at run time would move it out of registers.
  static DEVICE void gather(Piece& piece, const Cursor& cursor, const Array& state, const Place& place, int first,
                            int low) {
#pragma unroll 1
    for (int i = 0; i < WIDTH; ++i) {
      const int row = CHANNEL_LAST ? i : 0, step = CHANNEL_LAST ? first : first + i;
      Element value = {};
      if (row < place.rows && place.holds(step)) value = cursor.element(row, step);
      else if (IS_INPUT && row < place.rows && step >= low && step < place.low)
        value = narrow<Element>(state.load(opaque(int(place.sequence)), opaque(int(place.channel)) + row, step - low));
      push(piece, value);
    }
  }

  static DEVICE void push(Single& piece, Element value) { piece.value = value; }

  template <class T, int N>
  static DEVICE void push(Vector<T, N>& piece, T value) {
    constexpr int WORDS = sizeof(piece) / 4;
#pragma unroll
    for (int w = 0; w < WORDS; ++w) {
      const u32 next = piece.word[(w + 1) % WORDS];
      if constexpr (SAME<T, f32>) piece.word[w] = w + 1 < WORDS ? next : __float_as_uint(value);
      else piece.word[w] = piece.word[w] >> 16 | (w + 1 < WORDS ? next : value.bits) << 16;
    }
  }
};

// Stores value(row, step) for a patch's own steps. It is called on them in order of time.
template <class Value>
DEVICE void store_patch(const Cursor& cursor, const Place& place, int start, Value value) {
  constexpr int PIECES = STEPS / PIECE_STEPS;
  Piece pieces[PIECES];
#pragma unroll
  for (int k = 0; k < PIECES; ++k) {
    float values[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = CHANNEL_LAST ? value(i, k) : value(0, k * WIDTH + i);
    pieces[k] = to_piece(values);
  }
  if (cursor.has_vectors && place.holds(start, STEPS)) {
#pragma unroll
    for (int k = 0; k < PIECES; ++k) cursor.piece(start, k * PIECE_STEPS) = pieces[k];
    return;
  }
#pragma unroll
  for (int k = 0; k < PIECES; ++k) {
    const int first = opaque(start) + k * PIECE_STEPS;
    Element* target = &cursor.element(0, first);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i, target += cursor.array.stride[CHANNEL_LAST ? 1 : 2])
      if (CHANNEL_LAST ? i < place.rows && place.holds(first) : place.holds(first + i))
        *target = narrow<Element>(pieces[k][i]);
  }
}
