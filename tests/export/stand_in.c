// A stand-in for the OpenCL and EGL libraries, which passes calls on to the real ones.
//
// STAND_IN_OPENCL and STAND_IN_OPENGL list what it changes, and are read at each call:
//   compile, wrong, crash, hang, launch   that fault
//   instant                               after a check's one call, no kernel runs any more
//   slow                                  each call takes a tenth of a second
// STAND_IN_OPENCL_NAME and STAND_IN_OPENGL_NAME make the device a GPU of that name. Each source
// that is compiled is added to the file STAND_IN_LOG, and each flush adds a line.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CL(result, name, ...) ((result (*)(__VA_ARGS__))dlsym(opencl(), name))
#define GL(result, name, ...) ((result (*)(__VA_ARGS__))real_address(name))
#define H void*

static const char* broken[] = {"broken"};
static int waits;  // since the last compile

static void* opencl(void) { return dlopen("libOpenCL.so.1", RTLD_NOW); }

static void* real_address(const char* name) {
  return ((void* (*)(const char*))dlsym(dlopen("libEGL.so.1", RTLD_NOW), "eglGetProcAddress"))(
      name);
}

static int has(const char* variable, const char* word) {
  return getenv(variable) && strstr(getenv(variable), word);
}

static void note(const char* text) {
  FILE* file = getenv("STAND_IN_LOG") ? fopen(getenv("STAND_IN_LOG"), "a") : NULL;
  if (file) fprintf(file, "%s\n", text), fclose(file);
}

static int answer(const void* value, size_t nbytes, void* target, size_t* written) {
  if (target) memcpy(target, value, nbytes);
  if (written) *written = nbytes;
  return 0;
}

int clGetDeviceInfo(H device, unsigned key, size_t room, void* target, size_t* written) {
  const char *name = getenv("STAND_IN_OPENCL_NAME"), *dot = "cl_arm_integer_dot_product_int8";
  if (name && key == 0x102B) return answer(name, strlen(name) + 1, target, written);
  if (name && key == 0x1000) return answer(&(uint64_t){4}, 8, target, written);
  if (key == 0x1030 && has("STAND_IN_OPENCL", "dot"))
    return answer(dot, strlen(dot) + 1, target, written);
  return CL(int, "clGetDeviceInfo", H, unsigned, size_t, H, H)(device, key, room, target, written);
}

// Under another platform's name, PoCL is asked for its binaries.
int clGetPlatformInfo(H platform, unsigned key, size_t room, void* target, size_t* written) {
  if (key == 0x902 && has("STAND_IN_OPENCL", "binaries"))
    return answer("Other", 6, target, written);
  return CL(int, "clGetPlatformInfo", H, unsigned, size_t, H, H)(platform, key, room, target,
                                                                 written);
}

H clCreateProgramWithSource(H context, unsigned count, const char** texts, H lengths, int* status) {
  for (unsigned at = 0; at < count; at++) note(texts[at]);
  if (has("STAND_IN_OPENCL", "crash")) abort();
  while (has("STAND_IN_OPENCL", "hang")) pause();
  if (has("STAND_IN_OPENCL", "compile")) texts = broken, count = 1;
  waits = 0;
  return CL(H, "clCreateProgramWithSource", H, unsigned, H, H, H)(context, count, texts, lengths,
                                                                  status);
}

// PoCL lacks the extension, so the kernels take their plain dot product.
int clBuildProgram(H program, unsigned count, H devices, const char* options, H notify, H data) {
  note(options);
  return CL(int, "clBuildProgram", H, unsigned, H, const char*, H, H)(program, count, devices, "-w",
                                                                      notify, data);
}

int clEnqueueNDRangeKernel(H queue, H kernel, unsigned rank, H offset, size_t* threads,
                           size_t* group, unsigned count, H events, H event) {
  if (has("STAND_IN_OPENCL", "launch")) return -5;
  if (has("STAND_IN_OPENCL", "instant") && waits) return 0;
  if (has("STAND_IN_OPENCL", "wrong")) threads = group;
  return CL(int, "clEnqueueNDRangeKernel", H, H, unsigned, H, H, H, unsigned, H, H)(
      queue, kernel, rank, offset, threads, group, count, events, event);
}

int clWaitForEvents(unsigned count, H events) {
  if (has("STAND_IN_OPENCL", "slow")) usleep(100000);
  waits++;
  return CL(int, "clWaitForEvents", unsigned, H)(count, events);
}

static const char* get_string(unsigned key) {
  const char* name = getenv("STAND_IN_OPENGL_NAME");
  if (name && key == 0x1F01) return name;
  return name && key == 0x1F02 ? "OpenGL ES 3.2" : GL(const char*, "glGetString", unsigned)(key);
}

static void shader_source(unsigned shader, int count, const char** texts, H lengths) {
  note(*texts);
  if (has("STAND_IN_OPENGL", "compile")) texts = broken;
  GL(void, "glShaderSource", unsigned, int, H, H)(shader, count, texts, lengths);
}

static void dispatch(unsigned x, unsigned y, unsigned z) {
  if (has("STAND_IN_OPENGL", "slow")) usleep(100000);
  if (has("STAND_IN_OPENGL", "launch")) y = ~0u;
  GL(void, "glDispatchCompute", unsigned, unsigned, unsigned)(
      has("STAND_IN_OPENGL", "wrong") ? 1 : x, y, z);
}

static void flush(void) {
  note("flush");
  GL(void, "glFlush", void)();
}

void* eglGetProcAddress(const char* name) {
  if (!strcmp(name, "glGetString")) return get_string;
  if (!strcmp(name, "glShaderSource")) return shader_source;
  if (!strcmp(name, "glDispatchCompute")) return dispatch;
  return strcmp(name, "glFlush") ? real_address(name) : flush;
}
