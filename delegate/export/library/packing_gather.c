// The steps of a recipe that only move bytes: gather, insert, scatter and compress.
#include "packing_steps.h"

enum { MOST_AXES = 16, MOST_SLOTS = 128 };  // as in delegate/export/packing/gathers.py

typedef uint32_t Words __attribute__((vector_size(16)));
typedef Words UNALIGNED AnyWords;

typedef struct {
  int64_t extent;
  int64_t target_stride;
  int64_t source_stride;
  const Any32* table;  // of signed offsets in the source, in place of a stride
} Axis;

// Where the runs lie in the source that fill one unbroken part of the target.
typedef struct {
  int64_t unit;
  int64_t count;
  int64_t offsets[MOST_SLOTS];
} Slots;

static Axis next_axis(Recipe* recipe) {
  Axis axis = {.extent = recipe_next_number(recipe)};
  axis.target_stride = recipe_next_number(recipe);
  if (recipe_next_number(recipe)) {
    axis.table = (const Any32*)recipe_next_table(recipe).bytes;
  } else {
    axis.source_stride = recipe_next_number(recipe);
  }
  return axis;
}

static int64_t offset_along(const Axis* axis, int64_t index) {
  return axis->table ? (int32_t)axis->table[index] : index * axis->source_stride;
}

// Puts one more axis outside those that the slots have.
static void widen_slots(Slots* slots, const Axis* axis) {
  for (int64_t index = 1; index < axis->extent; index++) {
#pragma GCC unroll 1
    for (int64_t slot = 0; slot < slots->count; slot++) {
      slots->offsets[index * slots->count + slot] =
          slots->offsets[slot] + offset_along(axis, index);
    }
  }
  slots->count *= axis->extent;
}

static void copy_row(const Slots* slots, const uint8_t* source, uint8_t* restrict target) {
  const int64_t *offsets = slots->offsets, count = slots->count, unit = slots->unit;
  switch (unit) {
    case 1:
      for (int64_t at = 0; at < count; at++) target[at] = source[offsets[at]];
      break;
    case 2:
      for (int64_t at = 0; at < count; at++) {
        ((Any16*)target)[at] = *(const Any16*)(source + offsets[at]);
      }
      break;
    case 4:
      for (int64_t at = 0; at < count; at++) {
        ((Any32*)target)[at] = *(const Any32*)(source + offsets[at]);
      }
      break;
    case 8:
      for (int64_t at = 0; at < count; at++) {
        ((Any64*)target)[at] = *(const Any64*)(source + offsets[at]);
      }
      break;
    default:
      for (int64_t at = 0; at < count; at++) {
        memcpy(target + at * unit, source + offsets[at], (size_t)unit);
      }
  }
}

// Copies four rows of words that are neighbours in the source, by turning squares of 4x4.
static void copy_four_rows(const Slots* slots, const uint8_t* source, uint8_t* restrict target,
                           int64_t stride) {
  for (int64_t at = 0; at < slots->count; at += 4, target += sizeof(Words)) {
    const Words a = *(const AnyWords*)(source + slots->offsets[at]);
    const Words b = *(const AnyWords*)(source + slots->offsets[at + 1]);
    const Words c = *(const AnyWords*)(source + slots->offsets[at + 2]);
    const Words d = *(const AnyWords*)(source + slots->offsets[at + 3]);
    const Words low_ab = __builtin_shufflevector(a, b, 0, 4, 1, 5);
    const Words low_cd = __builtin_shufflevector(c, d, 0, 4, 1, 5);
    const Words high_ab = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    const Words high_cd = __builtin_shufflevector(c, d, 2, 6, 3, 7);
    *(AnyWords*)target = __builtin_shufflevector(low_ab, low_cd, 0, 1, 4, 5);
    *(AnyWords*)(target + stride) = __builtin_shufflevector(low_ab, low_cd, 2, 3, 6, 7);
    *(AnyWords*)(target + 2 * stride) = __builtin_shufflevector(high_ab, high_cd, 0, 1, 4, 5);
    *(AnyWords*)(target + 3 * stride) = __builtin_shufflevector(high_ab, high_cd, 2, 3, 6, 7);
  }
}

