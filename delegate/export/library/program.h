// A plan on its device, and the way to call it.
#pragma once

#include "problem.h"
#include "sizing.h"
#include "weights.h"

typedef enum {
  ANSWERED,
  FAILED,
  CANCELLED,
  FELL_SHORT,     // float16 did, so float32 has to answer
  DEVICE_FAILED,  // so another device may yet answer
} Outcome;

typedef struct Program Program;

// What differs between the processor and a GPU.
typedef struct {
  // Packs the weights, if it has not yet, and finds memory for the present sizes.
  bool (*load)(Program* program, Problem* problem);
  void (*unload)(Program* program);
  // Runs a call once. It is cut short if it sets `is_cramped`.
  Outcome (*run)(Program* program, void* const* outputs, Problem* problem);
  void (*fetch)(Program* program, void* const* outputs);
} Engine;

extern const Engine CPU_ENGINE, GPU_ENGINE;  // their devices are a Pools and a Gpu

struct Program {
  const Plan* plan;
  const ModelData* data;
  const Engine* engine;
  void* device;
  Sizing sizing;
  Input* inputs;  // the executable's
  // These wait until the plan is loaded.
  void* loaded;            // the engine's own
  bool is_fitted;          // to the present sizes
  const void** constants;  // for each of the partition's outputs: its bytes, if they are fixed
  // These belong to the call in progress.
  const _Atomic bool* is_cancelled;
  bool is_on_trial, is_cramped, is_refused;
};

// Makes a program that can say which shapes it takes. Returns null if memory is short.
Program* new_program(const Plan* plan, const Executable* executable, const ModelData* data,
                     const Engine* engine, void* device);
void free_program(Program* self);

// Sizes it for a partition's inputs, and returns whether it can take them.
bool size_program(Program* self, const Input* inputs);
// Makes it ready to run at those sizes, and frees what that took.
bool load_program(Program* self, Problem* problem);
void unload_program(Program* self);

// Runs a call on a partition's inputs. `outputs` has the memory of each of the partition's, or is
// null if a loop decides their shapes. `is_cancelled` is null, or a flag that stops a loop.
Outcome run_program(Program* self, const Input* inputs, void* const* outputs,
                    const _Atomic bool* is_cancelled, Problem* problem);
// Copies out the results of a call that was given no outputs.
void fetch_outputs(Program* self, void* const* outputs);

// These two are for the engines.

// Does what comes between two blocks, or after the last, and returns whether to stop.
bool follow_block(Program* self, int64_t ended, int64_t following);
// What the status words and `follow_block` say of a call, apart from its outputs.
Outcome outcome_of(const Program* self, const int32_t* status, Problem* problem);
