// Chooses the instruction level whose kernels this processor runs best.
#pragma once

#include "manifest.h"
#include "problem.h"

// Gives the level's number in the manifest, or fails if the processor lacks even the lowest.
bool choose_level(int64_t* level, Problem* problem);

// Writes the log's line for a model of which so many nodes run at a level.
void describe_placement(Problem* line, const Model* model, int64_t nodes, int64_t level);
