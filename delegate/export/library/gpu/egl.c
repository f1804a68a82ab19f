#include "egl.h"

#include "patterns.h"

typedef void* Handle;

// clang-format off
#define FUNCTIONS(F)                                                       \
  F(void*, eglGetProcAddress, const char*)                                 \
  F(const char*, eglQueryString, Handle, int)                              \
  F(Handle, eglGetDisplay, Handle)                                         \
  F(unsigned, eglInitialize, Handle, int*, int*)                           \
  F(unsigned, eglBindAPI, unsigned)                                        \
  F(unsigned, eglChooseConfig, Handle, const int*, Handle*, int, int*)     \
  F(Handle, eglCreateContext, Handle, Handle, Handle, const int*)          \
  F(Handle, eglCreatePbufferSurface, Handle, Handle, const int*)           \
  F(unsigned, eglMakeCurrent, Handle, Handle, Handle, Handle)              \
  F(unsigned, eglDestroySurface, Handle, Handle)                           \
  F(unsigned, eglDestroyContext, Handle, Handle)                           \
  F(unsigned, eglReleaseThread, void)                                      \
  F(int, eglGetError, void)
// clang-format on

enum { END = 0x3038, EXTENSIONS = 0x3055, SURFACE_TYPE = 0x3033, RENDERABLE_TYPE = 0x3040 };
enum { MAJOR_VERSION = 0x3098, MINOR_VERSION = 0x30FB, ES_API = 0x30A0, ES3_BIT = 0x40 };
enum { PLATFORM_DEVICE = 0x313F, PLATFORM_SURFACELESS = 0x31DD, MOST_DEVICES = 32 };
enum { WIDTH = 0x3057, HEIGHT = 0x3056, PBUFFER_BIT = 1 };
enum { RESET_STRATEGY = 0x31BD, RESET_STRATEGY_EXT = 0x3138, LOSE_CONTEXT_ON_RESET = 0x31BF };
enum { GL_RENDERER = 0x1F01, GL_VERSION = 0x1F02 };

// A display is never terminated, as the app may have the same one.
typedef struct {
  Handle display, context, surface;
} Context;

struct Egl {
  struct {
    FUNCTIONS(AS_POINTER)
  };
  void* gles;
  Context current;
};

typedef struct {
  const char* wanted;
  DeviceInfo* info;
  int position, rank;
} Choice;

static const char* accept_egl(void* self, void* library) {
  return find_functions(self, FUNCTIONS(AS_NAME), dlsym, library);
}

static const char* accept_gles(void* self, void* library) {
  ((Egl*)self)->gles = library;
  return NULL;
}

// Before version 1.5, EGL need only find the functions of extensions.
void* find_gl_function(void* egl, const char* name) {
  Egl* self = egl;
  Problem unused;
  void* address = self->eglGetProcAddress(name);
  if (!address && !self->gles) {
    open_driver("DELEGATE_GLES_LIBRARY", GPU_TABLES->gles_libraries, accept_gles, self, &unused);
  }
  return address || !self->gles ? address : dlsym(self->gles, name);
}

static void destroy(Egl* self, Context* made) {
  if (!made->context) return;
  self->eglMakeCurrent(made->display, NULL, NULL, NULL);
  self->eglDestroyContext(made->display, made->context);
  if (made->surface) self->eglDestroySurface(made->display, made->surface);
  made->context = made->surface = NULL;
}

static bool make_current(Egl* self, const Context* made) {
  return self->eglMakeCurrent(made->display, made->surface, made->surface, made->context);
}

// A context that does not ask to hear of a GPU reset runs on with stale buffers. Before EGL 1.5
// there is only the second way to ask, and some drivers have none.
static bool create(Egl* self, Context* made, int surface_type) {
  static const int RESET_REQUESTS[] = {RESET_STRATEGY, RESET_STRATEGY_EXT, END};
  static const int ONE_PIXEL[] = {WIDTH, 1, HEIGHT, 1, END};
  const int wanted[] = {SURFACE_TYPE, surface_type, RENDERABLE_TYPE, ES3_BIT, END};
  Handle config = NULL;
  int count = 0;
  if (!self->eglChooseConfig(made->display, wanted, &config, 1, &count) || !count) return false;
  for (size_t at = 0; !made->context && at < COUNT_OF(RESET_REQUESTS); at++) {
    const int asked[] = {MAJOR_VERSION,         3,  MINOR_VERSION, 1, RESET_REQUESTS[at],
                         LOSE_CONTEXT_ON_RESET, END};
    made->context = self->eglCreateContext(made->display, config, NULL, asked);
  }
  if (made->context && surface_type) {
    made->surface = self->eglCreatePbufferSurface(made->display, config, ONE_PIXEL);
  }
  if (made->context && make_current(self, made)) return true;
  destroy(self, made);
  return false;
}

