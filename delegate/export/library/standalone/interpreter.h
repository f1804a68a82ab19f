// A TfLiteInterpreter, as its signature runners need it.
#pragma once

#include "graph.h"

typedef struct {
  ModelFile* file;
  Reporter reporter;
  Settings settings;
  _Atomic bool is_cancelled;
  Graph* graphs[];  // for each subgraph. The main one is always there, and others when asked for.
} Interpreter;

// A subgraph's graph, or null if memory is short.
Graph* graph_at(Interpreter* self, int64_t index);

// These report any error.
Status resize_in(Interpreter* self, Graph* graph, int64_t index, const int* extents, int rank);
Status allocate_in(Interpreter* self, Graph* graph);
Status invoke_in(Interpreter* self, Graph* graph);
Status cancel_call(Interpreter* self);
