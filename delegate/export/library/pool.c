#include "pool.h"

#include "cores.h"
#include "lock.h"

// What a Worker needs besides the fields that the runtime library knows.
typedef struct {
  Worker* worker;
  sem_t wake;
  pthread_t thread;
  bool is_running, has_own_cores;
  cpu_set_t cores;
} Helper;

struct Pools {
  Pools* next;
  int asked, workers, users;
  _Atomic int process;  // that started the threads: a forked child has none of them
  PoolList* list;
};

static Lock pools_lock;
static Pools* all_pools;

// A helper sleeps often, so Linux would take it for light work and leave it on a little core.
static void* run_helper(void* argument) {
  Helper* helper = argument;
  if (helper->has_own_cores) sched_setaffinity(0, sizeof helper->cores, &helper->cores);
  help(helper->worker);
  return NULL;
}

static Helper* helpers_of(Pool* pool) { return (Helper*)(pool->workers + pool->worker_count); }

static Pool* start_pool(int workers) {
  size_t nbytes = sizeof(Pool) + (size_t)workers * (sizeof(Worker) + sizeof(Helper));
  void* memory;
  if (posix_memalign(&memory, _Alignof(Pool), nbytes)) return NULL;
  Pool* pool = memset(memory, 0, nbytes);
  pool->worker_count = workers;
  pool->acquire = wait_for;
  pool->release = sem_post;
  pool->give_way = sched_yield;
  cpu_set_t big = {0};
  bool all_fit = find_big_cores(&big) >= workers;
  for (int number = 1; number < workers; number++) {  // the caller is number 0
    Helper* helper = helpers_of(pool) + number;
    *helper = (Helper){.worker = pool->workers + number, .has_own_cores = all_fit, .cores = big};
    helper->worker->lock = &helper->wake;
    helper->worker->pool = pool;
    helper->worker->number = number;
    // The others steal the share of a thread that never starts.
    helper->is_running = !sem_init(&helper->wake, 0, 0) &&
                         !pthread_create(&helper->thread, NULL, run_helper, helper);
  }
  return pool;
}

static void end_threads(Pool* pool) {
  pool->is_closing = true;
  pool->serial++;
  for (int number = 1; number < pool->worker_count; number++) {
    Helper* helper = helpers_of(pool) + number;
    if (!helper->is_running) continue;
    if (atomic_exchange(&helper->worker->asleep, 0)) sem_post(&helper->wake);
    pthread_join(helper->thread, NULL);
    sem_destroy(&helper->wake);
  }
}

static void empty_list(Pools* self) {
  for (; self->list->started; self->list->started--) {
    Pool* pool = self->list->pools[self->list->started - 1];
    if (self->process == getpid()) end_threads(pool);
    free(pool);
  }
}

static Pools* new_pools(int threads) {
  int cores = threads > 1 ? core_count() : 1, workers = threads < cores ? threads : cores;
  Pools* self = malloc(sizeof *self);
  PoolList* list = calloc(1, sizeof *list + (size_t)(cores / workers) * sizeof(Pool*));
  if (!self || !list) {
    free(self);
    free(list);
    return NULL;
  }
  list->most = cores / workers;
  *self = (Pools){.next = all_pools, .asked = threads, .workers = workers, .list = list};
  return all_pools = self;
}

Pools* share_pools(int threads) {
  if (threads < 1) threads = 1;
  lock(&pools_lock);
  Pools* self = all_pools;
  while (self && self->asked != threads) self = self->next;
  if (!self) self = new_pools(threads);
  if (self) self->users++;
  unlock(&pools_lock);
  return self;
}

void release_pools(Pools* self) {
  if (!self) return;
  lock(&pools_lock);
  bool is_last = --self->users == 0;
  if (is_last) {
    Pools** link = &all_pools;
    while (*link != self) link = &(*link)->next;
    *link = self->next;
  }
  unlock(&pools_lock);
  if (!is_last) return;
  empty_list(self);
  free(self->list);
  free(self);
}

int worker_count(const Pools* self) { return self->workers; }

static bool wants_another(const PoolList* list) {
  int64_t started = list->started;
  for (int64_t number = 0; number < started; number++) {
    if (!list->pools[number]->taken) return false;
  }
  return started < list->most;
}

PoolList* pools_for_call(Pools* self) {
  int process = getpid();
  if (self->process == process && !wants_another(self->list)) return self->list;
  lock(&pools_lock);
  if (self->process != process) empty_list(self);
  self->process = process;
  Pool* pool = wants_another(self->list) ? start_pool(self->workers) : NULL;
  if (pool) {
    self->list->pools[self->list->started] = pool;
    self->list->started++;
  }
  unlock(&pools_lock);
  return self->list;
}
