// All that the library takes from the system's C library.
//
// It is declared here, so that one text builds for glibc and for Android with no NDK. Every size
// and number below is the same in both, on x86-64 and on arm64.
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define PRINTF_LIKE(text, first) __attribute__((format(printf, text, first)))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

// <stdlib.h>
void* malloc(size_t size);
void* calloc(size_t count, size_t size);
void* realloc(void* memory, size_t size);
int posix_memalign(void** memory, size_t alignment, size_t size);
void free(void* memory);
char* getenv(const char* name);
long long strtoll(const char* text, char** end, int base);

// <string.h> and <strings.h>
void* memcpy(void* target, const void* source, size_t size);
void* memmove(void* target, const void* source, size_t size);
void* memset(void* target, int byte, size_t size);
int memcmp(const void* a, const void* b, size_t size);
size_t strlen(const char* text);
int strcmp(const char* a, const char* b);
int strcasecmp(const char* a, const char* b);
int strncasecmp(const char* a, const char* b, size_t size);
char* strchr(const char* text, int character);
char* strrchr(const char* text, int character);
char* strstr(const char* text, const char* part);
char* strcasestr(const char* text, const char* part);

// <stdio.h>
int snprintf(char* text, size_t size, const char* format, ...) PRINTF_LIKE(3, 4);
int vsnprintf(char* text, size_t size, const char* format, va_list arguments) PRINTF_LIKE(3, 0);
int rename(const char* old_path, const char* new_path);

// <fcntl.h>, <unistd.h>, <sys/mman.h> and <sys/stat.h>
enum { O_RDONLY = 0, O_WRONLY = 1, O_CREAT = 0100, O_TRUNC = 01000, O_CLOEXEC = 02000000 };
enum { SEEK_SET = 0, SEEK_END = 2, STDOUT_FILENO = 1, STDERR_FILENO = 2 };
enum { PROT_READ = 1, MAP_PRIVATE = 2, MADV_DONTNEED = 4 };
#define MAP_FAILED ((void*)-1)
int open(const char* path, int flags, ...);
int close(int file);
long read(int file, void* memory, size_t size);
long write(int file, const void* memory, size_t size);
long lseek(int file, long offset, int origin);
void* mmap(void* address, size_t size, int protection, int flags, int file, long offset);
int munmap(void* address, size_t size);
int madvise(void* address, size_t size, int advice);
int getpid(void);
int mkdir(const char* path, unsigned mode);
int unlink(const char* path);

// <dirent.h> and <time.h>
typedef struct DIR DIR;
struct dirent {
  uint8_t unused[19];
  char d_name[256];
};
struct timespec {
  int64_t tv_sec, tv_nsec;
};
enum { CLOCK_MONOTONIC = 1 };
DIR* opendir(const char* path);
struct dirent* readdir(DIR* folder);
int closedir(DIR* folder);
int clock_gettime(int clock, struct timespec* time);

// <pthread.h>, <semaphore.h> and <sched.h>
typedef unsigned long pthread_t;
typedef struct {
  uint64_t opaque[4];
} sem_t;
typedef struct {
  uint64_t bits[16];
} cpu_set_t;
int pthread_create(pthread_t* thread, const void* attributes, void* (*run)(void*), void* argument);
int pthread_join(pthread_t thread, void** result);
int sem_init(sem_t* semaphore, int is_shared, unsigned value);
int sem_destroy(sem_t* semaphore);
int sem_wait(sem_t* semaphore);
int sem_post(sem_t* semaphore);
int sched_yield(void);
int sched_getaffinity(int process, size_t size, cpu_set_t* cores);
int sched_setaffinity(int process, size_t size, const cpu_set_t* cores);

// <sys/auxv.h> and <dlfcn.h>
enum { AT_HWCAP = 16, AT_HWCAP2 = 26, RTLD_NOW = 2 };
unsigned long getauxval(unsigned long kind);
void* dlopen(const char* name, int flags);
void* dlsym(void* library, const char* name);
int dlclose(void* library);
