// Linked into the tests' libraries with --wrap: counts the library's allocations, and fails one.
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

#define EXPORTED __attribute__((visibility("default")))

void* __real_malloc(size_t size);
void* __real_calloc(size_t count, size_t size);
int __real_posix_memalign(void** memory, size_t alignment, size_t size);
void __real_free(void* memory);
int __real_pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*),
                          void* argument);

static atomic_long until_failure = -1, live;

// Fails the request after so many more. Returns whether the failure asked for earlier has come.
EXPORTED int fail_after(long count) { return atomic_exchange(&until_failure, count) < 0; }

EXPORTED long live_allocations(void) { return live; }

static int fails(void) { return until_failure >= 0 && until_failure-- == 0; }

static void* counted(void* memory) {
  live += memory != NULL;
  return memory;
}

void* __wrap_malloc(size_t size) { return fails() ? NULL : counted(__real_malloc(size)); }

void* __wrap_calloc(size_t count, size_t size) {
  return fails() ? NULL : counted(__real_calloc(count, size));
}

int __wrap_posix_memalign(void** memory, size_t alignment, size_t size) {
  int error = fails() ? ENOMEM : __real_posix_memalign(memory, alignment, size);
  live += !error;
  return error;
}

void __wrap_free(void* memory) {
  live -= memory != NULL;
  __real_free(memory);
}

int __wrap_pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*),
                          void* argument) {
  return fails() ? EAGAIN : __real_pthread_create(thread, attributes, run, argument);
}
