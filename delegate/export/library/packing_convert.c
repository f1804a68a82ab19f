// The steps of a recipe that change how each element is stored.
#include "packing_steps.h"

// Elements that are converted at once. Loops of a fixed length become vector code with no tail.
enum { BATCH = 64 };

// Of a float32 and a float16: the bits that only one's fraction has, and their exponents' offset.
enum { SPARE_BITS = 13, REBIAS = (127 - 15) << 23 };
enum { HALF_SIGN = 0x8000, HALF_INFINITY = 0x7C00, LEAST_NORMAL_HALF = 0x400 };

typedef union {
  uint8_t bytes[8 * BATCH];
  int16_t int16s[BATCH];
  uint16_t halves[BATCH];
  int32_t int32s[BATCH];
  float floats[BATCH];
} Batch;

typedef union {
  float value;
  int32_t bits;
} FloatBits;

static int32_t bits_of(float value) { return (FloatBits){.value = value}.bits; }
static float float_of(int32_t bits) { return (FloatBits){.bits = bits}.value; }
static int32_t either(bool first, int32_t a, int32_t b) { return (a & -first) | (b & ~-first); }

// Neither of these two meets a subnormal float32 that matters, so flushing those changes nothing.
static uint32_t widened(uint16_t half) {
  const int32_t size = half & ~HALF_SIGN;
  const int32_t normal = (size << SPARE_BITS) + either(size < HALF_INFINITY, REBIAS, 2 * REBIAS);
  const int32_t bits = either(size < LEAST_NORMAL_HALF, bits_of((float)size * 0x1p-24f), normal);
  return (uint32_t)bits | (uint32_t)(half & HALF_SIGN) << 16;
}

static uint16_t rounded(uint32_t bits) {
  const int32_t size = (int32_t)(bits & INT32_MAX);
  const int32_t to_even = (1 << (SPARE_BITS - 1)) - 1 + (size >> SPARE_BITS & 1);
  const int32_t normal = (size - REBIAS + to_even) >> SPARE_BITS;
  // The last digit of 0.5 is worth the least float16, so adding it rounds as is needed.
  const int32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
  const int32_t large = either(normal < HALF_INFINITY, normal, HALF_INFINITY);
  const int32_t half = either(size < bits_of(0x1p-14f), subnormal, large);
  return (uint16_t)((uint32_t)half | (bits >> 16 & HALF_SIGN));
}

static int64_t bits_in(int64_t type) {
  static const uint8_t bits[] = {2, 4, 8, 8, 16, 32, 64, 16, 32};
  return bits[type];
}

static int64_t integer_at(const uint8_t* input, int64_t type, int at) {
  if (type == ELEMENT_INT16) return (int16_t)((const Any16*)input)[at];
  if (type == ELEMENT_INT32) return (int32_t)((const Any32*)input)[at];
  return (int64_t)((const Any64*)input)[at];
}

static void convert_batch(const uint8_t* restrict input, int64_t from, int64_t to, int32_t zero,
                          Batch* restrict result) {
  // Flipping a signed byte's top bit adds 128 to it.
  const int32_t sign = from == ELEMENT_INT8 ? 128 : 0;
  if (to == ELEMENT_INT2) {
    for (int at = 0; at < BATCH / 4; at++) {
      const uint32_t four = ((const Any32*)input)[at] & 0x03030303;
      result->bytes[at] = (uint8_t)(four | four >> 6 | four >> 12 | four >> 18);
    }
  } else if (from == ELEMENT_INT2) {
    for (int at = 0; at < BATCH; at++) {
      result->bytes[at] = (uint8_t)(((input[at / 4] >> at % 4 * 2 & 3) ^ 2) - 2);
    }
  } else if (to == ELEMENT_INT4) {
    for (int at = 0; at < BATCH / 2; at++) {
      const uint16_t both = ((const Any16*)input)[at];
      result->bytes[at] = (uint8_t)((both & 15) | (both >> 4 & 0xF0));
    }
  } else if (from == ELEMENT_INT4) {
    for (int at = 0; at < BATCH / 2; at++) {
      const int both = (input[at] & 15) | (input[at] >> 4) << 8;
      result->halves[at] = (uint16_t)(both | (both & 0x0808) * 30);  // with the signs extended
    }
  } else if (to == ELEMENT_INT16) {
    for (int at = 0; at < BATCH; at++) {
      result->int16s[at] = (int16_t)((input[at] ^ sign) - sign - zero);
    }
  } else if (to == ELEMENT_INT32) {
    for (int at = 0; at < BATCH; at++) result->int32s[at] = (int16_t)((const Any16*)input)[at];
  } else if (to == ELEMENT_FLOAT16) {
    for (int at = 0; at < BATCH; at++) result->halves[at] = rounded(((const Any32*)input)[at]);
  } else if (from == ELEMENT_FLOAT16) {
    for (int at = 0; at < BATCH; at++) {
      result->int32s[at] = (int32_t)widened(((const Any16*)input)[at]);
    }
  } else if (from == ELEMENT_INT8 || from == ELEMENT_UINT8) {
    for (int at = 0; at < BATCH; at++) {
      result->floats[at] = (float)((input[at] ^ sign) - sign) - (float)zero;
    }
  } else {  // biases and sums, which are few
#pragma GCC unroll 1
    for (int at = 0; at < BATCH; at++) {
      result->floats[at] = (float)integer_at(input, from, at) - (float)zero;
    }
  }
}

void pack_convert(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  const int64_t from = recipe_next_number(recipe);
  const int64_t to = recipe_next_number(recipe);
  const int32_t zero = (int32_t)recipe_next_number(recipe);
  const int64_t read = BATCH * bits_in(from) / 8, written = BATCH * bits_in(to) / 8;
  Batch last, result;
  for (int64_t done = 0; done < recipe->size; done += written) {
    const int64_t left = recipe->size - done;
    if (input.size < read) {
      memset(&last, 0, sizeof last);
      input.bytes = memcpy(&last, input.bytes, (size_t)input.size);
    }
    convert_batch(input.bytes, from, to, zero, &result);
    memcpy(target + done, &result, (size_t)(left < written ? left : written));
    input.bytes += read;
    input.size -= read;
  }
}

// Moves four int4 elements apart, into the low halves of four bytes.
static uint32_t spread(uint32_t four) {
  const uint32_t apart = (four | four << 8) & 0x00FF00FF;
  return (apart | apart << 4) & 0x0F0F0F0F;
}

void pack_words(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  if (input.bytes != target) memcpy(target, input.bytes, (size_t)input.size);
  Any32* words = (Any32*)target;
  const int64_t count = input.size / 4;
  if (recipe->step == STEP_FLIP) {
    const uint32_t mask = (uint32_t)recipe_next_number(recipe);
    for (int64_t at = 0; at < count; at++) words[at] ^= mask;
    return;
  }
  for (int64_t at = 0; at < count; at++) {
    words[at] = spread(words[at] & 0xFFFF) << 4 | spread(words[at] >> 16);
  }
}
