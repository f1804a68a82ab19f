// An executable where it lies, as docs/executable.md lays it out.
#pragma once

#include "span.h"

typedef struct {
  char magic[8];
  int64_t version, nbytes;
  Span program, code, symbols, buffers, constants, steps, blocks, inputs, outputs;
  Span input_tensors, output_tensors, errors, range_flags, layers;
  Span formulas, guards, assignments, repeats;
} Executable;

typedef struct {
  Span platform, runtime_library, driver_binary;
  int64_t zero_copy_buffers, float16, is_resizable;
} Properties;

typedef struct {
  int64_t nbytes;
  Span digest;
} Buffer;

typedef struct {
  int64_t buffer, offset, nbytes;
} Place;

typedef struct {
  Place place;
  Span content;
} Constant;

typedef struct {
  int64_t function, threads, group_size, effort;
  Span places, arguments;
} Step;

typedef struct {
  int64_t end, target, condition;
} Block;

typedef struct {
  int64_t index;
  Span dtype, shape, scales, zero_points;
  int64_t quantized_axis, pieces;
  Span variable, first_value;
} TensorInfo;

typedef struct {
  int64_t word;
  Span text;
} Error;

typedef struct {
  int64_t tensor, word;
} RangeFlags;

// The status words of one float16 tensor, from its first.
enum { OVERFLOWED, TINY, HEALTHY };

typedef enum {
  CONSTANT,
  EXTENT,
  ELEMENT,
  STATE,
  ROOM,
  ADD,
  MULTIPLY,
  DIVIDE,
  MINIMUM,
  MAXIMUM,
  TO_FLOAT,
  TO_INTEGER,
  FLOAT_ADD,
  FLOAT_MULTIPLY,
  FLOAT_DIVIDE,
  FLOAT_SQRT,
  FLOAT_FLOOR,
  FLOAT_ROUND,
} Operator;

typedef struct {
  int64_t operation, a, b;
} Formula;

enum { WHOLE_CALL = -1 };

typedef struct {
  int64_t block, value;
} Guard;

typedef struct {
  int64_t block, state, value;
} Assignment;

typedef struct {
  int64_t first, end, turns;
  Span counting;
} Repeat;

static inline const Properties* properties_of(const Executable* executable) {
  return ROWS(Properties, executable, executable->program);
}

static inline bool has_dtype(const Executable* executable, const TensorInfo* tensor,
                             const char* name) {
  return tensor->dtype.nbytes == (int64_t)strlen(name) &&
         !memcmp(ROWS(char, executable, tensor->dtype), name, strlen(name));
}

// The repeat that starts at a step, or else null, with `end` lowered to where the next starts.
static inline const Repeat* repeat_at(const Executable* executable, int64_t step, int64_t* end) {
  FOR_EACH(Repeat, repeat, executable, executable->repeats) {
    if (repeat->first == step) return *end = repeat->end, repeat;
    if (repeat->first > step && repeat->first < *end) *end = repeat->first;
  }
  return NULL;
}
