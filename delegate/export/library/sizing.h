// Works out an executable's sizes for the shapes of one call, as executable/sizing.py specifies.
#pragma once

#include "executable.h"

// One of a call's inputs.
typedef struct {
  const int* extents;
  int rank;
  int64_t itemsize;
  const void* data;  // it may be null until the call runs, unless its elements decide a shape
} Input;

typedef struct {
  const Executable* executable;
  int64_t* registers;   // null unless the executable is resizable
  int64_t first_state;  // the registers before it stay as they are during a call
} Sizing;

// Returns false if memory is short.
bool open_sizing(Sizing* self, const Executable* executable);
void close_sizing(Sizing* self);

// The size that a number in the executable stands for.
static inline int64_t size_at(const Sizing* self, int64_t number) {
  return self->registers ? self->registers[number] : number;
}

// Sizes a call, and returns whether a resizable executable can run it.
bool start_sizing(Sizing* self, const Input* inputs);
// Whether the guards of a block hold, so that it may run.
bool admits_block(const Sizing* self, int64_t block);
// Makes the assignments that end a block, and returns whether it has any.
bool assign_states(Sizing* self, int64_t block);
// Doubles the rooms if a tensor has outgrown its own, and returns whether one has.
bool make_room(Sizing* self);
// Forgets how large the rooms were, so that one call that is too large does not doom the rest.
void empty_rooms(Sizing* self);
