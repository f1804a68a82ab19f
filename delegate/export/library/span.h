// The spans and tables that executables and the manifest are made of: see docs/executable.md.
#pragma once

#include "system.h"

typedef struct {
  int64_t offset, nbytes;
} Span;

enum { NONE = -1 };

// The rows of a span, whose offset counts from `base`, and how many they are.
#define ROWS(Row, base, span) ((const Row*)((const uint8_t*)(base) + (span).offset))
#define COUNT(Row, span) ((span).nbytes / (int64_t)sizeof(Row))
// Goes through the rows of a span, with `row` pointing at each.
#define FOR_EACH(Row, row, base, span)                                              \
  for (const Row *row = ROWS(Row, base, span), *row##_end = row + COUNT(Row, span); \
       row < row##_end; row++)
