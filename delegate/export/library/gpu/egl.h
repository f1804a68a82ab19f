// An OpenGL ES 3.1 context with no window, which is current on the thread that opens it.
#pragma once

#include "driver.h"

typedef struct Egl Egl;

// Takes the best of the devices that `wanted` allows.
Egl* open_egl(const GpuApi* api, const char* wanted, DeviceInfo* info, Problem* problem);
void close_egl(Egl* self);

// A Finder for OpenGL's functions.
void* find_gl_function(void* egl, const char* name);
