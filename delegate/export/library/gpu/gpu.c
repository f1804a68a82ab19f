#include "gpu.h"

#include "patterns.h"

// Something that the driver has made: a plan's code, or a model's weights.
struct Held {
  Held* next;
  const Model* model;
  int64_t number, users;  // the number is a digest of the source, or a recipe
  void* handle;
};

bool may_have_gpu(void) {
  // An app on Android may not list the folder, and a driver that is named may need no device.
  bool is_named = getenv("DELEGATE_OPENCL_LIBRARY") || getenv("DELEGATE_EGL_LIBRARY");
  DIR* folder = is_named ? NULL : opendir("/dev");
  if (!folder) return true;
  bool is_seen = false;
  for (const struct dirent* each; !is_seen && (each = readdir(folder));) {
    char name[sizeof each->d_name + 1];
    snprintf(name, sizeof name, "%s/", each->d_name);
    is_seen = is_found(TEXT_OF(GPU_TABLES->nodes), name);
  }
  closedir(folder);
  return is_seen;
}

static bool open_zlib(Gpu* self, Problem* problem) {
  if (!(self->zlib = dlopen("libz.so.1", RTLD_NOW))) self->zlib = dlopen("libz.so", RTLD_NOW);
  if (self->zlib) self->uncompress = dlsym(self->zlib, "uncompress");
  return self->uncompress || fail(problem, "libz.so was not found, and the kernels are deflated");
}

void* inflated(const Gpu* self, Span deflated, int64_t nbytes) {
  void* content = allocate_aligned(nbytes);
  unsigned long room = (unsigned long)nbytes, given = (unsigned long)deflated.nbytes;
  if (content && !self->uncompress(content, &room, LISTED(uint8_t, deflated), given))
    return content;
  return free(content), NULL;
}

static bool choose_family(Gpu* self, Problem* problem) {
  const DeviceInfo* info = &self->info;
  EACH(Family, family, self->api->families) {
    if (family->dot_products > info->dot_products || family->bindings > info->bindings ||
        family->half_arithmetic > info->half_arithmetic ||
        !is_found(TEXT_OF(family->pattern), info->name)) {
      continue;
    }
    self->level = family->level;
    return true;
  }
  return fail(problem, "%s has too few storage buffers", info->name);
}

static bool start_driver(void* gpu, Problem* problem) {
  Gpu* self = gpu;
  self->state = self->driver->open(self->api, self->options->device, &self->info, problem);
  return self->state != NULL;
}

static bool stop_driver(void* gpu, Problem* problem) {
  (void)problem;
  Gpu* self = gpu;
  for (Held* each = self->code; each; each = each->next) {
    self->driver->discard(self->state, each->handle);
  }
  self->driver->close(self->state);
  return true;
}

Gpu* open_gpu(Backend backend, const Options* options, Problem* problem) {
  Gpu* self = malloc(sizeof *self);
  if (!self) return out_of_memory(problem), NULL;
  *self = (Gpu){.backend = backend,
                .options = options,
                .api = api_of(backend),
                .driver = backend == OPENCL ? &OPENCL_DRIVER : &OPENGL_DRIVER};
  if (!start_worker(&self->worker, self->driver->needs_own_thread, problem))
    return free(self), NULL;
  if (!perform(&self->worker, start_driver, self, problem) || !open_zlib(self, problem) ||
      !choose_family(self, problem)) {
    return close_gpu(self), NULL;
  }
  digest_bytes(&self->identity, self->info.name, strlen(self->info.name));
  digest_bytes(&self->identity, self->info.driver, strlen(self->info.driver));
  return self;
}

void close_gpu(Gpu* self) {
  if (!self) return;
  Problem unused;
  if (self->state) perform(&self->worker, stop_driver, self, &unused);
  stop_worker(&self->worker);
  for (Held* next; self->code; self->code = next) {
    next = self->code->next;
    free(self->code);
  }
  if (self->zlib) dlclose(self->zlib);
  free(self);
}

