// A TfLiteModel: a file that is known to be an exported one. Nothing in it is ever parsed.
#pragma once

#include <stdatomic.h>

#include "../weights.h"
#include "reporter.h"

typedef struct {
  ModelData data;
  const uint8_t* file;
  bool is_mapped;  // by us, and so is ours to unmap
  int64_t level;
  Reporter reporter;
  _Atomic int64_t users;  // the app, and each interpreter
} ModelFile;

void release_model(ModelFile* self);
// Gives the system back the pages of a mapped file, once its weights have been packed.
void forget_pages(const ModelFile* self);
