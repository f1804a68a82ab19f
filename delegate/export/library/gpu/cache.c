#include "cache.h"

#include "../options.h"

enum { FORMAT = 1, PATH_BYTES = sizeof((Options*)0)->serialization_dir + 96 };
enum { PRIVATE_FILE = 0600, PRIVATE_FOLDER = 0700 };

// A file has the content, and then this.
static Digest checksum(Entry entry, const void* content, int64_t nbytes) {
  digest_number(&entry.key, FORMAT);
  digest_bytes(&entry.key, content, (size_t)nbytes);
  return entry.key;
}

static void name_file(char* path, const char* folder, Entry entry) {
  snprintf(path, PATH_BYTES, "%s/delegate-%016llx.bin", folder, (unsigned long long)entry.slot);
}

static bool read_all(int file, uint8_t* data, int64_t nbytes) {
  for (long done; nbytes; data += done, nbytes -= done) {
    if ((done = read(file, data, (size_t)nbytes)) <= 0) return false;
  }
  return true;
}

static bool write_all(int file, const void* content, int64_t nbytes) {
  const uint8_t* data = content;
  for (long done; nbytes; data += done, nbytes -= done) {
    if ((done = write(file, data, (size_t)nbytes)) <= 0) return false;
  }
  return true;
}

Bytes read_entry(const char* folder, Entry entry) {
  char path[PATH_BYTES];
  name_file(path, folder, entry);
  int file = *folder ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (file < 0) return (Bytes){0};
  Digest stored;
  int64_t nbytes = lseek(file, 0, SEEK_END) - (int64_t)sizeof stored;
  uint8_t* data = nbytes > 0 && nbytes < INT32_MAX ? malloc((size_t)nbytes) : NULL;
  bool is_whole = data && !lseek(file, 0, SEEK_SET) && read_all(file, data, nbytes) &&
                  read_all(file, (uint8_t*)&stored, sizeof stored) &&
                  stored == checksum(entry, data, nbytes);
  close(file);
  return is_whole ? (Bytes){data, nbytes} : (free(data), (Bytes){0});
}

static void make_folders_for(char* path) {
  for (char* slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = 0;
    mkdir(path, PRIVATE_FOLDER);
  }
}

// The file appears whole or not at all. Two writers of one slot may spoil it, as damage would.
void write_entry(const char* folder, Entry entry, const void* content, int64_t nbytes) {
  if (!*folder || !nbytes) return;
  char path[PATH_BYTES], partial[PATH_BYTES + 16];
  name_file(path, folder, entry);
  snprintf(partial, sizeof partial, "%s.partial", path);
  make_folders_for(path);
  int file = open(partial, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, PRIVATE_FILE);
  if (file < 0) return;
  Digest sum = checksum(entry, content, nbytes);
  bool is_written = write_all(file, content, nbytes) && write_all(file, &sum, sizeof sum);
  if (close(file) || !is_written || rename(partial, path)) unlink(partial);
}
