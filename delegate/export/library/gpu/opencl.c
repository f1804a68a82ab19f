// OpenCL 1.2, on one in-order queue.
#include "driver.h"

typedef void* Handle;

// clang-format off
#define FUNCTIONS(F)                                                                               \
  F(int, clGetPlatformIDs, unsigned, Handle*, unsigned*)                                           \
  F(int, clGetPlatformInfo, Handle, unsigned, size_t, void*, size_t*)                              \
  F(int, clGetDeviceIDs, Handle, uint64_t, unsigned, Handle*, unsigned*)                           \
  F(int, clGetDeviceInfo, Handle, unsigned, size_t, void*, size_t*)                                \
  F(Handle, clCreateContext, const intptr_t*, unsigned, const Handle*, void*, void*, int*)         \
  F(Handle, clCreateCommandQueue, Handle, Handle, uint64_t, int*)                                  \
  F(Handle, clCreateBuffer, Handle, uint64_t, size_t, void*, int*)                                 \
  F(Handle, clCreateProgramWithSource, Handle, unsigned, char**, const size_t*, int*)              \
  F(Handle, clCreateProgramWithBinary, Handle, unsigned, const Handle*, const size_t*, uint8_t**,  \
    int*, int*)                                                                                    \
  F(int, clBuildProgram, Handle, unsigned, const Handle*, const char*, void*, void*)               \
  F(int, clGetProgramInfo, Handle, unsigned, size_t, void*, size_t*)                               \
  F(int, clGetProgramBuildInfo, Handle, Handle, unsigned, size_t, void*, size_t*)                  \
  F(Handle, clCreateKernel, Handle, const char*, int*)                                             \
  F(int, clSetKernelArg, Handle, unsigned, size_t, const void*)                                    \
  F(int, clEnqueueWriteBuffer, Handle, Handle, unsigned, size_t, size_t, const void*, unsigned,    \
    const Handle*, Handle*)                                                                        \
  F(int, clEnqueueReadBuffer, Handle, Handle, unsigned, size_t, size_t, void*, unsigned,           \
    const Handle*, Handle*)                                                                        \
  F(int, clEnqueueNDRangeKernel, Handle, Handle, unsigned, const size_t*, const size_t*,           \
    const size_t*, unsigned, const Handle*, Handle*)                                               \
  F(int, clFlush, Handle)                                                                          \
  F(int, clFinish, Handle)                                                                         \
  F(int, clWaitForEvents, unsigned, const Handle*)                                                 \
  F(int, clReleaseEvent, Handle)                                                                   \
  F(int, clReleaseKernel, Handle)                                                                  \
  F(int, clReleaseProgram, Handle)                                                                 \
  F(int, clReleaseMemObject, Handle)                                                               \
  F(int, clReleaseCommandQueue, Handle)                                                            \
  F(int, clReleaseContext, Handle)
// clang-format on

enum { PLATFORM_VERSION = 0x901, PLATFORM_NAME = 0x902, CONTEXT_PLATFORM = 0x1084 };
enum { DEVICE_TYPE = 0x1000, HAS_COMPILER = 0x1028, DEVICE_NAME = 0x102B, DRIVER_VERSION = 0x102D };
enum { DEVICE_VERSION = 0x102F, EXTENSIONS = 0x1030, UNIFIED_MEMORY = 0x1035 };
enum { BINARY_SIZES = 0x1165, BINARIES = 0x1166, BUILD_LOG = 0x1183 };
enum { TYPE_CPU = 2, TYPE_GPU = 4, READ_WRITE = 1, MOST_LISTED = 64 };
static const uint64_t ALL_DEVICES = 0xFFFFFFFF;

typedef struct {
  struct {
    FUNCTIONS(AS_POINTER)
  };
  Handle platform, device, context, queue;
  Handle last_read;         // a failed launch shows only in the events that follow it
  const char* dot_options;  // for the compiler, which choose the device's dot product
  bool keeps_binaries;
  int64_t flush_period, launches;
} OpenCl;

typedef struct {
  Handle program;
  int64_t count;
  Handle kernels[];
} Code;

static bool check(int status, const char* doing, Problem* problem) {
  return !status || fail(problem, "OpenCL error %d while %s", status, doing);
}

