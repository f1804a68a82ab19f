// A plan in the processor's memory, and the way to call it.
#pragma once

#include "buffers.h"
#include "linking.h"
#include "pool.h"
#include "problem.h"

typedef enum {
  ANSWERED,
  FAILED,
  CANCELLED,
  FELL_SHORT,  // float16 did, so float32 has to answer
} Outcome;

typedef struct {
  const Plan* plan;
  const ModelData* data;
  Pools* pools;
  Sizing sizing;
  Input* inputs;  // the executable's
  // The rest waits until the plan is first chosen.
  bool is_loaded, is_linked;
  Buffers buffers;
  Linked linked;
  const void** constants;  // for each of the partition's outputs: its bytes, if they are fixed
  // These belong to the call in progress.
  const _Atomic bool* is_cancelled;
  bool is_cramped, is_refused;
} Program;

// Makes a program that can say which shapes it takes. Returns null if memory is short.
Program* new_program(const Plan* plan, const ModelData* data, Pools* pools);
void free_program(Program* self);

// Sizes it for a partition's inputs, and returns whether it can take them.
bool size_program(Program* self, const Input* inputs);
// Packs its weights, if it has not yet, and finds memory for the present sizes.
bool load_program(Program* self, Problem* problem);

// Runs a call on a partition's inputs. `outputs` has the memory of each of the partition's, or is
// null if a loop decides their shapes. `is_cancelled` is null, or a flag that stops a loop.
Outcome run_program(Program* self, const Input* inputs, void* const* outputs,
                    const _Atomic bool* is_cancelled, Problem* problem);
// Copies out the results of a call that was given no outputs.
void fetch_outputs(Program* self, void* const* outputs);
