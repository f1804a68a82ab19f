// One subgraph of a standalone interpreter: its inputs, outputs and variable tensors, and the
// session that runs all its nodes.
#pragma once

#include "../session.h"
#include "model.h"

typedef struct Graph Graph;

// Returns null if memory is short.
Graph* new_graph(const ModelFile* file, const Subgraph* subgraph, const Settings* settings);
void free_graph(Graph* self);

// An input, an output or a variable tensor. The others exist only inside kernels, and give null.
HostTensor* tensor_of(Graph* self, int64_t index);

bool resize_input(Graph* self, int64_t index, const int* extents, int rank, Problem* problem);
// Makes a tensor use the app's memory from now on.
bool lend_memory(Graph* self, int64_t index, void* data, size_t nbytes, Problem* problem);
bool allocate_tensors(Graph* self, Problem* problem);
void reset_variable_tensors(Graph* self);
Status invoke_graph(Graph* self, Problem* problem);
