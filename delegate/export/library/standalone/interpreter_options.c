#include "interpreter_options.h"

#include "../delegate.h"

InterpreterOptions default_interpreter_options(void) {
  InterpreterOptions options = {.threads = 1, .delegate = default_options()};
  options.delegate.backend = CPU;  // a program that adds no delegate has not asked for a GPU
  return options;
}

EXPORTED InterpreterOptions* TfLiteInterpreterOptionsCopy(const InterpreterOptions* original) {
  InterpreterOptions* self = original ? malloc(sizeof *self) : NULL;
  if (self) *self = *original;
  return self;
}

EXPORTED InterpreterOptions* TfLiteInterpreterOptionsCreate(void) {
  InterpreterOptions defaults = default_interpreter_options();
  return TfLiteInterpreterOptionsCopy(&defaults);
}

EXPORTED void TfLiteInterpreterOptionsDelete(InterpreterOptions* self) { free(self); }

EXPORTED void TfLiteInterpreterOptionsSetNumThreads(InterpreterOptions* self, int32_t threads) {
  self->threads = threads;
}

// Every node already runs on our kernels, so another's delegate would have none to take.
EXPORTED void TfLiteInterpreterOptionsAddDelegate(InterpreterOptions* self,
                                                  HostDelegate* delegate) {
  if (options_of(delegate)) self->delegate = *options_of(delegate);
}

// Bindings such as Go's link with these three whether or not a program calls them. As under any
// delegate, a kernel that is registered for a node that we have taken never runs.
EXPORTED void TfLiteInterpreterOptionsAddBuiltinOp(InterpreterOptions* self, int op,
                                                   const Registration* kernel, int32_t min_version,
                                                   int32_t max_version) {
  (void)self, (void)op, (void)kernel, (void)min_version, (void)max_version;
}

EXPORTED void TfLiteInterpreterOptionsAddCustomOp(InterpreterOptions* self, const char* name,
                                                  const Registration* kernel, int32_t min_version,
                                                  int32_t max_version) {
  (void)self, (void)name, (void)kernel, (void)min_version, (void)max_version;
}

EXPORTED void TfLiteInterpreterOptionsSetUseNNAPI(InterpreterOptions* self, bool enable) {
  (void)self, (void)enable;
}

EXPORTED void TfLiteInterpreterOptionsSetErrorReporter(InterpreterOptions* self,
                                                       void (*report)(void*, const char*, va_list),
                                                       void* user_data) {
  self->reporter = (Reporter){report, user_data};
}

EXPORTED Status TfLiteInterpreterOptionsEnableCancellation(InterpreterOptions* self, bool enable) {
  self->may_cancel = enable;
  return STATUS_OK;
}