static bool describe(Egl* self, DeviceInfo* info) {
  const char* (*get_string)(unsigned) = find_gl_function(self, "glGetString");
  const char *name = get_string ? get_string(GL_RENDERER) : NULL,
             *version = name ? get_string(GL_VERSION) : NULL;
  if (!version) return false;
  *info = (DeviceInfo){.is_discrete = is_found(TEXT_OF(GPU_TABLES->discrete), name),
                       .half_arithmetic = true};
  snprintf(info->name, sizeof info->name, "%s", name);
  snprintf(info->driver, sizeof info->driver, "%s", version);
  classify_device(info);
  return true;
}

// Keeps a display's context if it is the best so far. One broken driver must not hide the others.
static void try_display(Egl* self, Handle display, Choice* choice, Problem* problem) {
  Context made = {.display = display};
  DeviceInfo info;
  if (!display || !self->eglInitialize(display, NULL, NULL) || !self->eglBindAPI(ES_API)) {
    fail(problem, "no EGL driver starts (error %#x)", (unsigned)self->eglGetError());
    return;
  }
  // Without EGL_KHR_surfaceless_context, a context needs something to draw on.
  if (!(create(self, &made, 0) || create(self, &made, PBUFFER_BIT)) || !describe(self, &info)) {
    fail(problem, "the driver does not offer OpenGL ES 3.1 without a window");
    destroy(self, &made);
    return;
  }
  int rank = rank_device(&info, choice->position++, choice->wanted);
  destroy(self, rank > choice->rank ? &self->current : &made);
  if (rank <= choice->rank) return;
  self->current = made;
  choice->rank = rank;
  *choice->info = info;
}

// Tries the displays that need no window system, from the most telling way to find them.
static void try_displays(Egl* self, Choice* choice, Problem* problem) {
  const char* extensions = self->eglQueryString(NULL, EXTENSIONS);
  Handle (*get_display)(unsigned, Handle, const int*) =
      extensions && strstr(extensions, "EGL_EXT_platform_base")
          ? self->eglGetProcAddress("eglGetPlatformDisplayEXT")
          : NULL;
  if (get_display && strstr(extensions, "EGL_EXT_platform_device")) {
    unsigned (*list)(int, Handle*, int*) = self->eglGetProcAddress("eglQueryDevicesEXT");
    Handle devices[MOST_DEVICES];
    int count = 0;
    if (!list || !list(MOST_DEVICES, devices, &count)) count = 0;
    for (int at = 0; at < count; at++) {
      try_display(self, get_display(PLATFORM_DEVICE, devices[at], NULL), choice, problem);
    }
    if (choice->position) return;
  }
  // Mesa's default display would connect to a window system.
  bool is_mesa = get_display && strstr(extensions, "EGL_MESA_platform_surfaceless");
  Handle display =
      is_mesa ? get_display(PLATFORM_SURFACELESS, NULL, NULL) : self->eglGetDisplay(NULL);
  try_display(self, display, choice, problem);
}

Egl* open_egl(const GpuApi* api, const char* wanted, DeviceInfo* info, Problem* problem) {
  Egl* self = calloc(1, sizeof *self);
  if (!self) return out_of_memory(problem), NULL;
  if (!open_driver("DELEGATE_EGL_LIBRARY", api->libraries, accept_egl, self, problem)) {
    return free(self), NULL;
  }
  Choice choice = {.wanted = wanted, .info = info};
  try_displays(self, &choice, problem);
  if (choice.rank && make_current(self, &self->current)) return self;
  if (choice.rank) fail(problem, "the context was lost (error %#x)", (unsigned)self->eglGetError());
  if (!choice.rank && choice.position) fail(problem, "no device matches '%s'", wanted);
  return close_egl(self), NULL;
}

void close_egl(Egl* self) {
  destroy(self, &self->current);
  self->eglReleaseThread();
  free(self);
}
