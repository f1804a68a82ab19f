// What the steps of a recipe share: their work, their parameters, and unaligned memory.
#pragma once

#include "system.h"

// Neither a model's tensors nor the parts of a constant need be aligned.
#define UNALIGNED __attribute__((aligned(1), may_alias))
typedef uint16_t UNALIGNED Any16;
typedef uint32_t UNALIGNED Any32;
typedef uint64_t UNALIGNED Any64;
typedef float UNALIGNED AnyFloat;

// The steps and the types, numbered as in delegate/graph/provenance.py.
enum {
  STEP_LITERAL,
  STEP_SOURCE,
  STEP_FILL,
  STEP_JOIN,
  STEP_GATHER,
  STEP_INSERT,
  STEP_SCATTER,
  STEP_CONVERT,
  STEP_RIFFLE,
  STEP_FLIP,
  STEP_SUBTRACT,
  STEP_MULTIPLY,
  STEP_DIVIDE,
  STEP_SUM,
  STEP_WINOGRAD,
  STEP_COMPRESS,
};
enum {
  ELEMENT_INT2,
  ELEMENT_INT4,
  ELEMENT_INT8,
  ELEMENT_UINT8,
  ELEMENT_INT16,
  ELEMENT_INT32,
  ELEMENT_INT64,
  ELEMENT_FLOAT16,
  ELEMENT_FLOAT32,
};

// A recipe that is being read. `next` passes over its inputs, and then over its parameters.
typedef struct {
  const uint8_t* book;
  const uint8_t* next;
  int64_t step;
  int64_t size;
  int64_t input_count;
} Recipe;

typedef struct {
  const uint8_t* bytes;
  int64_t size;
} RecipeBytes;

int64_t recipe_next_number(Recipe* recipe);
RecipeBytes recipe_next_table(Recipe* recipe);

// Each of these reads a recipe's parameters, and writes its result.
void pack_gather(Recipe* recipe, RecipeBytes input, uint8_t* target);
void pack_insert(Recipe* recipe, RecipeBytes input, uint8_t* target);
void pack_scatter(Recipe* recipe, RecipeBytes input, uint8_t* target);
void pack_compress(Recipe* recipe, RecipeBytes input, uint8_t* target);
void pack_sum(Recipe* recipe, RecipeBytes input, uint8_t* target);
void pack_winograd(Recipe* recipe, RecipeBytes input, uint8_t* target);
// For these the input may be the last bytes of the target.
void pack_convert(Recipe* recipe, RecipeBytes input, uint8_t* target);
void pack_words(Recipe* recipe, RecipeBytes input, uint8_t* target);
void pack_by_channel(Recipe* recipe, RecipeBytes input, uint8_t* target);
