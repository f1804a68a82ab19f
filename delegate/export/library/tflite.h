// The structs of TFLite's delegate interface, as of 2.13 and later.
#pragma once

#include "system.h"

typedef enum { STATUS_OK = 0, STATUS_ERROR = 1, STATUS_CANCELLED = 8 } Status;

enum { TYPE_INT8 = 9 };
enum { CONSTANT_MEMORY = 1, ARENA_MEMORY = 2, DYNAMIC_MEMORY = 4, CUSTOM_MEMORY = 6 };
enum { AFFINE_QUANTIZATION = 1, BLOCKWISE_QUANTIZATION = 2 };
enum { OP_CUSTOM = 32, OP_DELEGATE = 51, OP_READ_VARIABLE = 143 };
enum { ALLOW_DYNAMIC_TENSORS = 1, NO_BUFFER_HANDLE = -1 };

typedef struct HostContext HostContext;
typedef struct HostDelegate HostDelegate;

// A TfLiteFloatArray has the same layout, with floats.
typedef struct {
  int size;
  int data[];
} IntArray;

typedef struct {
  float scale;
  int32_t zero_point;
} QuantizationParams;

typedef struct {
  IntArray *scales, *zero_points;
  int axis;
} AffineQuantization;

typedef struct {
  int scales, zero_points;  // tensors' indices. Some interpreters leave the second unset.
  int size;
} BlockwiseQuantization;

typedef struct {
  int is_sparse, dense_size;
  IntArray *segments, *indices;
} SparseLevel;

typedef struct {
  IntArray *traversal_order, *block_map;
  SparseLevel* levels;
  int level_count;
} Sparsity;

typedef struct {
  int type;
  void* data;
  IntArray* dims;
  QuantizationParams params;
  int allocation_type;
  size_t bytes;
  void* allocation;
  const char* name;
  HostDelegate* delegate;
  int buffer_handle;
  uint8_t data_is_stale, is_variable;
  int quantization_type;
  void* quantization;
  Sparsity* sparsity;
  IntArray* dims_signature;
} HostTensor;

typedef struct {
  IntArray *inputs, *outputs, *intermediates, *temporaries;
  void* user_data;
  const uint8_t *builtin_data, *custom_data;
  int custom_data_size;
} HostNode;

typedef struct {
  void* (*init)(HostContext* context, const char* params, size_t zero);
  void (*free)(HostContext* context, void* user_data);
  Status (*prepare)(HostContext* context, HostNode* node);
  Status (*invoke)(HostContext* context, HostNode* node);
  void* profiling_string;
  int builtin_code;
  const char* custom_name;
  int version;
  void *registration_external, *async_kernel;
  uint64_t inplace_operator;
} Registration;

struct HostDelegate {
  void* data;
  Status (*prepare)(HostContext* context, HostDelegate* delegate);
  void *copy_from_buffer_handle, *copy_to_buffer_handle;
  void (*free_buffer_handle)(HostContext* context, HostDelegate* delegate, int* handle);
  int64_t flags;
  void* opaque_delegate_builder;
};

typedef struct {
  HostDelegate* delegate;
  IntArray *nodes, *inputs, *outputs;
} DelegateParams;

struct HostContext {
  size_t tensor_count;
  Status (*get_execution_plan)(HostContext* context, IntArray** plan);
  HostTensor* tensors;
  void* impl;
  // It takes over the dims, which come from malloc(), even if it fails.
  Status (*resize_tensor)(HostContext* context, HostTensor* tensor, IntArray* dims);
  void (*report_error)(HostContext* context, const char* format, ...);
  void* add_tensors;
  Status (*get_node)(HostContext* context, int index, HostNode** node, Registration** registration);
  Status (*replace_nodes)(HostContext* context, Registration registration, const IntArray* nodes,
                          HostDelegate* delegate);
  int recommended_num_threads;
  void *get_external_context, *set_external_context;
  bool allow_fp32_relax_to_fp16;
  void *profiler, *allocate_persistent_buffer, *allocate_buffer_for_eval;
  void *request_scratch_buffer, *get_scratch_buffer, *resize_tensor_explicit;
  Status (*preview_partitioning)(HostContext* context, const IntArray* nodes,
                                 DelegateParams** partitions, int* count);
  void *get_tensor, *get_eval_tensor, *get_model_metadata;
  // An older context ends before these two.
  Status (*acquire_subgraph)(HostContext* context, int index, HostContext** acquired);
  Status (*release_subgraph)(HostContext* context, int index);
};

// An array with room for that many ints, or null. free() frees it.
static inline IntArray* new_int_array(int64_t size) {
  IntArray* array = malloc(sizeof(IntArray) + (size_t)size * sizeof(int));
  if (array) array->size = (int)size;
  return array;
}

static inline int size_of(const IntArray* array) { return array ? array->size : 0; }
