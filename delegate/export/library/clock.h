// The time in nanoseconds, on a clock that is never set back.
#pragma once

#include "system.h"

static inline int64_t now(void) {
  struct timespec time = {0};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}
