// A delegate's options, and how they are read from the keys of Options.from_dict.
#pragma once

#include "digest.h"
#include "problem.h"

typedef enum { UNSET, OPENCL, OPENGL, CPU, AUTO, VULKAN, CUDA, ROCM } Backend;

static inline bool is_forced(Backend backend) { return backend != UNSET && backend != AUTO; }

typedef struct {
  Backend backend;
  bool precision_loss_allowed, quantized_models_allowed, dynamic_quantization_allowed;
  int64_t max_delegated_partitions, min_nodes_per_partition;
  int threads;  // zero for the interpreter's number
  // Each text is empty if it was not given.
  char device[128], serialization_dir[1024];
  Digest model_token;
} Options;

// The stock GPU delegate's settings, which say the same in other words.
typedef struct {
  int64_t is_precision_loss_allowed, priorities[3], flags;
} StockSettings;

enum { ENABLE_QUANT = 1, MAX_PRECISION = 1 };

// Precision loss is allowed if the library was exported with it.
Options default_options(void);
bool parse_options(Options* options, const char* const* keys, const char* const* values,
                   size_t count, Problem* problem);
bool apply_stock_settings(Options* options, const StockSettings* stock, Problem* problem);

// Either text may be null.
bool set_serialization(Options* options, const char* folder, const char* token, Problem* problem);
// Lets DELEGATE_BACKEND replace UNSET or AUTO.
bool apply_environment(Options* options, Problem* problem);

const char* backend_name(Backend backend);
