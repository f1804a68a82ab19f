// Which cores the process may use, by the same rules as process/cores.py.
#pragma once

#include "system.h"

// How many cores the process can keep busy. More threads than a container's quota would use it
// up early, and then all stand still.
int core_count(void);

// Finds the allowed cores that are not much slower than the fastest. Returns how many they are,
// or zero if that is all of them.
int find_big_cores(cpu_set_t* big);
