// An executable's steps, described with addresses for the runtime library that runs them.
#pragma once

#include "runtime_library.h"
#include "sizing.h"

typedef struct {
  Call call;
  LinkedStep* steps;
  uint64_t* tables;
  Job* jobs;
  int32_t* status;  // the status words
  int64_t status_bytes;
  bool shares_work;  // whether any step is worth the helper threads
} Linked;

// Lays out the call. Returns false if memory is short.
bool open_linked(Linked* self, const Executable* executable);
// Gives the call the present sizes, and the buffers' addresses. It may be running.
void link_sizes(Linked* self, const Sizing* sizing, uint64_t* bases, int workers);
void close_linked(Linked* self);