// A Pixel's library is a wrapper, which has to be switched on and then hands out the functions.
static void* find_function(void* library, const char* name) {
  void* (*find)(const char*) = dlsym(library, "loadOpenCLPointer");
  return find ? find(name) : dlsym(library, name);
}

static const char* accept_library(void* self, void* library) {
  void (*enable)(void) = dlsym(library, "enableOpenCL");
  if (enable) enable();
  return find_functions(self, FUNCTIONS(AS_NAME), find_function, library);
}

typedef int Query(Handle, unsigned, size_t, void*, size_t*);

// Null if the driver does not answer, or if memory is short.
static char* new_text(Query* query, Handle subject, unsigned key) {
  size_t nbytes = 0;
  char* text = query(subject, key, 0, NULL, &nbytes) ? NULL : calloc(nbytes + 1, 1);
  if (text && query(subject, key, nbytes, text, NULL)) return free(text), NULL;
  return text;
}

static bool append_text(char* target, size_t room, Query* query, Handle subject, unsigned key) {
  char* text = new_text(query, subject, key);
  size_t used = strlen(target);
  if (text) snprintf(target + used, room - used, "%s%s", used ? " " : "", text);
  free(text);
  return text != NULL;
}

// All three versions count, as Mali's driver version is just "3.0" in every release.
static bool describe(OpenCl* self, Handle platform, Handle device, DeviceInfo* info) {
  Query *of_device = self->clGetDeviceInfo, *of_platform = self->clGetPlatformInfo;
  uint64_t type = 0;
  unsigned has_compiler = 0, is_unified = 0;
  *info = (DeviceInfo){.bindings = INT64_MAX};
  char* driver = info->driver;
  if (of_device(device, DEVICE_TYPE, sizeof type, &type, NULL) ||
      of_device(device, HAS_COMPILER, sizeof has_compiler, &has_compiler, NULL) || !has_compiler ||
      of_device(device, UNIFIED_MEMORY, sizeof is_unified, &is_unified, NULL) ||
      !append_text(info->name, sizeof info->name, of_device, device, DEVICE_NAME) ||
      !append_text(driver, sizeof info->driver, of_platform, platform, PLATFORM_NAME) ||
      !append_text(driver, sizeof info->driver, of_device, device, DRIVER_VERSION) ||
      !append_text(driver, sizeof info->driver, of_device, device, DEVICE_VERSION) ||
      !append_text(driver, sizeof info->driver, of_platform, platform, PLATFORM_VERSION)) {
    return false;
  }
  info->tier = type & TYPE_CPU && !(type & TYPE_GPU) ? SOFTWARE : FAST;
  info->is_discrete = type & TYPE_GPU && !is_unified;
  classify_device(info);
  return true;
}

// One broken driver must not hide the others.
static bool choose_device(OpenCl* self, const char* wanted, DeviceInfo* best, Problem* problem) {
  Handle platforms[MOST_LISTED], devices[MOST_LISTED];
  unsigned platform_count = 0, count;
  int position = 0, best_rank = 0;
  if (self->clGetPlatformIDs(MOST_LISTED, platforms, &platform_count) || !platform_count) {
    return fail(problem, "no OpenCL driver is installed");
  }
  for (unsigned at = 0; at < platform_count && at < MOST_LISTED; at++) {
    if (self->clGetDeviceIDs(platforms[at], ALL_DEVICES, MOST_LISTED, devices, &count)) continue;
    for (unsigned each = 0; each < count && each < MOST_LISTED; each++) {
      DeviceInfo info;
      if (!describe(self, platforms[at], devices[each], &info)) continue;
      int rank = rank_device(&info, position++, wanted);
      if (rank <= best_rank) continue;
      best_rank = rank;
      *best = info;
      self->platform = platforms[at];
      self->device = devices[each];
    }
  }
  if (!position) return fail(problem, "no OpenCL driver has a device");
  return best_rank || fail(problem, "no device matches '%s'", wanted);
}

static bool lists(const char* extensions, const char* name) {
  for (const char* found = extensions; (found = strstr(found, name)); found++) {
    if (found[strlen(name)] <= ' ') return true;
  }
  return false;
}

