// The helper threads. All who ask for one number of threads share them, and they end with the
// last of those.
#pragma once

#include "runtime_library.h"

// The thread pools of one size. Calls made at the same time each take one, while cores last.
typedef struct Pools Pools;

// Starts no thread yet. Returns null if memory is short.
Pools* share_pools(int threads);
void release_pools(Pools* self);

// How many threads may work on one call.
int worker_count(const Pools* self);

// The list for a call that is about to run, with a pool started if all were taken. If the system
// gives no more threads, the call makes do with fewer.
PoolList* pools_for_call(Pools* self);
