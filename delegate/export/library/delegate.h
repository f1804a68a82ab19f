// The TfLiteDelegate, which every host's entry point hands out.
#pragma once

#include "options.h"
#include "tflite.h"

// Returns null if memory is short. A delegate with a `failure` fails with it when it is applied.
HostDelegate* new_delegate(const Options* options, const Problem* failure);
// The delegate stays in memory for as long as an interpreter has nodes of it.
void release_delegate(HostDelegate* delegate);

// The options of one of this library's delegates, or null for any other.
const Options* options_of(const HostDelegate* delegate);