static bool read_extensions(OpenCl* self, DeviceInfo* info, Problem* problem) {
  char* extensions = new_text(self->clGetDeviceInfo, self->device, EXTENSIONS);
  char* version = new_text(self->clGetDeviceInfo, self->device, DEVICE_VERSION);
  bool is_read = extensions && version;
  if (is_read && lists(extensions, "cl_arm_integer_dot_product_int8")) {
    self->dot_options = "-w -DARM_DOT";
  } else if (is_read && lists(extensions, "cl_khr_integer_dot_product")) {
    // The default language is OpenCL C 1.2, in which clang does not declare them.
    bool is_third = strstr(version, "OpenCL 3") == version;
    self->dot_options = is_third ? "-w -DKHRONOS_DOT -cl-std=CL3.0" : "-w -DKHRONOS_DOT";
  }
  info->dot_products = self->dot_options != NULL;
  info->half_arithmetic = is_read && lists(extensions, "cl_khr_fp16");
  free(extensions);
  free(version);
  return is_read || fail(problem, "the driver does not list its extensions");
}

static void close_opencl(void* state) {
  OpenCl* self = state;
  if (self->queue) self->clReleaseCommandQueue(self->queue);
  if (self->context) self->clReleaseContext(self->context);
  free(self);
}

static bool start(OpenCl* self, Problem* problem) {
  const intptr_t properties[] = {CONTEXT_PLATFORM, (intptr_t)self->platform, 0};
  int status = 0;
  self->context = self->clCreateContext(properties, 1, &self->device, NULL, NULL, &status);
  if (!status) self->queue = self->clCreateCommandQueue(self->context, self->device, 0, &status);
  return check(status, "starting", problem);
}

static void* open_opencl(const GpuApi* api, const char* wanted, DeviceInfo* info,
                         Problem* problem) {
  OpenCl* self = calloc(1, sizeof *self);
  if (!self) return out_of_memory(problem), NULL;
  if (!open_driver("DELEGATE_OPENCL_LIBRARY", api->libraries, accept_library, self, problem) ||
      !choose_device(self, wanted, info, problem) || !read_extensions(self, info, problem) ||
      !start(self, problem)) {
    return close_opencl(self), NULL;
  }
  self->flush_period = info->quirks->opencl_flush_period;
  // PoCL has a cache of its own, and takes seconds to produce a binary.
  self->keeps_binaries = !strstr(info->driver, "Portable Computing Language");
  return self;
}

static void* allocate(void* state, int64_t nbytes, Problem* problem) {
  OpenCl* self = state;
  int status = 0;
  Handle buffer = self->clCreateBuffer(self->context, READ_WRITE, (size_t)nbytes, NULL, &status);
  return check(status, "allocating", problem) ? buffer : NULL;
}

static void release(void* state, void* buffer) { ((OpenCl*)state)->clReleaseMemObject(buffer); }

static void discard(void* state, void* compiled) {
  OpenCl* self = state;
  Code* code = compiled;
  while (code->count--) self->clReleaseKernel(code->kernels[code->count]);
  self->clReleaseProgram(code->program);
  free(code);
}

static void add_build_log(OpenCl* self, Handle program, Problem* problem) {
  size_t nbytes = 0;
  if (self->clGetProgramBuildInfo(program, self->device, BUILD_LOG, 0, NULL, &nbytes)) return;
  char* log = calloc(nbytes + 1, 1);
  if (log && !self->clGetProgramBuildInfo(program, self->device, BUILD_LOG, nbytes, log, NULL)) {
    elaborate(problem, ": %s", log);
  }
  free(log);
}

// It takes over the program.
static Code* build(OpenCl* self, const Plan* plan, Handle program, const char* options,
                   Problem* problem) {
  Code* code = calloc(1, sizeof *code + (size_t)COUNT(int, plan->functions) * sizeof(Handle));
  if (!code) return self->clReleaseProgram(program), out_of_memory(problem), NULL;
  code->program = program;
  int status = self->clBuildProgram(program, 1, &self->device, options, NULL, NULL);
  if (!check(status, "compiling", problem)) {
    return add_build_log(self, program, problem), discard(self, code), NULL;
  }
  EACH(int, number, plan->functions) {
    char name[32];
    snprintf(name, sizeof name, "kernel%d", *number);
    code->kernels[code->count] = self->clCreateKernel(program, name, &status);
    if (!check(status, "making a kernel", problem)) return discard(self, code), NULL;
    code->count++;
  }
  return code;
}

