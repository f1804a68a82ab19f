// OpenGL ES 3.1's compute shaders. A thread of ours makes every call, so the app's contexts are
// never touched.
#include "egl.h"

// clang-format off
#define FUNCTIONS(F)                                                             \
  F(unsigned, glGetError, void)                                                  \
  F(void, glGetIntegerv, unsigned, int*)                                         \
  F(const char*, glGetString, unsigned)                                          \
  F(void, glGenBuffers, int, unsigned*)                                          \
  F(void, glDeleteBuffers, int, const unsigned*)                                 \
  F(void, glBindBuffer, unsigned, unsigned)                                      \
  F(void, glBindBufferRange, unsigned, unsigned, unsigned, int64_t, int64_t)     \
  F(void, glBufferData, unsigned, int64_t, const void*, unsigned)                \
  F(void, glBufferSubData, unsigned, int64_t, int64_t, const void*)              \
  F(void, glCopyBufferSubData, unsigned, unsigned, int64_t, int64_t, int64_t)    \
  F(void*, glMapBufferRange, unsigned, int64_t, int64_t, unsigned)               \
  F(uint8_t, glUnmapBuffer, unsigned)                                            \
  F(unsigned, glCreateShader, unsigned)                                          \
  F(void, glShaderSource, unsigned, int, char* const*, const int*)               \
  F(void, glCompileShader, unsigned)                                             \
  F(void, glGetShaderInfoLog, unsigned, int, int*, char*)                        \
  F(void, glDeleteShader, unsigned)                                              \
  F(unsigned, glCreateProgram, void)                                             \
  F(void, glAttachShader, unsigned, unsigned)                                    \
  F(void, glProgramParameteri, unsigned, unsigned, int)                          \
  F(void, glLinkProgram, unsigned)                                               \
  F(void, glGetProgramiv, unsigned, unsigned, int*)                              \
  F(void, glGetProgramInfoLog, unsigned, int, int*, char*)                       \
  F(void, glGetProgramBinary, unsigned, int, int*, unsigned*, void*)             \
  F(void, glProgramBinary, unsigned, unsigned, const void*, int)                 \
  F(void, glDeleteProgram, unsigned)                                             \
  F(void, glUseProgram, unsigned)                                                \
  F(int, glGetUniformLocation, unsigned, const char*)                            \
  F(void, glUniform1i, int, int)                                                 \
  F(void, glDispatchCompute, unsigned, unsigned, unsigned)                       \
  F(void, glMemoryBarrier, unsigned)                                             \
  F(void, glFlush, void)                                                         \
  F(void, glFinish, void)
// clang-format on

enum { EXTENSIONS = 0x1F03, MINOR_VERSION = 0x821C };
enum { MAX_STORAGE_BLOCKS = 0x90DB, MAX_STORAGE_BINDINGS = 0x90DD };
enum { STORAGE_BUFFER = 0x90D2, COPY_WRITE_BUFFER = 0x8F37, DYNAMIC_COPY = 0x88EA, MAP_READ = 1 };
enum { STORAGE_BARRIER = 0x2000, BUFFER_UPDATE_BARRIER = 0x200 };
enum { COMPUTE_SHADER = 0x91B9, LINK_STATUS = 0x8B82 };
enum { BINARY_LENGTH = 0x8741, BINARY_RETRIEVABLE_HINT = 0x8257 };

typedef struct {
  struct {
    FUNCTIONS(AS_POINTER)
  };
  Egl* egl;
  const Quirks* quirks;
  unsigned (*take_reset)(void);  // null if the driver cannot tell
  unsigned reset;                // a driver may report it only once
  unsigned staging;              // NVIDIA's driver moves a mapped buffer to the host
  int64_t dispatches, effort;    // since the last flush
  bool has_dispatched;           // since the last copy
} OpenGl;

typedef struct {
  unsigned program;
  int* uniforms;  // the location of each argument, once it has been launched
} Shader;

