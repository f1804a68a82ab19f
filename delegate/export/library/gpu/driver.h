// What the library asks of a GPU's API, and the helpers that the two APIs share.
#pragma once

#include "../problem.h"
#include "tables.h"

typedef enum { FAST, SLOW, SOFTWARE, TIER_COUNT } Tier;

typedef struct {
  char name[128], driver[256];
  Tier tier;
  bool is_discrete, dot_products, half_arithmetic;
  int64_t bindings;
  const Quirks* quirks;
} DeviceInfo;

typedef struct {
  uint8_t* data;  // free() frees it
  int64_t nbytes;
} Bytes;

typedef struct {
  void* buffer;
  int64_t offset, nbytes;
} Binding;

typedef struct {
  int64_t function, groups, group_size, effort;
  int64_t binding_count, argument_count;
  Binding* bindings;
  int32_t* arguments;
} Launch;

// An API's functions. `self` is what `open` gave, and only one thread calls with it at a time.
typedef struct {
  bool needs_own_thread;
  // Starts the best of the devices that `wanted` allows.
  void* (*open)(const GpuApi* api, const char* wanted, DeviceInfo* info, Problem* problem);
  void (*close)(void* self);

  void* (*allocate)(void* self, int64_t nbytes, Problem* problem);
  void (*release)(void* self, void* buffer);

  // `texts` has the plan's prelude, and then the source of each of its functions.
  void* (*compile)(void* self, const Plan* plan, char** texts, Problem* problem);
  // The driver's own form of compiled code, and the way back. Each gives nothing if it cannot.
  Bytes (*save)(void* self, void* code);
  void* (*restore)(void* self, const Plan* plan, Bytes saved);
  void (*discard)(void* self, void* code);

  // These three may only queue the work. The host's memory has to stay until `finish`.
  bool (*write)(void* self, Binding target, const void* source, Problem* problem);
  bool (*launch)(void* self, void* code, const Launch* launch, Problem* problem);
  bool (*read)(void* self, Binding source, void* target, Problem* problem);
  bool (*finish)(void* self, Problem* problem);
} Driver;

extern const Driver OPENCL_DRIVER, OPENGL_DRIVER;

// Fills in what follows from a device's name and driver.
void classify_device(DeviceInfo* info);
// Ranks a device against the API's others, from 1 up. It is 0 if `wanted` rules the device out.
int rank_device(const DeviceInfo* info, int position, const char* wanted);

// A table of a driver's functions is declared from a list of F(result, name, arguments...).
#define AS_POINTER(Result, name, ...) Result (*name)(__VA_ARGS__);
#define AS_NAME(Result, name, ...) #name "\0"

typedef void* Finder(void* context, const char* name);

// Fills such a table, and gives the name of any function that is missing.
const char* find_functions(void* table, const char* names, Finder* find, void* context);
// Opens the library that a variable names, or else the first of the usual ones that `accepts`.
// A driver is never closed, as it may have threads and exit handlers.
bool open_driver(const char* variable, Span usual, const char* (*accepts)(void*, void* library),
                 void* context, Problem* problem);
