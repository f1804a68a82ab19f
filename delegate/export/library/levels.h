// Chooses the instruction level whose kernels this processor runs best.
#pragma once

#include "manifest.h"
#include "problem.h"

// Gives the level's number in the manifest, or fails if the processor lacks even the lowest.
bool choose_level(int64_t* level, Problem* problem);

// The processor's name in the log, as in "x86_64 CPU".
extern const char PROCESSOR[];