Entry entry_for(const Gpu* self, const Options* options, const Plan* plan, const char* kind) {
  Entry entry = {options->model_token, self ? self->identity : 0};
  digest_number(&entry.slot, plan->slot);
  digest_bytes(&entry.slot, kind, strlen(kind));
  digest_number(&entry.key, plan->source_digest);
  digest_number(&entry.key, (int64_t)entry.slot);
  return entry;
}

static void* held(Held* list, const Model* model, int64_t number) {
  while (list && (list->model != model || list->number != number)) list = list->next;
  if (list) list->users++;
  return list ? list->handle : NULL;
}

static void* compile_plan(Gpu* self, const Plan* plan, Problem* problem) {
  const Span* spans = LISTED(Span, self->api->texts);
  char* archive = inflated(self, self->api->archive, self->api->archive_bytes);
  char** texts = malloc((size_t)(COUNT(int, plan->functions) + 1) * sizeof *texts);
  void* code = NULL;
  if (archive && texts) {
    char** text = texts;
    *text++ = archive + spans[plan->prelude].offset;
    EACH(int, number, plan->functions)* text++ = archive + spans[*number].offset;
    code = self->driver->compile(self->state, plan, texts, problem);
  } else {
    out_of_memory(problem);
  }
  free(archive);
  free(texts);
  return code;
}

// A driver may change and keep its versions, and then refuses what it has saved.
static void* restore_or_compile(Gpu* self, const Plan* plan, Problem* problem) {
  const char* folder = self->options->serialization_dir;
  Entry entry = entry_for(self, self->options, plan, "code");
  Bytes saved = read_entry(folder, entry);
  void* code = saved.data ? self->driver->restore(self->state, plan, saved) : NULL;
  free(saved.data);
  if (code || !(code = compile_plan(self, plan, problem)) || !*folder) return code;
  saved = self->driver->save(self->state, code);
  write_entry(folder, entry, saved.data, saved.nbytes);
  free(saved.data);
  return code;
}

void* code_for(Gpu* self, const Plan* plan, Problem* problem) {
  void* code = held(self->code, NULL, plan->source_digest);
  if (code) return code;
  Held* fresh = malloc(sizeof *fresh);
  if (!fresh) return out_of_memory(problem), NULL;
  if (!(code = restore_or_compile(self, plan, problem))) return free(fresh), NULL;
  *fresh = (Held){self->code, NULL, plan->source_digest, 1, code};
  self->code = fresh;
  return code;
}

bool upload(Gpu* self, const ModelData* data, int64_t recipe, Binding target, Problem* problem) {
  uint8_t* packed = allocate_aligned(target.nbytes);
  if (!packed || !pack_into(data, recipe, packed)) return free(packed), out_of_memory(problem);
  int64_t nbytes = packed_size(data->model, recipe);
  memset(packed + nbytes, 0, (size_t)(target.nbytes - nbytes));
  bool is_done = self->driver->write(self->state, target, packed, problem) &&
                 self->driver->finish(self->state, problem);
  free(packed);
  return is_done;
}

void* share_upload(Gpu* self, const ModelData* data, int64_t recipe, Problem* problem) {
  Binding whole = {held(self->weights, data->model, recipe), 0, packed_size(data->model, recipe)};
  if (whole.buffer) return whole.buffer;
  Held* fresh = malloc(sizeof *fresh);
  if (!fresh) return out_of_memory(problem), NULL;
  whole.buffer = self->driver->allocate(self->state, whole.nbytes, problem);
  if (!whole.buffer) return free(fresh), NULL;
  *fresh = (Held){self->weights, data->model, recipe, 1, whole.buffer};
  self->weights = fresh;
  if (upload(self, data, recipe, whole, problem)) return whole.buffer;
  return release_upload(self, whole.buffer), NULL;
}

void release_upload(Gpu* self, void* buffer) {
  Held** link = &self->weights;
  while ((*link)->handle != buffer) link = &(*link)->next;
  Held* found = *link;
  if (--found->users) return;
  *link = found->next;
  self->driver->release(self->state, buffer);
  free(found);
}
