#include "reporter.h"

static void pass_on(const Reporter* reporter, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  reporter->report(reporter->user_data, format, arguments);
  va_end(arguments);
}

Status report_problem(const Reporter* reporter, const Problem* problem) {
  if (reporter->report) {
    pass_on(reporter, "delegate: %s", problem->text);
  } else {
    log_line("%s", problem->text);
  }
  return STATUS_ERROR;
}
