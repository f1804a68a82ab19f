// A TfLiteSignatureRunner, which runs one subgraph and knows its tensors by name.
#include "interpreter.h"

typedef struct {
  Interpreter* interpreter;
  const Signature* signature;
  Graph* graph;
} Runner;

static Span signatures_of(const Interpreter* interpreter) {
  return interpreter->file->data.model->signatures;
}

static const char* name_at(Span tensors, int32_t position) {
  if (position < 0 || position >= COUNT(NamedTensor, tensors)) return NULL;
  return TEXT_OF(LISTED(NamedTensor, tensors)[position].name);
}

static int64_t index_named(Span tensors, const char* name) {
  EACH(NamedTensor, tensor, tensors) {
    if (name && !strcmp(TEXT_OF(tensor->name), name)) return tensor->index;
  }
  return NONE;
}

static HostTensor* tensor_named(const Runner* self, Span tensors, const char* name) {
  HostTensor* tensor = tensor_of(self->graph, index_named(tensors, name));
  if (tensor) return tensor;
  Problem problem;
  fail(&problem, "the signature has no tensor '%s'", name ? name : "");
  report_problem(&self->interpreter->reporter, &problem);
  return NULL;
}

EXPORTED int32_t TfLiteInterpreterGetSignatureCount(const Interpreter* interpreter) {
  return (int32_t)COUNT(Signature, signatures_of(interpreter));
}

EXPORTED const char* TfLiteInterpreterGetSignatureKey(const Interpreter* interpreter,
                                                      int32_t position) {
  if (position < 0 || position >= TfLiteInterpreterGetSignatureCount(interpreter)) return NULL;
  return TEXT_OF(LISTED(Signature, signatures_of(interpreter))[position].key);
}

static Runner* new_runner(Interpreter* interpreter, const char* key, Problem* problem) {
  EACH(Signature, signature, signatures_of(interpreter)) {
    if (key && strcmp(TEXT_OF(signature->key), key)) continue;
    Graph* graph = graph_at(interpreter, signature->subgraph);
    Runner* self = graph ? malloc(sizeof *self) : NULL;
    if (!self) return out_of_memory(problem), NULL;
    *self = (Runner){interpreter, signature, graph};
    return self;
  }
  return fail(problem, "the model has no signature '%s'", key ? key : ""), NULL;
}

EXPORTED Runner* TfLiteInterpreterGetSignatureRunner(Interpreter* interpreter, const char* key) {
  Problem problem;
  Runner* self = new_runner(interpreter, key, &problem);
  if (!self) report_problem(&interpreter->reporter, &problem);
  return self;
}

EXPORTED void TfLiteSignatureRunnerDelete(Runner* self) { free(self); }

EXPORTED size_t TfLiteSignatureRunnerGetInputCount(const Runner* self) {
  return (size_t)COUNT(NamedTensor, self->signature->inputs);
}

EXPORTED size_t TfLiteSignatureRunnerGetOutputCount(const Runner* self) {
  return (size_t)COUNT(NamedTensor, self->signature->outputs);
}

EXPORTED const char* TfLiteSignatureRunnerGetInputName(const Runner* self, int32_t position) {
  return name_at(self->signature->inputs, position);
}

EXPORTED const char* TfLiteSignatureRunnerGetOutputName(const Runner* self, int32_t position) {
  return name_at(self->signature->outputs, position);
}

EXPORTED HostTensor* TfLiteSignatureRunnerGetInputTensor(Runner* self, const char* name) {
  return tensor_named(self, self->signature->inputs, name);
}

EXPORTED HostTensor* TfLiteSignatureRunnerGetOutputTensor(const Runner* self, const char* name) {
  return tensor_named(self, self->signature->outputs, name);
}

EXPORTED Status TfLiteSignatureRunnerResizeInputTensor(Runner* self, const char* name,
                                                       const int* extents, int32_t rank) {
  int64_t index = index_named(self->signature->inputs, name);
  return resize_in(self->interpreter, self->graph, index, extents, rank);
}

EXPORTED Status TfLiteSignatureRunnerAllocateTensors(Runner* self) {
  return allocate_in(self->interpreter, self->graph);
}

EXPORTED Status TfLiteSignatureRunnerInvoke(Runner* self) {
  return invoke_in(self->interpreter, self->graph);
}

EXPORTED Status TfLiteSignatureRunnerCancel(Runner* self) { return cancel_call(self->interpreter); }
