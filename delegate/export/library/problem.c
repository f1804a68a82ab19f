#include "problem.h"

bool fail(Problem* problem, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(problem->text, sizeof problem->text, format, arguments);
  va_end(arguments);
  return false;
}

bool out_of_memory(Problem* problem) { return fail(problem, "there is not enough memory"); }

void elaborate(Problem* problem, const char* format, ...) {
  size_t used = strlen(problem->text);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(problem->text + used, sizeof problem->text - used, format, arguments);
  va_end(arguments);
}

// An app's stderr goes nowhere.
static void write_to_logcat(const char* text) {
#ifdef __ANDROID__
  enum { ANDROID_LOG_INFO = 4 };
  void* library = dlopen("liblog.so", RTLD_NOW);
  if (!library) return;
  int (*write_log)(int, const char*, const char*) = dlsym(library, "__android_log_write");
  if (write_log) write_log(ANDROID_LOG_INFO, "delegate", text);
  dlclose(library);
#else
  (void)text;
#endif
}

void log_line(const char* format, ...) {
  char text[2 * sizeof(Problem)], line[sizeof text + 16];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  write_to_logcat(text);
  // In one piece, as processes share stderr. A daemon may have closed it, which is no error.
  snprintf(line, sizeof line, "delegate: %s\n", text);
  write(STDERR_FILENO, line, strlen(line));
}
