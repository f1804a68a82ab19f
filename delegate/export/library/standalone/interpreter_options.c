#include "interpreter_options.h"

#include "../delegate.h"

InterpreterOptions default_interpreter_options(void) {
  return (InterpreterOptions){.threads = 1, .delegate = default_options()};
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

EXPORTED void TfLiteInterpreterOptionsSetErrorReporter(InterpreterOptions* self,
                                                       void (*report)(void*, const char*, va_list),
                                                       void* user_data) {
  self->reporter = (Reporter){report, user_data};
}

EXPORTED Status TfLiteInterpreterOptionsEnableCancellation(InterpreterOptions* self, bool enable) {
  self->may_cancel = enable;
  return STATUS_OK;
}
