// Chooses the instruction level whose kernels this processor runs best.
#pragma once

#include "manifest.h"
#include "problem.h"

// Gives the level's number in the manifest, or fails if the processor lacks even the lowest.
bool choose_level(int64_t* level, Problem* problem);

// Writes the name by which the log knows the processor at a level.
void describe_processor(Problem* name, int64_t level);