typedef struct {
  int64_t count;
  Shader shaders[];
} Code;

// It comes before each of a saved code's binaries.
typedef struct {
  unsigned format;
  int nbytes;
} BinaryHeader;

static unsigned name_of(const void* buffer) { return (unsigned)(uintptr_t)buffer; }

static bool check(OpenGl* self, const char* doing, Problem* problem) {
  if (!self->reset && self->take_reset) self->reset = self->take_reset();
  if (self->reset) return fail(problem, "the GPU was reset, so its context is lost");
  unsigned code = self->glGetError();
  return !code || fail(problem, "OpenGL error %#x while %s", code, doing);
}

static int integer(OpenGl* self, unsigned name) {
  int value = 0;
  self->glGetIntegerv(name, &value);
  return value;
}

// EGL may give an address for any name, so only the version and the extensions can tell.
static void* find_reset_query(OpenGl* self) {
  const char* extensions = self->glGetString(EXTENSIONS);
  const char* name = NULL;
  if (extensions && strstr(extensions, "GL_EXT_robustness")) name = "glGetGraphicsResetStatusEXT";
  if (extensions && strstr(extensions, "GL_KHR_robustness")) name = "glGetGraphicsResetStatusKHR";
  if (integer(self, MINOR_VERSION) >= 2) name = "glGetGraphicsResetStatus";
  return name ? find_gl_function(self->egl, name) : NULL;
}

static void close_opengl(void* state) {
  close_egl(((OpenGl*)state)->egl);
  free(state);
}

static void* open_opengl(const GpuApi* api, const char* wanted, DeviceInfo* info,
                         Problem* problem) {
  OpenGl* self = calloc(1, sizeof *self);
  if (!self) return out_of_memory(problem), NULL;
  if (!(self->egl = open_egl(api, wanted, info, problem))) return free(self), NULL;
  const char* missing = find_functions(self, FUNCTIONS(AS_NAME), find_gl_function, self->egl);
  if (missing) return fail(problem, "the driver has no %s", missing), close_opengl(self), NULL;
  int blocks = integer(self, MAX_STORAGE_BLOCKS), bindings = integer(self, MAX_STORAGE_BINDINGS);
  info->bindings = blocks < bindings ? blocks : bindings;
  self->quirks = info->quirks;
  self->take_reset = find_reset_query(self);
  if (info->is_discrete) self->glGenBuffers(1, &self->staging);
  return check(self, "starting", problem) ? self : (close_opengl(self), NULL);
}

static void release(void* state, void* buffer) {
  unsigned name = name_of(buffer);
  ((OpenGl*)state)->glDeleteBuffers(1, &name);
}

static void* allocate(void* state, int64_t nbytes, Problem* problem) {
  OpenGl* self = state;
  unsigned name = 0;
  self->glGenBuffers(1, &name);
  self->glBindBuffer(STORAGE_BUFFER, name);
  self->glBufferData(STORAGE_BUFFER, nbytes, NULL, DYNAMIC_COPY);
  void* buffer = (void*)(uintptr_t)name;
  return check(self, "allocating", problem) ? buffer : (release(self, buffer), NULL);
}

static void discard(void* state, void* compiled) {
  Code* code = compiled;
  while (code->count--) {
    ((OpenGl*)state)->glDeleteProgram(code->shaders[code->count].program);
    free(code->shaders[code->count].uniforms);
  }
  free(code);
}

static Code* new_code(OpenGl* self, const Plan* plan) {
  int64_t count = COUNT(int, plan->functions);
  Code* code = calloc(1, sizeof *code + (size_t)count * sizeof(Shader));
  while (code && code->count < count)
    code->shaders[code->count++].program = self->glCreateProgram();
  return code;
}

static int property(OpenGl* self, unsigned program, unsigned name) {
  int value = 0;
  self->glGetProgramiv(program, name, &value);
  return value;
}

