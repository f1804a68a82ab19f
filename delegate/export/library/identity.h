// Finds out whether an interpreter holds one of the exported models.
#pragma once

#include "problem.h"
#include "siblings.h"

// The exported model that has the same graph and weights, or null with the reason.
const Model* identify(const Siblings* siblings, Problem* problem);

// Says that a model is none of the exported ones, and names those.
void refuse_model(Problem* problem, const char* reason);
