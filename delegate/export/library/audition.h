// Tries programs on a plan's trial, for their answers and their times. trials.py makes the trial.
#pragma once

#include "program.h"

typedef struct {
  const Partition* partition;
  const Trial* trial;
  const Input* inputs;
  Input* made;  // the inputs, unless they are a call's own
  const _Atomic bool* is_cancelled;
} Audition;

// `given` are a call's inputs, for a trial that has none. Returns false if memory is short.
bool open_audition(Audition* self, const Partition* partition, const Trial* trial,
                   const Input* given, const _Atomic bool* is_cancelled);
void close_audition(Audition* self);

// Each of these takes programs that are sized for the audition's inputs.

// Sets `excess` to how far a program's answer is from the CPU's, where 1 is all that rounding
// explains. FAILED means that the CPU itself refuses the inputs.
Outcome compare(const Audition* self, Program* program, Program* cpu, double* excess,
                Problem* problem);
// Sets `nanoseconds` to the median time of a call, with its copies in and out.
Outcome time_calls(const Audition* self, Program* program, int64_t* nanoseconds, Problem* problem);