static bool link_shader(OpenGl* self, unsigned program, char* text, Problem* problem) {
  static const char QUALIFIER[] = " readonly";
  for (char* at = text; !self->quirks->readonly_buffers && (at = strstr(at, QUALIFIER));) {
    memset(at, ' ', strlen(QUALIFIER));
  }
  unsigned shader = self->glCreateShader(COMPUTE_SHADER);
  self->glShaderSource(shader, 1, &text, NULL);
  self->glCompileShader(shader);
  self->glAttachShader(program, shader);
  self->glProgramParameteri(program, BINARY_RETRIEVABLE_HINT, true);
  self->glLinkProgram(program);
  bool is_linked = property(self, program, LINK_STATUS);
  char log[sizeof(Problem)] = "";
  if (!is_linked) self->glGetShaderInfoLog(shader, sizeof log, NULL, log);
  if (!is_linked && !*log) self->glGetProgramInfoLog(program, sizeof log, NULL, log);
  self->glDeleteShader(shader);
  return check(self, "compiling", problem) &&
         (is_linked || fail(problem, "a shader failed while compiling: %s", log));
}

static void* compile(void* state, const Plan* plan, char** texts, Problem* problem) {
  Code* code = new_code(state, plan);
  if (!code) return out_of_memory(problem), NULL;
  for (int64_t at = 0; at < code->count; at++) {
    if (!link_shader(state, code->shaders[at].program, texts[1 + at], problem)) {
      return discard(state, code), NULL;
    }
  }
  return code;
}

static Bytes save(void* state, void* compiled) {
  OpenGl* self = state;
  Code* code = compiled;
  Problem unused;
  int64_t room = 0;
  for (int64_t at = 0; at < code->count; at++) {
    int nbytes = property(self, code->shaders[at].program, BINARY_LENGTH);
    if (nbytes <= 0) return (Bytes){0};
    room += (int64_t)sizeof(BinaryHeader) + nbytes;
  }
  Bytes saved = {malloc((size_t)room + 1), 0};
  for (int64_t at = 0; saved.data && at < code->count; at++) {
    BinaryHeader header = {0};
    uint8_t* place = saved.data + saved.nbytes;
    saved.nbytes += (int64_t)sizeof header;
    self->glGetProgramBinary(code->shaders[at].program, (int)(room - saved.nbytes), &header.nbytes,
                             &header.format, place + sizeof header);
    memcpy(place, &header, sizeof header);
    saved.nbytes += header.nbytes;
  }
  return check(self, "saving", &unused) ? saved : (free(saved.data), (Bytes){0});
}

static void* restore(void* state, const Plan* plan, Bytes saved) {
  OpenGl* self = state;
  Problem unused;
  Code* code = new_code(self, plan);
  bool is_linked = true;
  for (int64_t at = 0; code && is_linked && at < code->count; at++) {
    BinaryHeader header;
    memcpy(&header, saved.data, sizeof header);
    saved.data += sizeof header;
    self->glProgramBinary(code->shaders[at].program, header.format, saved.data, header.nbytes);
    saved.data += header.nbytes;
    is_linked = property(self, code->shaders[at].program, LINK_STATUS);
  }
  if (!code || (check(self, "restoring", &unused) && is_linked)) return code;
  return discard(self, code), NULL;
}

static void bind_for_copy(OpenGl* self, const void* buffer) {
  if (self->has_dispatched) self->glMemoryBarrier(BUFFER_UPDATE_BARRIER);
  self->has_dispatched = false;
  self->glBindBuffer(STORAGE_BUFFER, name_of(buffer));
}

// An error shows when the work is finished.
static bool write_buffer(void* state, Binding target, const void* source, Problem* problem) {
  (void)problem;
  OpenGl* self = state;
  bind_for_copy(self, target.buffer);
  self->glBufferSubData(STORAGE_BUFFER, target.offset, target.nbytes, source);
  return true;
}

