// Where the C API sends its errors.
#pragma once

#include "../problem.h"
#include "../tflite.h"

typedef struct {
  void (*report)(void* user_data, const char* format, va_list arguments);  // or null for the log
  void* user_data;
} Reporter;

// Reports a problem, and returns the status that goes with it.
Status report_problem(const Reporter* reporter, const Problem* problem);
