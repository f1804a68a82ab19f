// The generated runtime library, and the structs that it takes. codegen/native/abi.py has each
// field's meaning.
#pragma once

#include <stdatomic.h>

#include "manifest.h"

#define CACHE_LINE _Alignas(128)

typedef struct {
  Kernel* function;
  uint64_t* table;
  int64_t items, shared;
  uint64_t* counter;
} LinkedStep;

typedef struct {
  LinkedStep* steps;
  int64_t step_count, turns, shared;
  int64_t runs, period, is_alone, alone_ticks, shared_ticks;
} Job;

typedef struct {
  Job* jobs;
  int64_t job_count;
  const int32_t* condition;
  int64_t target;
} LinkedBlock;

typedef struct Pool Pool;

typedef struct {
  CACHE_LINE int64_t cursor;
  CACHE_LINE _Atomic int64_t asleep;
  sem_t* lock;
  Pool* pool;
  int64_t number;
} Worker;

struct Pool {
  CACHE_LINE int64_t worker_count;
  void (*acquire)(sem_t*);
  int (*release)(sem_t*);
  int (*give_way)(void);
  CACHE_LINE Job* job;
  int64_t float_mode;
  _Atomic int64_t serial, is_closing;
  CACHE_LINE int64_t finished;
  CACHE_LINE int64_t inside;
  CACHE_LINE _Atomic int64_t taken;
  Worker workers[];
};

typedef struct {
  _Atomic int64_t started;
  int64_t most;
  Pool* pools[];
} PoolList;

typedef struct {
  const void* external;
  uint64_t* base;
  int64_t offset, nbytes, is_zero_copy, finite;
  void* spare;
} IoBinding;

typedef struct {
  const int32_t *raised, *unless;
} ErrorFlag;

typedef struct {
  uint64_t *word, *base;
  int64_t offset;
} Relocation;

typedef struct {
  IoBinding* inputs;
  int64_t input_count;
  IoBinding* outputs;
  int64_t output_count;
  LinkedBlock* blocks;
  int64_t block_count;
  ErrorFlag* error_flags;
  int64_t error_flag_count;
  Relocation* relocations;
  int64_t relocation_count;
  PoolList* pools;
  int64_t waits_for_pools;
  int64_t (*follow)(void* follower, int64_t ended, int64_t following);
  void* follower;
  void* (*malloc)(size_t size);
  void (*free)(void* memory);
} Call;

enum { NO_MEMORY = 2 };  // one of the reasons for which a call stops short

// Runs a call, and returns whether it stopped short and so copied nothing out.
int64_t run_call(Call* call);
// Serves a pool's jobs until the pool closes.
int64_t help(Worker* worker);
