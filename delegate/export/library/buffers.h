// The memory of one plan: its packed weights, and the buffers that its kernels work in.
#pragma once

#include "sizing.h"
#include "weights.h"

typedef struct {
  void* own;
  int64_t nbytes;  // of its own
  const void* shared;
  bool is_constant;
} BufferMemory;

typedef struct {
  int64_t count;
  BufferMemory* memory;
  uint64_t* bases;  // each buffer's address. A call writes those of the zero-copy ones.
} Buffers;

// The address that stands for an empty tensor's. Kernels may read there, and never write.
extern uint8_t spare_page[];

// Packs the plan's weights. Each of these returns false if memory is short.
bool open_buffers(Buffers* self, const Plan* plan, const ModelData* data);
// Grows the buffers that are too small for the present sizes. Their contents are then lost.
bool fit_buffers(Buffers* self, const Sizing* sizing);
void close_buffers(Buffers* self);
