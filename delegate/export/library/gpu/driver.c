#include "driver.h"

#include "patterns.h"

void classify_device(DeviceInfo* info) {
  const GpuTables* tables = GPU_TABLES;
  if (is_found(TEXT_OF(tables->software), info->name)) info->tier = SOFTWARE;
  if (info->tier == FAST && is_found(TEXT_OF(tables->slow), info->name)) info->tier = SLOW;
  char description[sizeof info->name + sizeof info->driver];
  snprintf(description, sizeof description, "%s %s", info->name, info->driver);
  info->quirks = LISTED(Quirks, tables->quirks);
  while (!is_found(TEXT_OF(info->quirks->pattern), description)) info->quirks++;
}

int rank_device(const DeviceInfo* info, int position, const char* wanted) {
  char* end;
  int64_t number = strtoll(wanted, &end, 10);
  bool is_wanted = !*wanted || (*end ? strcasestr(info->name, wanted) != NULL : number == position);
  return is_wanted ? 2 * (TIER_COUNT - (int)info->tier) + info->is_discrete : 0;
}

const char* find_functions(void* table, const char* names, Finder* find, void* context) {
  for (uint8_t* slot = table; *names; names += strlen(names) + 1, slot += sizeof(void*)) {
    void* address = find(context, names);
    if (!address) return names;
    memcpy(slot, &address, sizeof address);
  }
  return NULL;
}

// The vendor's libraries are in a linker namespace that an app cannot open by itself.
static void* open_library(const char* path) {
  static const char SPHAL[] = "sphal:";
  if (strstr(path, SPHAL) != path) return dlopen(path, RTLD_NOW);
  void* helper = dlopen("libvndksupport.so", RTLD_NOW);
  void* (*load)(const char*, int) = helper ? dlsym(helper, "android_load_sphal_library") : NULL;
  void* library = load ? load(path + strlen(SPHAL), RTLD_NOW) : NULL;
  if (helper && !library) dlclose(helper);
  return library;
}

bool open_driver(const char* variable, Span usual, const char* (*accepts)(void*, void* library),
                 void* context, Problem* problem) {
  const char *named = getenv(variable), *path = "", *missing = NULL;
  if (named && !*named) named = NULL;
  for (int64_t at = 0; at < (named ? 1 : COUNT(Span, usual)); at++) {
    const char* next = named ? named : TEXT_OF(LISTED(Span, usual)[at]);
    void* library = open_library(next);
    if (library || !missing) path = next;
    if (library && !(missing = accepts(context, library))) return true;
  }
  if (missing) return fail(problem, "%s has no %s", path, missing);
  return fail(problem, "%s was not found (%s can name the library)", path, variable);
}
