// TFLite's external delegate, for load_delegate, benchmark_model and TfLiteExternalDelegateCreate.
#include "../delegate.h"

EXPORTED HostDelegate* tflite_plugin_create_delegate(const char* const* keys,
                                                     const char* const* values, size_t count,
                                                     void (*report_error)(const char*)) {
  Options options;
  Problem problem;
  if (parse_options(&options, keys, values, count, &problem)) {
    HostDelegate* delegate = new_delegate(&options, NULL);
    if (delegate && !failure_of(delegate)) return delegate;
    if (delegate) fail(&problem, "%s", failure_of(delegate));
    if (!delegate) out_of_memory(&problem);
    release_delegate(delegate);
  }
  if (report_error) {
    report_error(problem.text);
  } else {
    log_line("%s", problem.text);
  }
  return NULL;
}

EXPORTED void tflite_plugin_destroy_delegate(HostDelegate* delegate) { release_delegate(delegate); }
