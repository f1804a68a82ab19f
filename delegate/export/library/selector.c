#include "selector.h"

#include "lock.h"

enum { API_COUNT = 2 };

typedef struct Memo {
  struct Memo* next;
  Digest key;
  int64_t value;
} Memo;

struct Selector {
  Options options;
  bool sees_no_gpu;  // so any driver that starts is a software one
  Lock starting;     // of the next two
  Gpu* gpus[API_COUNT];
  bool is_tried[API_COUNT];
  Lock lock;  // of the rest
  Backend in_use;
  int64_t most_work;
  Memo* memos;
  char report[REPORT_BYTES];
};

static bool is_exported(Backend backend) {
  return (backend == OPENCL || backend == OPENGL) && api_of(backend)->families.nbytes;
}

static bool start_forced(Selector* self, Problem* problem) {
  Backend backend = self->options.backend;
  Problem cause;
  if (!is_forced(backend) || backend == CPU) return true;
  if (!is_exported(backend)) {
    fail(&cause, "the library has no kernels for it");
  } else if ((self->gpus[backend - OPENCL] = open_gpu(backend, &self->options, &cause))) {
    return self->is_tried[backend - OPENCL] = true;
  }
  return fail(problem, "the %s backend is not available: %s", backend_name(backend), cause.text);
}

// A device that was asked for and does not exist is an error, not a reason to fall back.
static bool has_wanted_device(Selector* self, Problem* problem) {
  const char* wanted = self->options.device;
  int position = 0;
  return !*wanted || !strcmp(wanted, "0") || !strcasecmp(wanted, "cpu") ||
         next_gpu(self, &position) || fail(problem, "no device matches '%s'", wanted);
}

Selector* new_selector(const Options* options, Problem* problem) {
  Selector* self = calloc(1, sizeof *self);
  if (!self) return out_of_memory(problem), NULL;
  self->options = *options;
  if (!apply_environment(&self->options, problem)) return free(self), NULL;
  // A driver that has been loaded stays, so first look whether it could be of use.
  self->sees_no_gpu = may_use_gpu(self) && !may_have_gpu();
  if (self->options.backend == AUTO && self->sees_no_gpu) {
    say(self, "not using a GPU: none is in /dev");
    self->options.backend = CPU;
  }
  if (start_forced(self, problem) && has_wanted_device(self, problem)) return self;
  return free_selector(self), NULL;
}

void free_selector(Selector* self) {
  if (!self) return;
  for (int at = 0; at < API_COUNT; at++) close_gpu(self->gpus[at]);
  for (Memo* next; self->memos; self->memos = next) {
    next = self->memos->next;
    free(self->memos);
  }
  free(self);
}

const Options* options_in(const Selector* self) { return &self->options; }

bool may_use_gpu(const Selector* self) {
  return self->options.backend != CPU && (is_exported(OPENCL) || is_exported(OPENGL));
}

static Gpu* started(Selector* self, Backend backend) {
  int at = (int)backend - OPENCL;
  Problem problem;
  lock(&self->starting);
  if (!self->is_tried[at] && is_exported(backend)) {
    self->is_tried[at] = true;
    self->gpus[at] = open_gpu(backend, &self->options, &problem);
    if (!self->gpus[at]) say(self, "not using %s: %s", backend_name(backend), problem.text);
  }
  unlock(&self->starting);
  return self->gpus[at];
}

static void pass_over_slow(Selector* self, const Gpu* gpu, const char* why) {
  Problem reason;
  const char* kind = gpu->info.tier == SLOW ? "slower than its own processor" : "a software driver";
  fail(&reason, "it is %s, and %s", kind, why);
  pass_over(self, gpu, reason.text);
}

// UNSET goes through both APIs for a fast GPU, then for a slow one, and then for a software driver.
Gpu* next_gpu(Selector* self, int* position) {
  Backend asked = self->options.backend;
  if (!may_use_gpu(self)) return NULL;
  if (is_forced(asked)) return (*position)++ ? NULL : started(self, asked);
  while (*position < API_COUNT * (asked == AUTO || self->sees_no_gpu ? 1 : TIER_COUNT)) {
    Tier tier = (Tier)(*position / API_COUNT);
    Gpu* gpu = started(self, (Backend)(OPENCL + (*position)++ % API_COUNT));
    if (!gpu) continue;
    if (self->sees_no_gpu) return gpu;
    if (asked == AUTO && gpu->info.tier != FAST) {
      pass_over_slow(self, gpu, "AUTO never takes such a device");
    }
    if (gpu->info.tier != tier) continue;
    const Gpu* first = started(self, OPENCL);
    if (asked == UNSET && first && first->info.tier > tier) {
      pass_over_slow(self, first, "a faster device comes first");
    }
    return gpu;
  }
  return NULL;
}

void say(Selector* self, const char* format, ...) {
  char line[2 * sizeof(Problem)];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line - 1, format, arguments);
  va_end(arguments);
  char* end = line;
  for (; *end; end++) *end = (uint8_t)*end < ' ' ? ' ' : *end;  // a compiler's log has many lines
  memcpy(end, "\n", 2);
  lock(&self->lock);
  size_t used = strlen(self->report);
  bool is_new = !strstr(self->report, line);
  if (is_new && used + strlen(line) < sizeof self->report) {
    memcpy(self->report + used, line, strlen(line) + 1);
  }
  unlock(&self->lock);
  if (is_new) log_line("%.*s", (int)(end - line), line);
}

void pass_over(Selector* self, const Gpu* gpu, const char* reason) {
  say(self, "not using %s on %s: %s", backend_name(gpu->backend), gpu->info.name, reason);
}

void note_device(Selector* self, const Gpu* gpu, int64_t work) {
  if (gpu && gpu->info.tier != FAST && self->options.backend == UNSET) {
    say(self, "%s is likely to be slower than no delegate; the AUTO backend avoids such devices",
        gpu->info.name);
  }
  lock(&self->lock);
  if (work >= self->most_work) {
    self->most_work = work;
    self->in_use = gpu ? gpu->backend : CPU;
  }
  unlock(&self->lock);
}

Backend backend_in_use(Selector* self) {
  lock(&self->lock);
  Backend backend = self->in_use;
  unlock(&self->lock);
  return backend;
}

void copy_report(Selector* self, char* text, size_t room) {
  lock(&self->lock);
  snprintf(text, room, "%s", self->report);
  unlock(&self->lock);
}

static void add_memo(Selector* self, Digest key, int64_t value) {
  Memo* memo = malloc(sizeof *memo);
  if (!memo) return;
  lock(&self->lock);
  *memo = (Memo){self->memos, key, value};
  self->memos = memo;
  unlock(&self->lock);
}

bool recall(Selector* self, Entry entry, int64_t* value) {
  lock(&self->lock);
  const Memo* memo = self->memos;
  while (memo && memo->key != entry.key) memo = memo->next;
  unlock(&self->lock);
  if (memo) return *value = memo->value, true;
  Bytes stored = read_entry(self->options.serialization_dir, entry);
  bool is_there = stored.nbytes == sizeof *value;
  if (is_there) {
    memcpy(value, stored.data, sizeof *value);
    add_memo(self, entry.key, *value);
  }
  free(stored.data);
  return is_there;
}

void remember(Selector* self, Entry entry, int64_t value) {
  add_memo(self, entry.key, value);
  write_entry(self->options.serialization_dir, entry, &value, sizeof value);
}
