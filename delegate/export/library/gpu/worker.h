// Runs a driver's jobs one at a time: on the caller's thread, or on one of its own.
#pragma once

#include "../problem.h"

typedef bool Task(void* argument, Problem* problem);

typedef struct {
  sem_t turn, ready, done;
  pthread_t thread;
  bool has_thread;
  int process;
  // The task in hand, or null to end the thread.
  Task* task;
  void* argument;
  Problem* problem;
  bool result;
} DriverWorker;

bool start_worker(DriverWorker* self, bool has_thread, Problem* problem);
void stop_worker(DriverWorker* self);

// Fails in a forked child, where the driver has no threads and a call would hang.
bool perform(DriverWorker* self, Task* task, void* argument, Problem* problem);
