// Reaches a model's other subgraphs while a delegate is applied to one, as tflite/siblings.py does.
#pragma once

#include "manifest.h"
#include "tflite.h"

typedef struct {
  HostContext* own;
  bool is_reachable;  // if not, the own subgraph is all that there seems to be
  int count, own_index;
} Siblings;

Siblings siblings_of(HostContext* own);

// A subgraph's context, whose nodes can be read until it is released. Null if there is none.
HostContext* acquire_sibling(const Siblings* self, int index);
void release_sibling(const Siblings* self, int index);
// A subgraph's context, for its tensors alone.
HostContext* sibling_at(const Siblings* self, int index);

// Whether a subgraph is seen to have the exported inputs and outputs, in the same order.
bool has_same_io(const Siblings* self, int index, const Subgraph* exported);
