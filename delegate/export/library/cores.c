#include "cores.h"

// Where /proc and /sys lie. Tests give a folder of their own.
#ifndef SYSTEM_ROOT
#define SYSTEM_ROOT ""
#endif

enum { MOST_CORES = sizeof(cpu_set_t) * 8, LITTLE_PERCENT = 60, LONGEST_PATH = 1024 };

static bool has_core(const cpu_set_t* cores, int core) {
  return cores->bits[core / 64] >> core % 64 & 1;
}

// Reads the start of a file as text, which is empty if the file cannot be read.
static void read_text(const char* folder, const char* name, char* text, size_t room) {
  char path[2 * LONGEST_PATH];
  snprintf(path, sizeof path, SYSTEM_ROOT "%s/%s", folder, name);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  long length = file < 0 ? 0 : read(file, text, room - 1);
  text[length < 0 ? 0 : length] = 0;
  if (file >= 0) close(file);
}

// The first number in a file, and perhaps the second. Each is zero if it is missing or "max".
static int64_t read_number(const char* folder, const char* name, int64_t* second) {
  char text[64], *rest;
  read_text(folder, name, text, sizeof text);
  int64_t first = strtoll(text, &rest, 10);
  if (second) *second = strtoll(rest, NULL, 10);
  return first;
}

// Lowers `most` to the quota of a control group and of those above it, in either version of them.
static int within_quotas(const char* controllers, const char* group, int most) {
  char folder[LONGEST_PATH];
  int mount = snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s", controllers);
  snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s%s", controllers, group);
  for (char* end = folder + strlen(folder); end - folder >= mount; end = strrchr(folder, '/')) {
    *end = 0;
    int64_t period, time = read_number(folder, "cpu.max", &period);
    if (time <= 0 && (time = read_number(folder, "cpu.cfs_quota_us", NULL)) > 0) {
      period = read_number(folder, "cpu.cfs_period_us", NULL);
    }
    if (time > 0 && period > 0 && time / period < most) most = (int)(time / period);
  }
  return most;
}

static bool controls_cpu(const char* controllers) {
  char listed[128];
  snprintf(listed, sizeof listed, ",%s,", controllers);
  return !*controllers || strstr(listed, ",cpu,");
}

int core_count(void) {
  cpu_set_t allowed = {0};
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return MOST_CORES;  // it has even more
  int count = 0;
  for (int core = 0; core < MOST_CORES; core++) count += has_core(&allowed, core);
  char text[4096];  // each line reads NUMBER:CONTROLLERS:GROUP
  read_text("/proc/self", "cgroup", text, sizeof text);
  for (char *line = text, *end; (end = strchr(line, '\n')); line = end + 1) {
    *end = 0;
    char* controllers = strchr(line, ':');
    char* group = controllers ? strchr(++controllers, ':') : NULL;
    if (!group) continue;
    *group++ = 0;
    if (controls_cpu(controllers)) count = within_quotas(controllers, group, count);
  }
  return count > 1 ? count : 1;
}

int find_big_cores(cpu_set_t* big) {
  cpu_set_t allowed = {0};
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return 0;
  int capacities[MOST_CORES] = {0}, fastest = 0, count = 0;
  for (int core = 0; core < MOST_CORES; core++) {
    if (!has_core(&allowed, core)) continue;
    char folder[64];
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d", core);
    capacities[core] = (int)read_number(folder, "cpu_capacity", NULL);
    if (capacities[core] > fastest) fastest = capacities[core];
  }
  *big = (cpu_set_t){0};
  for (int core = 0; core < MOST_CORES; core++) {
    if (has_core(&allowed, core) && capacities[core] * 100 >= fastest * LITTLE_PERCENT) {
      big->bits[core / 64] |= 1ull << core % 64;
      count++;
    }
  }
  return memcmp(big, &allowed, sizeof allowed) ? count : 0;
}
