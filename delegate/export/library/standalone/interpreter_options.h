// A TfLiteInterpreterOptions.
#pragma once

#include "../options.h"
#include "reporter.h"

typedef struct {
  int threads;
  bool may_cancel;
  Reporter reporter;
  Options delegate;  // those of a delegate of ours that was added, or else the defaults
} InterpreterOptions;

InterpreterOptions default_interpreter_options(void);
