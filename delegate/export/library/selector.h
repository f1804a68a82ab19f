// The devices that one delegate's options allow, and the log of what has become of each.
#pragma once

#include "gpu/gpu.h"

typedef struct Selector Selector;

// Starts a forced backend, and fails if it cannot. DELEGATE_BACKEND replaces UNSET and AUTO.
Selector* new_selector(const Options* options, Problem* problem);
// No program may be left on its GPUs.
void free_selector(Selector* self);

const Options* options_in(const Selector* self);
// Whether the options allow any GPU that the library has kernels for.
bool may_use_gpu(const Selector* self);
// The next GPU to try, which is started now, or null after the last. `position` starts at zero.
Gpu* next_gpu(Selector* self, int* position);

// Logs a line, unless it has been logged already.
void say(Selector* self, const char* format, ...) PRINTF_LIKE(2, 3);
void pass_over(Selector* self, const Gpu* gpu, const char* reason);
// Notes that a partition with so much work runs on a GPU, or else on the CPU.
void note_device(Selector* self, const Gpu* gpu, int64_t work);

// The backend of the partition with the most work, or UNSET if there is none yet.
Backend backend_in_use(Selector* self);
// Copies all the lines that were logged, as far as there is room.
void copy_report(Selector* self, char* text, size_t room);

// A verdict or a time that outlasts a session, and with serialization_dir the process.
bool recall(Selector* self, Entry entry, int64_t* value);
void remember(Selector* self, Entry entry, int64_t value);

enum { REPORT_BYTES = 8192 };