// The compiler removes a uniform that has no effect, and OpenGL passes over its location of -1.
static bool find_uniforms(OpenGl* self, Shader* shader, int64_t count) {
  if (!(shader->uniforms = malloc((size_t)count * sizeof(int)))) return false;
  for (int at = 0; at < count; at++) {
    char name[32];
    snprintf(name, sizeof name, "argument%d", at);
    shader->uniforms[at] = self->glGetUniformLocation(shader->program, name);
  }
  return true;
}

// A flush ends the job that the GPU's watchdog times.
static void dispatch(OpenGl* self, int64_t groups, int64_t effort) {
  int64_t period = self->quirks->opengl_flush_period;
  if (self->effort && self->effort + effort > GPU_TABLES->most_effort) {
    self->glFlush();
    self->effort = 0;
  }
  self->glDispatchCompute((unsigned)groups, 1, 1);
  self->glMemoryBarrier(STORAGE_BARRIER);
  self->effort += effort;
  self->has_dispatched = true;
  if (period && ++self->dispatches % period == 0) self->glFlush();
}

// A launch that is too large goes in slices, each with its first group as one more argument.
static bool launch_shader(void* state, void* code, const Launch* launch, Problem* problem) {
  OpenGl* self = state;
  Shader* shader = &((Code*)code)->shaders[launch->function];
  int64_t count = launch->argument_count, groups = launch->groups, most = GPU_TABLES->most_effort;
  if (!shader->uniforms && !find_uniforms(self, shader, count + 1)) return out_of_memory(problem);
  self->glUseProgram(shader->program);
  for (unsigned slot = 0; slot < launch->binding_count; slot++) {
    Binding each = launch->bindings[slot];
    self->glBindBufferRange(STORAGE_BUFFER, slot, name_of(each.buffer), each.offset, each.nbytes);
  }
  for (int64_t at = 0; at < count; at++)
    self->glUniform1i(shader->uniforms[at], launch->arguments[at]);
  int64_t slice = launch->effort > most ? groups * most / launch->effort : groups;
  if (slice > GPU_TABLES->groups_per_axis) slice = GPU_TABLES->groups_per_axis;
  if (slice < 1) slice = 1;
  for (int64_t first = 0; first < groups; first += slice) {
    int64_t part = slice < groups - first ? slice : groups - first;
    self->glUniform1i(shader->uniforms[count], (int)first);
    dispatch(self, part, launch->effort / groups * part);
  }
  return true;
}

static bool read_buffer(void* state, Binding source, void* target, Problem* problem) {
  OpenGl* self = state;
  bind_for_copy(self, source.buffer);
  if (self->staging) {
    self->glBindBuffer(COPY_WRITE_BUFFER, self->staging);
    self->glBufferData(COPY_WRITE_BUFFER, source.nbytes, NULL, DYNAMIC_COPY);
    self->glCopyBufferSubData(STORAGE_BUFFER, COPY_WRITE_BUFFER, source.offset, 0, source.nbytes);
    self->glBindBuffer(STORAGE_BUFFER, self->staging);
    source.offset = 0;
  }
  void* mapped = self->glMapBufferRange(STORAGE_BUFFER, source.offset, source.nbytes, MAP_READ);
  if (!mapped) return check(self, "running", problem) && fail(problem, "a buffer cannot be mapped");
  memcpy(target, mapped, (size_t)source.nbytes);
  return self->glUnmapBuffer(STORAGE_BUFFER) || fail(problem, "a buffer's content was lost");
}

static bool finish(void* state, Problem* problem) {
  OpenGl* self = state;
  self->glFinish();
  self->dispatches = self->effort = 0;
  return check(self, "running", problem);
}

const Driver OPENGL_DRIVER = {.needs_own_thread = true,
                              .open = open_opengl,
                              .close = close_opengl,
                              .allocate = allocate,
                              .release = release,
                              .compile = compile,
                              .save = save,
                              .restore = restore,
                              .discard = discard,
                              .write = write_buffer,
                              .launch = launch_shader,
                              .read = read_buffer,
                              .finish = finish};
