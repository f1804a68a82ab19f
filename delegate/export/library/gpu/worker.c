#include "worker.h"

#include "../lock.h"

static void* serve(void* argument) {
  DriverWorker* self = argument;
  for (wait_for(&self->ready); self->task; wait_for(&self->ready)) {
    self->result = self->task(self->argument, self->problem);
    sem_post(&self->done);
  }
  return NULL;
}

bool start_worker(DriverWorker* self, bool has_thread, Problem* problem) {
  *self = (DriverWorker){.has_thread = has_thread, .process = getpid()};
  bool is_started = !sem_init(&self->turn, 0, 1) && !sem_init(&self->ready, 0, 0) &&
                    !sem_init(&self->done, 0, 0) &&
                    (!has_thread || !pthread_create(&self->thread, NULL, serve, self));
  return is_started || fail(problem, "there is not enough memory for a thread");
}

void stop_worker(DriverWorker* self) {
  if (self->process != getpid()) return;
  self->task = NULL;
  sem_post(&self->ready);
  if (self->has_thread) pthread_join(self->thread, NULL);
  sem_destroy(&self->turn);
  sem_destroy(&self->ready);
  sem_destroy(&self->done);
}

bool perform(DriverWorker* self, Task* task, void* argument, Problem* problem) {
  if (self->process != getpid()) return fail(problem, "its driver cannot be used after fork()");
  wait_for(&self->turn);
  if (self->has_thread) {
    self->task = task;
    self->argument = argument;
    self->problem = problem;
    sem_post(&self->ready);
    wait_for(&self->done);
  }
  bool result = self->has_thread ? self->result : task(argument, problem);
  sem_post(&self->turn);
  return result;
}
