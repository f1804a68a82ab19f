// Packed weights, which every plan and interpreter that needs the same ones shares.
#pragma once

#include "manifest.h"

// A model that is known to be the exported one, and the address of each of its sources.
typedef struct {
  const Model* model;
  const uint8_t** sources;
} ModelData;

// Memory that is aligned for the widest vector, or null. free() frees it.
void* allocate_aligned(int64_t nbytes);

int64_t packed_size(const Model* model, int64_t recipe);
// Follows a recipe into aligned memory. Returns false if memory is short.
bool pack_into(const ModelData* data, int64_t recipe, void* target);

// What a recipe gives, packed now unless somebody has it already. Returns null if memory is short.
const void* share_weights(const ModelData* data, int64_t recipe);
void release_weights(const void* weights);