static void* compile(void* state, const Plan* plan, char** texts, Problem* problem) {
  OpenCl* self = state;
  int status = 0;
  unsigned count = (unsigned)COUNT(int, plan->functions) + 1;
  Handle program = self->clCreateProgramWithSource(self->context, count, texts, NULL, &status);
  if (!check(status, "compiling", problem)) return NULL;
  bool has_dots = self->dot_options && strstr(texts[0], "DOT4_");
  return build(self, plan, program, has_dots ? self->dot_options : "-w", problem);
}

static Bytes save(void* state, void* code) {
  OpenCl* self = state;
  Handle program = ((Code*)code)->program;
  size_t nbytes = 0;
  if (!self->keeps_binaries ||
      self->clGetProgramInfo(program, BINARY_SIZES, sizeof nbytes, &nbytes, NULL) || !nbytes) {
    return (Bytes){0};
  }
  uint8_t* data = malloc(nbytes);
  if (data && !self->clGetProgramInfo(program, BINARIES, sizeof data, &data, NULL)) {
    return (Bytes){data, (int64_t)nbytes};
  }
  return free(data), (Bytes){0};
}

static void* restore(void* state, const Plan* plan, Bytes saved) {
  OpenCl* self = state;
  Problem unused;
  size_t nbytes = (size_t)saved.nbytes;
  int status = 0;
  Handle program = self->clCreateProgramWithBinary(self->context, 1, &self->device, &nbytes,
                                                   &saved.data, NULL, &status);
  return status ? NULL : build(self, plan, program, "-w", &unused);
}

static bool write_buffer(void* state, Binding target, const void* source, Problem* problem) {
  OpenCl* self = state;
  int status = self->clEnqueueWriteBuffer(self->queue, target.buffer, false, (size_t)target.offset,
                                          (size_t)target.nbytes, source, 0, NULL, NULL);
  return check(status, "copying in", problem);
}

static bool launch_kernel(void* state, void* code, const Launch* launch, Problem* problem) {
  OpenCl* self = state;
  Handle kernel = ((Code*)code)->kernels[launch->function];
  unsigned position = 0;
  int status = 0;
  for (int64_t at = 0; !status && at < launch->binding_count; at++, position += 2) {
    uint32_t offset = (uint32_t)launch->bindings[at].offset;
    status = self->clSetKernelArg(kernel, position, sizeof(Handle), &launch->bindings[at].buffer);
    if (!status) status = self->clSetKernelArg(kernel, position + 1, sizeof offset, &offset);
  }
  for (int64_t at = 0; !status && at < launch->argument_count; at++) {
    status = self->clSetKernelArg(kernel, position++, sizeof(int32_t), launch->arguments + at);
  }
  size_t group = (size_t)launch->group_size, threads = (size_t)launch->groups * group;
  if (!status) {
    status =
        self->clEnqueueNDRangeKernel(self->queue, kernel, 1, NULL, &threads, &group, 0, NULL, NULL);
  }
  if (!status && ++self->launches == self->flush_period) {
    self->launches = 0;
    status = self->clFlush(self->queue);
  }
  return check(status, "launching", problem);
}

static bool read_buffer(void* state, Binding source, void* target, Problem* problem) {
  OpenCl* self = state;
  Handle event = NULL;
  int status = self->clEnqueueReadBuffer(self->queue, source.buffer, false, (size_t)source.offset,
                                         (size_t)source.nbytes, target, 0, NULL, &event);
  if (!check(status, "copying out", problem)) return false;
  if (self->last_read) self->clReleaseEvent(self->last_read);
  self->last_read = event;
  return true;
}

static bool finish(void* state, Problem* problem) {
  OpenCl* self = state;
  int status = self->clFinish(self->queue);
  if (self->last_read) {
    if (!status) status = self->clWaitForEvents(1, &self->last_read);
    self->clReleaseEvent(self->last_read);
  }
  self->last_read = NULL;
  self->launches = 0;
  return check(status, "running", problem);
}

const Driver OPENCL_DRIVER = {.open = open_opencl,
                              .close = close_opencl,
                              .allocate = allocate,
                              .release = release,
                              .compile = compile,
                              .save = save,
                              .restore = restore,
                              .discard = discard,
                              .write = write_buffer,
                              .launch = launch_kernel,
                              .read = read_buffer,
                              .finish = finish};
