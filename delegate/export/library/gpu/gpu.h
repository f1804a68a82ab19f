// A GPU that has been started, with the code and the weights that its programs share.
#pragma once

#include "../options.h"
#include "../weights.h"
#include "cache.h"
#include "worker.h"

typedef struct Held Held;

typedef struct {
  Backend backend;
  const Options* options;
  const GpuApi* api;
  const Driver* driver;
  void* state;  // the driver's
  DeviceInfo info;
  int64_t level;    // of its plans
  Digest identity;  // of the device and its driver
  DriverWorker worker;
  void* zlib;
  int (*uncompress)(void*, unsigned long*, const void*, unsigned long);
  Held *code, *weights;
} Gpu;

static inline const GpuApi* api_of(Backend backend) {
  return LISTED(GpuApi, GPU_TABLES->apis) + (backend - OPENCL);
}

// Whether the system may have a GPU, as far as can be seen with no driver loaded.
bool may_have_gpu(void);

// The options have to outlive it.
Gpu* open_gpu(Backend backend, const Options* options, Problem* problem);
void close_gpu(Gpu* self);

// Inflates a part of the manifest into memory that free() frees. Null if memory is short.
void* inflated(const Gpu* self, Span deflated, int64_t nbytes);

// The cache's entry for one kind of fact about a plan, on a GPU or else on the CPU.
Entry entry_for(const Gpu* self, const Options* options, const Plan* plan, const char* kind);

// Only a task of the GPU's worker may call the rest.

// A plan's compiled code, which stays until the GPU is closed.
void* code_for(Gpu* self, const Plan* plan, Problem* problem);
// Packs weights into a part of a buffer, and fills the rest of that part with zeros.
bool upload(Gpu* self, const ModelData* data, int64_t recipe, Binding target, Problem* problem);
// A buffer with a recipe's weights, which are uploaded now unless a program has them already.
void* share_upload(Gpu* self, const ModelData* data, int64_t recipe, Problem* problem);
void release_upload(Gpu* self, void* buffer);
