// A lock for the moments in which the library's shared lists change, and a wait for a semaphore.
#pragma once

#include <stdatomic.h>

#include "system.h"

// It holds its owner's process, so a forked child can take over one that was held at the fork.
typedef _Atomic int Lock;

static inline void lock(Lock* self) {
  int process = getpid();
  while (atomic_exchange(self, process) == process) sched_yield();
}

static inline void unlock(Lock* self) { atomic_store(self, 0); }

static inline void wait_for(sem_t* semaphore) {
  while (sem_wait(semaphore)) continue;  // a signal ends the wait early
}