static void copy_axes(const Axis* axis, int64_t count, const Slots* slots, const uint8_t* source,
                      uint8_t* target) {
  if (count == 0) {
    copy_row(slots, source, target);
    return;
  }
  const int64_t stride = axis->target_stride;
  int64_t index = 0;
  if (count == 1 && slots->unit == 4 && axis->source_stride == 4 && slots->count % 4 == 0) {
    for (; index + 4 <= axis->extent; index += 4) {
      copy_four_rows(slots, source + 4 * index, target + index * stride, stride);
    }
  }
  for (; index < axis->extent; index++) {
    const uint8_t* row = source + offset_along(axis, index);
    if (count == 1) {
      copy_row(slots, row, target + index * stride);
    } else {
      copy_axes(axis + 1, count - 1, slots, row, target + index * stride);
    }
  }
}

void pack_gather(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  Slots slots;
  slots.unit = recipe_next_number(recipe);
  slots.count = 1;
  slots.offsets[0] = 0;
  const int64_t start = recipe_next_number(recipe);
  const int64_t slot_axes = recipe_next_number(recipe);
  const int64_t count = recipe_next_number(recipe);
  Axis axes[MOST_AXES];
  for (int64_t at = 0; at < count; at++) axes[at] = next_axis(recipe);
  for (int64_t at = 1; at <= slot_axes; at++) widen_slots(&slots, &axes[count - at]);
  copy_axes(axes, count - slot_axes, &slots, input.bytes + start, target);
}

void pack_insert(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  const size_t before = (size_t)recipe_next_number(recipe);
  const size_t count = (size_t)recipe_next_number(recipe);
  const size_t after = (size_t)recipe_next_number(recipe);
  const int byte = (int)recipe_next_number(recipe);
  const uint8_t* source = input.bytes;
  for (const uint8_t* end = target + recipe->size; target < end; source += before + after) {
    memcpy(target, source, before);
    memset(target + before, byte, count);
    memcpy(target + before + count, source + before, after);
    target += before + count + after;
  }
}

void pack_scatter(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  const int64_t block = recipe_next_number(recipe);
  const RecipeBytes present = recipe_next_table(recipe);
  const uint8_t* value = input.bytes;
  memset(target, 0, (size_t)recipe->size);
  for (int64_t first = 0; first < present.size; first += 8) {
    uint64_t bits = 0;
    if (first + 8 <= present.size) {
      bits = *(const Any64*)(present.bytes + first);
    } else {
      memcpy(&bits, present.bytes + first, (size_t)(present.size - first));
    }
    for (; bits; bits &= bits - 1, value += block) {
      uint8_t* place = target + (8 * first + __builtin_ctzll(bits)) * block;
      if (block == 2) {
        *(Any16*)place = *(const Any16*)value;
      } else if (block == 4) {
        *(Any32*)place = *(const Any32*)value;
      } else {
        memcpy(place, value, (size_t)block);
      }
    }
  }
}

void pack_compress(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  const int64_t rows = recipe_next_number(recipe);
  const int64_t run = recipe_next_number(recipe);
  const int64_t stride = recipe_next_number(recipe);
  const int64_t segments = input.size / 4 / (rows * run);
  const int64_t turns = (recipe->size / 4 - segments - 1) / (2 * rows);
  const Any32* element = (const Any32*)input.bytes;
  Any32 *starts = (Any32*)target, *pairs = starts + segments + 1;
  memset(target, 0, (size_t)recipe->size);
  for (int64_t segment = 0; segment < segments; segment++) {
    for (int64_t row = 0; row < rows; row++) {
      int64_t turn = starts[segment];
      for (int64_t place = 0; place < run; place++, element++) {
        // The model's file may have been overwritten since its digest was taken.
        if (!(*element & 0x7FFFFFFF) || turn == turns) continue;
        pairs[2 * (turn * rows + row)] = (uint32_t)(place * stride);
        pairs[2 * (turn++ * rows + row) + 1] = *element;
      }
      if (turn > starts[segment + 1]) starts[segment + 1] = (uint32_t)turn;
    }
  }
}
