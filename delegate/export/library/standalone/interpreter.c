#include "interpreter.h"

#include "interpreter_options.h"

typedef struct {
  void* data;
  size_t nbytes;
} CustomAllocation;

static const Subgraph* main_subgraph(const Interpreter* self) {
  return LISTED(Subgraph, self->file->data.model->subgraphs);
}

static Status status_of(const Interpreter* self, bool is_done, const Problem* problem) {
  return is_done ? STATUS_OK : report_problem(&self->reporter, problem);
}

Graph* graph_at(Interpreter* self, int64_t index) {
  if (!self->graphs[index]) {
    self->graphs[index] = new_graph(self->file, main_subgraph(self) + index, &self->settings);
  }
  return self->graphs[index];
}

Status resize_in(Interpreter* self, Graph* graph, int64_t index, const int* extents, int rank) {
  Problem problem;
  return status_of(self, resize_input(graph, index, extents, rank, &problem), &problem);
}

Status allocate_in(Interpreter* self, Graph* graph) {
  Problem problem;
  return status_of(self, allocate_tensors(graph, &problem), &problem);
}

Status invoke_in(Interpreter* self, Graph* graph) {
  Problem problem;
  self->is_cancelled = false;
  Status status = invoke_graph(graph, &problem);
  return status == STATUS_ERROR ? report_problem(&self->reporter, &problem) : status;
}

Status cancel_call(Interpreter* self) {
  if (!self->settings.is_cancelled) return STATUS_ERROR;
  self->is_cancelled = true;
  return STATUS_OK;
}

EXPORTED void TfLiteInterpreterDelete(Interpreter* self) {
  if (!self) return;
  for (int64_t at = 0; at < COUNT(Subgraph, self->file->data.model->subgraphs); at++) {
    free_graph(self->graphs[at]);
  }
  free_variables(self->settings.variables);
  free_selector(self->settings.selector);
  release_model(self->file);
  free(self);
}

static Interpreter* new_interpreter(ModelFile* file, const InterpreterOptions* options,
                                    Problem* problem) {
  const Model* model = file->data.model;
  size_t count = (size_t)COUNT(Subgraph, model->subgraphs);
  Interpreter* self = calloc(1, sizeof *self + count * sizeof(Graph*));
  if (!self) return out_of_memory(problem), NULL;
  file->users++;
  self->file = file;
  self->settings = (Settings){
      .level = file->level,
      .threads = options->delegate.threads ? options->delegate.threads : options->threads,
      .selector = new_selector(&options->delegate, problem),
      .nodes = model->node_count - model->nodes_left,
      .variables = new_variables(model),
      .is_cancelled = options->may_cancel ? &self->is_cancelled : NULL};
  if (self->settings.selector && self->settings.variables && graph_at(self, 0)) return self;
  if (self->settings.selector) out_of_memory(problem);
  TfLiteInterpreterDelete(self);
  return NULL;
}

EXPORTED Interpreter* TfLiteInterpreterCreate(ModelFile* file, const InterpreterOptions* given) {
  if (!file) return NULL;
  InterpreterOptions options = given ? *given : default_interpreter_options();
  Reporter reporter = options.reporter.report ? options.reporter : file->reporter;
  Problem problem;
  Interpreter* self = new_interpreter(file, &options, &problem);
  if (!self) return report_problem(&reporter, &problem), NULL;
  self->reporter = reporter;
  return self;
}

static int index_at(Span indices, int32_t position) {
  return position >= 0 && position < COUNT(int, indices) ? LISTED(int, indices)[position] : NONE;
}

EXPORTED int32_t TfLiteInterpreterGetInputTensorCount(const Interpreter* self) {
  return (int32_t)COUNT(int, main_subgraph(self)->inputs);
}

EXPORTED int32_t TfLiteInterpreterGetOutputTensorCount(const Interpreter* self) {
  return (int32_t)COUNT(int, main_subgraph(self)->outputs);
}

EXPORTED const int* TfLiteInterpreterInputTensorIndices(const Interpreter* self) {
  return LISTED(int, main_subgraph(self)->inputs);
}

EXPORTED const int* TfLiteInterpreterOutputTensorIndices(const Interpreter* self) {
  return LISTED(int, main_subgraph(self)->outputs);
}

EXPORTED int32_t TfLiteInterpreterGetInputTensorIndex(const Interpreter* self, int32_t position) {
  return index_at(main_subgraph(self)->inputs, position);
}

EXPORTED int32_t TfLiteInterpreterGetOutputTensorIndex(const Interpreter* self, int32_t position) {
  return index_at(main_subgraph(self)->outputs, position);
}

EXPORTED HostTensor* TfLiteInterpreterGetTensor(const Interpreter* self, int index) {
  return tensor_of(self->graphs[0], index);
}

EXPORTED HostTensor* TfLiteInterpreterGetInputTensor(const Interpreter* self, int32_t position) {
  return tensor_of(self->graphs[0], index_at(main_subgraph(self)->inputs, position));
}

EXPORTED HostTensor* TfLiteInterpreterGetOutputTensor(const Interpreter* self, int32_t position) {
  return tensor_of(self->graphs[0], index_at(main_subgraph(self)->outputs, position));
}

EXPORTED HostTensor* TfLiteInterpreterGetVariableTensor(const Interpreter* self, int32_t position) {
  EACH(TensorDetail, detail, main_subgraph(self)->tensors) {
    if (detail->is_variable && position-- == 0) return tensor_of(self->graphs[0], detail->index);
  }
  return NULL;
}

EXPORTED int32_t TfLiteInterpreterGetVariableTensorCount(const Interpreter* self) {
  int32_t count = 0;
  EACH(TensorDetail, detail, main_subgraph(self)->tensors) count += detail->is_variable != 0;
  return count;
}

EXPORTED Status TfLiteInterpreterResizeInputTensor(Interpreter* self, int32_t position,
                                                   const int* extents, int32_t rank) {
  int index = index_at(main_subgraph(self)->inputs, position);
  return resize_in(self, self->graphs[0], index, extents, rank);
}

// Our kernels take any alignment, so the flags have nothing to say.
EXPORTED Status TfLiteInterpreterSetCustomAllocationForTensor(Interpreter* self, int index,
                                                              const CustomAllocation* memory,
                                                              int64_t flags) {
  (void)flags;
  Problem problem;
  CustomAllocation given = memory ? *memory : (CustomAllocation){0};
  bool is_done = lend_memory(self->graphs[0], index, given.data, given.nbytes, &problem);
  return status_of(self, is_done, &problem);
}

EXPORTED Status TfLiteInterpreterAllocateTensors(Interpreter* self) {
  return allocate_in(self, self->graphs[0]);
}

EXPORTED Status TfLiteInterpreterInvoke(Interpreter* self) {
  return invoke_in(self, self->graphs[0]);
}

EXPORTED Status TfLiteInterpreterCancel(Interpreter* self) { return cancel_call(self); }

// Resource variables keep their values, as they do in the stock interpreter.
EXPORTED Status TfLiteInterpreterResetVariableTensors(Interpreter* self) {
  reset_variable_tensors(self->graphs[0]);
  return STATUS_OK;
}
