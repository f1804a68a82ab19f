/* TFLite's external-delegate entry points, which call plugin.py in the running Python.
   Python's functions are found by name, so this needs no headers and suits every version. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

#define PYTHON(name, result, ...) ((result(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, name))

typedef void (*ErrorReporter)(const char*);
typedef unsigned long long Word;

/* Returns what the function does, or NULL if it could not be called. */
static void* call(const char* function, Word a, Word b, Word c, Word d) {
  int (*is_running)(void) = PYTHON("Py_IsInitialized", int, void);
  if (!is_running || !is_running()) return NULL;
  int state = PYTHON("PyGILState_Ensure", int, void)();
  void* module = PYTHON("PyImport_ImportModule", void*, const char*)("delegate.tflite.plugin");
  void* result = !module ? NULL
                         : PYTHON("PyObject_CallMethod", void*, void*, const char*, const char*, ...)(
                               module, function, "KKKK", a, b, c, d);
  void* address = result ? PYTHON("PyLong_AsVoidPtr", void*, void*)(result) : NULL;
  PYTHON("PyErr_Clear", void, void)();
  PYTHON("Py_DecRef", void, void*)(result);
  PYTHON("Py_DecRef", void, void*)(module);
  PYTHON("PyGILState_Release", void, int)(state);
  return address;
}

void* tflite_plugin_create_delegate(char** keys, char** values, size_t count, ErrorReporter report) {
  char problem[4096] = "this library needs a running Python with the delegate package installed";
  void* delegate = call("create", (Word)keys, (Word)values, count, (Word)problem);
  if (!delegate && report) report(problem);
  return delegate;
}

void tflite_plugin_destroy_delegate(void* delegate) { call("destroy", (Word)delegate, 0, 0, 0); }
