// Which of a subgraph's exported partitions the options allow, and how they are put in its place.
#pragma once

#include "manifest.h"
#include "options.h"
#include "tflite.h"

// Why the options rule out one of a subgraph's partitions, or else null.
const char* reason_to_leave(const Subgraph* subgraph, const Partition* partition,
                            const Options* options);

// The nodes of the partitions that are allowed, in order. Null if memory is short.
IntArray* claimed_nodes(const Subgraph* subgraph, const Options* options);

// The exported partition that the interpreter's one is part of, or null.
const Partition* partition_for(const Subgraph* subgraph, const DelegateParams* params);

// Checks that the interpreter would make just the exported partitions of the claimed nodes.
bool check_partitions(HostContext* context, const Subgraph* subgraph, const IntArray* nodes,
                      Problem* problem);
bool replace_nodes(HostContext* context, const Subgraph* subgraph, const IntArray* nodes,
                   Registration registration, HostDelegate* delegate, Problem* problem);
