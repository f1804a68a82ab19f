// The TfLiteDelegate, which every host's entry point hands out.
#pragma once

#include "selector.h"
#include "tflite.h"

// Returns null if memory is short. If it is given a `failure`, or its options force a backend that
// is not available, it fails when it is applied.
HostDelegate* new_delegate(const Options* options, const Problem* failure);
// The delegate stays in memory for as long as an interpreter has nodes of it.
void release_delegate(HostDelegate* delegate);

// The options of one of this library's delegates, or null for any other.
const Options* options_of(const HostDelegate* delegate);
// A delegate has either of these, and the other is null.
Selector* selector_of(const HostDelegate* delegate);
const char* failure_of(const HostDelegate* delegate);
