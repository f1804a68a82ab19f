#include "graph.h"

enum { SLACK = 64 };  // bytes after a tensor, as the stock arena leaves

// What a tensor that the app can see has besides.
typedef struct {
  const TensorDetail* detail;
  HostTensor* tensor;
  void* memory;
  size_t room;
} Storage;

struct Graph {
  HostContext context;  // all that a session needs of one
  const ModelFile* file;
  const Subgraph* subgraph;
  Session* session;  // null if it has no nodes
  bool is_allocated, has_been_allocated;
  Storage *storage, *storage_end;
};

static Storage* storage_of(Graph* self, int64_t index) {
  for (Storage* each = self->storage; each < self->storage_end; each++) {
    if (each->detail->index == index) return each;
  }
  return NULL;
}

HostTensor* tensor_of(Graph* self, int64_t index) {
  Storage* storage = storage_of(self, index);
  return storage ? storage->tensor : NULL;
}

// It takes over the dims. A tensor that has outgrown its memory has none until it is allocated.
static bool set_shape(Storage* storage, IntArray* dims) {
  size_t nbytes = (size_t)storage->detail->itemsize;
  bool fits = true;
  for (int axis = 0; axis < dims->size; axis++) {
    fits &=
        dims->data[axis] >= 0 && !__builtin_mul_overflow(nbytes, (size_t)dims->data[axis], &nbytes);
  }
  if (!fits || nbytes > INT64_MAX / 2) return free(dims), false;
  HostTensor* tensor = storage->tensor;
  free(tensor->dims);
  tensor->dims = dims;
  tensor->bytes = nbytes;
  tensor->data = nbytes <= storage->room ? storage->memory : NULL;
  return true;
}

static bool is_own(const Storage* storage) {
  int kind = storage->tensor->allocation_type;
  return kind != CONSTANT_MEMORY && kind != CUSTOM_MEMORY;
}

static bool give_memory(Storage* storage, Problem* problem) {
  HostTensor* tensor = storage->tensor;
  if (!storage->memory || tensor->bytes > storage->room) {
    if (!is_own(storage)) return fail(problem, "the memory of '%s' is too small", tensor->name);
    free(storage->memory);
    storage->memory = tensor->data = allocate_aligned((int64_t)tensor->bytes + SLACK);
    storage->room = storage->memory ? tensor->bytes : 0;
    if (!storage->memory) return out_of_memory(problem);
    memset(storage->memory, 0, tensor->bytes + SLACK);
  }
  tensor->data = storage->memory;
  return true;
}

static Status resize_result(HostContext* context, HostTensor* tensor, IntArray* dims) {
  Storage* storage = storage_of(context->impl, tensor - context->tensors);
  Problem unused;
  if (!storage) return free(dims), STATUS_ERROR;
  bool is_done = set_shape(storage, dims) &&
                 (tensor->allocation_type != DYNAMIC_MEMORY || give_memory(storage, &unused));
  return is_done ? STATUS_OK : STATUS_ERROR;
}

static IntArray* copy_of(const int* extents, int64_t rank) {
  IntArray* dims = new_int_array(rank);
  if (dims && rank) memcpy(dims->data, extents, (size_t)rank * sizeof(int));
  return dims;
}

static bool add_tensor(Graph* self, const TensorDetail* detail) {
  Storage* storage = self->storage_end++;
  *storage = (Storage){.detail = detail, .tensor = &self->context.tensors[detail->index]};
  bool is_constant = detail->file_offset != NONE;
  if (is_constant) {
    storage->memory = (void*)(uintptr_t)(self->file->file + detail->file_offset);
    storage->room = SIZE_MAX;
  }
  *storage->tensor = (HostTensor){
      .type = (int)detail->type,
      .params = {*LISTED(float, detail->scale), (int32_t)detail->zero_point},
      .allocation_type = is_constant ? CONSTANT_MEMORY : ARENA_MEMORY,
      .name = TEXT_OF(detail->name),
      .buffer_handle = NO_BUFFER_HANDLE,
      .is_variable = detail->is_variable != 0,
  };
  IntArray* dims = copy_of(LISTED(int, detail->shape), COUNT(int, detail->shape));
  return dims && set_shape(storage, dims);
}

