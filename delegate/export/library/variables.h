// The values of one interpreter's resource variables, which all its partitions share.
#pragma once

#include "problem.h"
#include "weights.h"

typedef struct {
  void* data;  // it never moves
  bool is_assigned;
} Value;

typedef struct {
  const Model* model;
  Value* values;  // for each variable
  bool* has_run;  // for each subgraph that CALL_ONCE runs
} Variables;

// Returns null if memory is short.
Variables* new_variables(const Model* model);
void free_variables(Variables* self);

// Sets the first values that are due before a partition runs, and checks those that it reads.
bool ready_variables(Variables* self, const ModelData* data, const Partition* partition,
                     Problem* problem);
// Notes that a partition has run, and so has assigned to its variables.
void note_assignments(Variables* self, const Partition* partition);
