// A session runs one partition on a host's tensors, with the plan that suits their shapes.
#pragma once

#include "placement.h"
#include "tflite.h"

typedef struct Session Session;

// It keeps a copy of the sources' addresses. Returns null if memory is short.
Session* new_session(const ModelData* data, const Partition* partition, const Settings* settings);
void free_session(Session* self);

// These are a node's `prepare` and `invoke`.
bool prepare_session(Session* self, HostContext* context, Problem* problem);
Status invoke_session(Session* self, HostContext* context, Problem* problem);
