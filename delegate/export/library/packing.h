// Makes an executable's constants from the model's own weights, by the recipes in a book.
//
// docs/executable.md has the book's format. A book is part of the library, and so it is trusted.
// Any number of threads may follow its recipes at once.
#pragma once

#include "system.h"

// How many bytes a recipe makes.
int64_t recipe_size(const uint8_t* book, int64_t recipe);

// Writes the bytes of one recipe over whatever `target` holds. `sources` has the address of each
// range of the model that the book reads, at any alignment. False if an allocation failed.
bool follow_recipe(const uint8_t* book, int64_t recipe, const uint8_t* const* sources,
                   uint8_t* target);
