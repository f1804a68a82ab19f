// The steps of a recipe that compute: scaling, sums, and Winograd's transform.
//
// Each float operation is rounded by itself and in the order of delegate/graph/derive.py, so the
// compiler must not contract them.
#include "packing_steps.h"

enum { LANES = 4, TAPS = 3, MOST_POINTS = 6 };
enum { STRIP = 16 };  // vectors of filters that are transformed together

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef Floats UNALIGNED AnyFloats;

static Floats splat(float x) { return (Floats){x, x, x, x}; }

static Floats combined(int64_t step, Floats a, Floats b) {
  return step == STEP_SUBTRACT ? a - b : step == STEP_MULTIPLY ? a * b : a / b;
}

// Combines each of a run of floats with one operand, or with its own if `stride` is 1.
static void combine_run(int64_t step, AnyFloat* run, int64_t length, const AnyFloat* operands,
                        int64_t stride) {
  const Floats first = splat(operands[0]);
  int64_t at = 0;
  for (; at + LANES <= length; at += LANES) {
    Floats operand = first;
    if (stride) operand = *(const AnyFloats*)(operands + at);
    *(AnyFloats*)(run + at) = combined(step, *(AnyFloats*)(run + at), operand);
  }
  for (; at < length; at++)
    run[at] = combined(step, splat(run[at]), splat(operands[at * stride]))[0];
}

void pack_by_channel(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  const int64_t run = recipe_next_number(recipe);
  const RecipeBytes table = recipe_next_table(recipe);
  const int64_t channels = table.size / 4, length = run == 1 ? channels : run;
  if (input.bytes != target) memcpy(target, input.bytes, (size_t)input.size);
  for (int64_t first = 0, channel = 0; first < input.size / 4; first += length) {
    const AnyFloat* operands = (const AnyFloat*)table.bytes + channel;
    combine_run(recipe->step, (AnyFloat*)target + first, length, operands, run == 1);
    channel = run == 1 || channel + 1 == channels ? 0 : channel + 1;
  }
}

// Sums some bytes, or their halves, after flipping some bits of each.
static uint32_t sum_of(const uint8_t* bytes, int64_t count, uint8_t flip, bool by_halves) {
  typedef uint16_t Pairs __attribute__((vector_size(16)));
  typedef Pairs UNALIGNED AnyPairs;
  enum { MOST_TURNS = 128 };  // before a 16-bit lane could overflow
  uint32_t total = 0;
  int64_t at = 0;
  while (at + (int64_t)sizeof(Pairs) <= count) {
    Pairs sums = {0};
    for (int turn = 0; turn < MOST_TURNS && at + (int64_t)sizeof(Pairs) <= count; turn++) {
      Pairs pairs = *(const AnyPairs*)(bytes + at) ^ (uint16_t)(flip * 0x0101);
      if (by_halves) pairs = (pairs & 0x0F0F) + (pairs >> 4 & 0x0F0F);
      sums += (pairs & 0xFF) + (pairs >> 8);
      at += (int64_t)sizeof(Pairs);
    }
    for (size_t lane = 0; lane < sizeof(Pairs) / 2; lane++) total += sums[lane];
  }
#pragma GCC unroll 1
  for (; at < count; at++) {
    const uint32_t byte = bytes[at] ^ flip;
    total += by_halves ? (byte & 15) + (byte >> 4) : byte;
  }
  return total;
}

void pack_sum(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  const int64_t type = recipe_next_number(recipe);
  const int64_t run = recipe_next_number(recipe);
  const int64_t zero = recipe_next_number(recipe);
  const uint32_t factor = (uint32_t)recipe_next_number(recipe);
  // Flipping a signed element's top bit makes it unsigned, and adds that bit's worth to it.
  const bool by_halves = type == ELEMENT_INT4;
  const uint8_t added = by_halves ? 8 : type == ELEMENT_INT8 ? 128 : 0;
  const uint8_t flip = by_halves ? 0x88 : added;
  const int64_t length = by_halves ? run / 2 : run;
  for (int64_t row = 0; row < recipe->size / 4; row++) {
    const uint32_t total = sum_of(input.bytes + row * length, length, flip, by_halves);
    ((Any32*)target)[row] = (total - (uint32_t)((zero + added) * run)) * factor;
  }
}

typedef Floats Strip[STRIP];

// The values, at each point, of the polynomials whose coefficients are three strips of taps.
static void at_points(const Floats* first, const Floats* second, const Floats* third,
                      int64_t vectors, const AnyFloat* factors, int64_t points, Strip* values) {
  for (int64_t at = 0; at < vectors; at++) {
    values[0][at] = first[at] * factors[0];
    values[points - 1][at] = third[at];
  }
  for (int64_t point = 1; point < points - 1; point += 2, factors += TAPS) {
    const float a = factors[1], b = factors[2], c = factors[3];
    for (int64_t at = 0; at < vectors; at++) {
      const Floats even = first[at] * a + third[at] * c, odd = second[at] * b;
      values[point][at] = even + odd;
      values[point + 1][at] = even - odd;
    }
  }
}

void pack_winograd(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  const int64_t row = 4 * recipe_next_number(recipe);  // the bytes of one tap of one column
  const RecipeBytes table = recipe_next_table(recipe);
  const AnyFloat* factors = (const AnyFloat*)table.bytes;
  const int64_t points = 2 + 2 * (table.size / 4 / TAPS), plane = input.size / (TAPS * TAPS);
  Strip taps[TAPS], lines[TAPS][MOST_POINTS], values[MOST_POINTS];
  memset(taps, 0, sizeof taps);
  for (int64_t done = 0; done < plane;) {
    const int64_t along = done % row, left = row - along;
    const int64_t size = left < (int64_t)sizeof(Strip) ? left : (int64_t)sizeof(Strip);
    const int64_t vectors = (size + 4 * LANES - 1) / (4 * LANES);
    const uint8_t* filters = input.bytes + (done - along) * TAPS * TAPS + along;
    for (int64_t y = 0; y < TAPS; y++) {
      for (int64_t x = 0; x < TAPS; x++) {
        memcpy(taps[x], filters + (y * TAPS + x) * row, (size_t)size);
      }
      at_points(taps[0], taps[1], taps[2], vectors, factors, points, lines[y]);
    }
    for (int64_t x = 0; x < points; x++) {
      at_points(lines[0][x], lines[1][x], lines[2][x], vectors, factors, points, values);
      for (int64_t y = 0; y < points; y++) {
        memcpy(target + (y * points + x) * plane + done, values[y], (size_t)size);
      }
    }
    done += size;
  }
}