Graph* new_graph(const ModelFile* file, const Subgraph* subgraph, const Settings* settings) {
  Graph* self = malloc(sizeof *self);
  if (!self) return NULL;
  size_t count = (size_t)subgraph->tensor_count;
  *self = (Graph){.context = {.tensor_count = count,
                              .tensors = calloc(count + 1, sizeof(HostTensor)),
                              .impl = self,
                              .resize_tensor = resize_result},
                  .file = file,
                  .subgraph = subgraph};
  self->storage = calloc((size_t)COUNT(TensorDetail, subgraph->tensors) + 1, sizeof(Storage));
  self->storage_end = self->storage;
  bool is_whole = self->context.tensors && self->storage;
  EACH(TensorDetail, detail, subgraph->tensors) is_whole = is_whole && add_tensor(self, detail);
  if (is_whole && subgraph->partitions.nbytes) {
    self->session = new_session(&file->data, LISTED(Partition, subgraph->partitions), settings);
    is_whole = self->session != NULL;
  }
  if (is_whole) return self;
  free_graph(self);
  return NULL;
}

void free_graph(Graph* self) {
  if (!self) return;
  free_session(self->session);
  for (Storage* each = self->storage; each < self->storage_end; each++) {
    if (is_own(each)) free(each->memory);
    free(each->tensor->dims);
  }
  free(self->storage);
  free(self->context.tensors);
  free(self);
}

bool resize_input(Graph* self, int64_t index, const int* extents, int rank, Problem* problem) {
  Storage* storage = storage_of(self, index);
  if (!storage || storage->tensor->allocation_type == CONSTANT_MEMORY) {
    return fail(problem, "there is no such input");
  }
  if (rank < 0 || (rank && !extents)) return fail(problem, "a shape is missing");
  const IntArray* old = storage->tensor->dims;
  if (rank == old->size && (!rank || !memcmp(old->data, extents, (size_t)rank * sizeof(int)))) {
    return true;
  }
  IntArray* dims = copy_of(extents, rank);
  if (!dims) return out_of_memory(problem);
  self->is_allocated = false;
  return set_shape(storage, dims) || fail(problem, "a shape is negative, or too large");
}

bool lend_memory(Graph* self, int64_t index, void* data, size_t nbytes, Problem* problem) {
  Storage* storage = storage_of(self, index);
  int kind = storage ? storage->tensor->allocation_type : CONSTANT_MEMORY;
  if (!data || (kind != ARENA_MEMORY && kind != CUSTOM_MEMORY)) {
    return fail(problem, "tensor %d cannot use that memory", (int)index);
  }
  if (is_own(storage)) free(storage->memory);
  storage->tensor->allocation_type = CUSTOM_MEMORY;
  storage->memory = data;
  storage->room = nbytes;
  storage->tensor->data = storage->tensor->bytes <= nbytes ? data : NULL;
  return true;
}

void reset_variable_tensors(Graph* self) {
  for (Storage* each = self->storage; each < self->storage_end; each++) {
    HostTensor* tensor = each->tensor;
    if (!tensor->is_variable || !tensor->data) continue;
    memset(tensor->data, tensor->type == TYPE_INT8 ? tensor->params.zero_point : 0, tensor->bytes);
  }
}

bool allocate_tensors(Graph* self, Problem* problem) {
  if (!self->subgraph->is_exported) return fail(problem, "this signature was not exported");
  if (!self->is_allocated && self->session &&
      !prepare_session(self->session, &self->context, problem)) {
    return false;
  }
  for (Storage* each = self->storage; each < self->storage_end; each++) {
    if (!give_memory(each, problem)) return false;
  }
  if (!self->is_allocated) reset_variable_tensors(self);  // as the stock interpreter does
  if (!self->has_been_allocated) forget_pages(self->file);
  return self->is_allocated = self->has_been_allocated = true;
}

Status invoke_graph(Graph* self, Problem* problem) {
  if (!self->is_allocated) return fail(problem, "the tensors are not allocated"), STATUS_ERROR;
  return self->session ? invoke_session(self->session, &self->context, problem) : STATUS_OK;
}
