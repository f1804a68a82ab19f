// What the manifest says of GPUs and their drivers. gpu_tables.py writes it.
#pragma once

#include "../manifest.h"

typedef struct {
  Span apis;                      // a GpuApi for OpenCL, and one for OpenGL ES
  Span quirks;                    // a Quirks each. The first whose pattern is found applies.
  Span gles_libraries;            // a text each
  Span software, slow, discrete;  // patterns for a device's name
  Span nodes;                     // a pattern for the entries of /dev that lead to a GPU
  int64_t most_effort;            // of one shader's launch
  int64_t groups_per_axis;        // likewise
  int64_t buffer_bytes;
  int64_t launch_work, launch_time;  // a call costs as much as so many operations or nanoseconds
} GpuTables;

typedef struct {
  Span libraries;  // a text each: where the driver may be
  Span families;   // a Family each, or none if the API was not exported
  Span archive;    // every kernel's source, deflated
  int64_t archive_bytes;
  Span texts;  // a Span in the inflated archive for each
} GpuApi;

// A device gets the level of the first family that has its name and asks nothing that it lacks.
typedef struct {
  Span pattern;
  int64_t level, dot_products, half_arithmetic, bindings;
} Family;

typedef struct {
  Span pattern;
  int64_t opengl_flush_period, opencl_flush_period, readonly_buffers, unpacks_float16;
} Quirks;

#define GPU_TABLES LISTED(GpuTables, MANIFEST->gpu_tables)
