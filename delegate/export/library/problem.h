// The text of an error on its way to the host, and the library's log.
#pragma once

#include "system.h"

typedef struct {
  char text[512];
} Problem;

// Sets the problem's text, and returns false so that a caller can fail in one statement.
bool fail(Problem* problem, const char* format, ...) PRINTF_LIKE(2, 3);
bool out_of_memory(Problem* problem);
// Adds to the problem's text, as far as there is room.
void elaborate(Problem* problem, const char* format, ...) PRINTF_LIKE(2, 3);

// Writes one line to stderr, and on Android to its log too.
void log_line(const char* format, ...) PRINTF_LIKE(1, 2);
