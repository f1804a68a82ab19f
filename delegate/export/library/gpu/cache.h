// The files in serialization_dir: compiled programs and verdicts. Nothing here can fail, as an
// entry that is missing, stale or damaged is simply made again.
#pragma once

#include "../digest.h"
#include "driver.h"

// An entry's slot names its file, and its key covers all that the content depends on. So a new
// driver or new weights replace an entry, and the folder does not grow.
typedef struct {
  Digest slot, key;
} Entry;

// With an empty folder's name, each does nothing.
Bytes read_entry(const char* folder, Entry entry);
void write_entry(const char* folder, Entry entry, const void* content, int64_t nbytes);
