// Reads a book of recipes, and finds the memory for each step's input.
#include "packing.h"

#include "packing_steps.h"

int64_t recipe_next_number(Recipe* recipe) {
  uint64_t zigzag = 0;
  for (int shift = 0;; shift += 7) {
    const uint8_t byte = *recipe->next++;
    zigzag |= (uint64_t)(byte & 127) << shift;
    if (byte < 128) return (int64_t)(zigzag >> 1) ^ -(int64_t)(zigzag & 1);
  }
}

static Recipe open_recipe(const uint8_t* book, int64_t number) {
  Recipe recipe = {.book = book, .next = book + ((const Any32*)book)[1 + number]};
  recipe.step = recipe_next_number(&recipe);
  recipe.size = recipe_next_number(&recipe);
  recipe.input_count = recipe_next_number(&recipe);
  return recipe;
}

RecipeBytes recipe_next_table(Recipe* recipe) {
  const Recipe literal = open_recipe(recipe->book, recipe_next_number(recipe));
  return (RecipeBytes){literal.next, literal.size};
}

int64_t recipe_size(const uint8_t* book, int64_t recipe) { return open_recipe(book, recipe).size; }

// The bytes of a literal or a source, which lie in memory already. NULL for any other recipe.
static const uint8_t* ready_bytes(Recipe recipe, const uint8_t* const* sources) {
  if (recipe.step == STEP_SOURCE) return sources[recipe_next_number(&recipe)];
  return recipe.step == STEP_LITERAL ? recipe.next : NULL;
}

static bool works_in_place(int64_t step) { return STEP_CONVERT <= step && step <= STEP_DIVIDE; }

static void take_step(Recipe* recipe, RecipeBytes input, uint8_t* target) {
  switch (recipe->step) {
    case STEP_GATHER:
      pack_gather(recipe, input, target);
      break;
    case STEP_INSERT:
      pack_insert(recipe, input, target);
      break;
    case STEP_SCATTER:
      pack_scatter(recipe, input, target);
      break;
    case STEP_COMPRESS:
      pack_compress(recipe, input, target);
      break;
    case STEP_CONVERT:
      pack_convert(recipe, input, target);
      break;
    case STEP_RIFFLE:
    case STEP_FLIP:
      pack_words(recipe, input, target);
      break;
    case STEP_SUBTRACT:
    case STEP_MULTIPLY:
    case STEP_DIVIDE:
      pack_by_channel(recipe, input, target);
      break;
    case STEP_SUM:
      pack_sum(recipe, input, target);
      break;
    case STEP_WINOGRAD:
      pack_winograd(recipe, input, target);
      break;
  }
}

static bool join(Recipe* recipe, const uint8_t* const* sources, uint8_t* target) {
  for (int64_t count = 0; count < recipe->input_count; count++) {
    const int64_t part = recipe_next_number(recipe);
    if (!follow_recipe(recipe->book, part, sources, target)) return false;
    target += recipe_size(recipe->book, part);
  }
  return true;
}

// Follows a recipe that has one input.
static bool transform(Recipe* recipe, const uint8_t* const* sources, uint8_t* target) {
  const int64_t number = recipe_next_number(recipe);
  const Recipe earlier = open_recipe(recipe->book, number);
  const uint8_t* ready = ready_bytes(earlier, sources);
  if (ready) {
    take_step(recipe, (RecipeBytes){ready, earlier.size}, target);
    return true;
  }
  const bool in_place = works_in_place(recipe->step) && earlier.size <= recipe->size;
  uint8_t* input = in_place ? target + (recipe->size - earlier.size) : malloc((size_t)earlier.size);
  const bool made = input && follow_recipe(recipe->book, number, sources, input);
  if (made) take_step(recipe, (RecipeBytes){input, earlier.size}, target);
  if (!in_place) free(input);
  return made;
}

bool follow_recipe(const uint8_t* book, int64_t number, const uint8_t* const* sources,
                   uint8_t* target) {
  Recipe recipe = open_recipe(book, number);
  if (recipe.size == 0) return true;
  switch (recipe.step) {
    case STEP_LITERAL:
      memcpy(target, recipe.next, (size_t)recipe.size);
      return true;
    case STEP_SOURCE:
      memcpy(target, sources[recipe_next_number(&recipe)], (size_t)recipe.size);
      return true;
    case STEP_FILL:
      memset(target, (int)recipe_next_number(&recipe), (size_t)recipe.size);
      return true;
    case STEP_JOIN:
      return join(&recipe, sources, target);
    default:
      return transform(&recipe, sources, target);
  }
}
