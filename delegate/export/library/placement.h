// Chooses the plan, and so the device, that answers each of a partition's shapes.
//
// A GPU's plan is checked before it first answers, and under AUTO it is timed. What comes of that
// is final, so one input has one answer.
#pragma once

#include "program.h"
#include "selector.h"
#include "variables.h"

typedef struct {
  Selector* selector;
  int64_t level;  // the processor's
  int64_t nodes;  // how many of the model's are ours
  int threads;
  Variables* variables;              // null if the model has none of ours
  const _Atomic bool* is_cancelled;  // null, or a flag that stops a loop
} Settings;

typedef struct Placement Placement;

// The data and the settings have to outlive it. Returns null if memory is short.
Placement* new_placement(const ModelData* data, const Partition* partition,
                         const Settings* settings);
void free_placement(Placement* self);

// The program for some inputs, which is sized for them and loaded. If the choice has to wait for
// inputs that have data, the program only tells the outputs' shapes.
Program* place(Placement* self, const Input* inputs, bool has_data, Problem* problem);
bool is_waiting(const Placement* self);

// Notes what has come of a call, and returns whether another program can try it.
bool note_outcome(Placement* self, Program* program, Outcome outcome, Problem* problem);
