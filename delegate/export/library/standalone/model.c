#include "model.h"

#include "../digest.h"
#include "../identity.h"
#include "../levels.h"

typedef void Report(void* user_data, const char* format, va_list arguments);

static const Model* identify_file(const uint8_t* file, size_t nbytes, Problem* problem) {
  Digest digest = 0;
  EACH(Model, model, MANIFEST->models) {
    if (!file || (size_t)model->file_bytes != nbytes) continue;
    if (!digest) digest_bytes(&digest, file, nbytes);
    if (digest == (Digest)model->file_digest) return model;
  }
  refuse_model(problem, "this is another model, or it has been changed");
  return NULL;
}

static ModelFile* new_model(const uint8_t* file, size_t nbytes, Reporter reporter,
                            Problem* problem) {
  int64_t level;
  const Model* model = choose_level(&level, problem) ? identify_file(file, nbytes, problem) : NULL;
  if (!model) return NULL;
  size_t count = (size_t)COUNT(Source, model->sources);
  ModelFile* self = malloc(sizeof *self + count * sizeof(uint8_t*));
  if (!self) return out_of_memory(problem), NULL;
  *self = (ModelFile){{model, (const uint8_t**)(self + 1)}, file, false, level, reporter, 1};
  for (size_t at = 0; at < count; at++) {
    self->data.sources[at] = file + LISTED(Source, model->sources)[at].file_offset;
  }
  return self;
}

static ModelFile* map_model(const char* path, Reporter reporter, Problem* problem) {
  int file = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (file < 0) return fail(problem, "cannot open '%s'", path ? path : ""), NULL;
  long nbytes = lseek(file, 0, SEEK_END);
  void* bytes =
      nbytes > 0 ? mmap(NULL, (size_t)nbytes, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
  close(file);
  if (bytes == MAP_FAILED) return fail(problem, "cannot read '%s', or it is empty", path), NULL;
  ModelFile* self = new_model(bytes, (size_t)nbytes, reporter, problem);
  if (!self) return munmap(bytes, (size_t)nbytes), NULL;
  self->is_mapped = true;
  return self;
}

void release_model(ModelFile* self) {
  if (!self || --self->users) return;
  if (self->is_mapped) munmap((void*)(uintptr_t)self->file, (size_t)self->data.model->file_bytes);
  free(self);
}

// A failure costs only memory.
void forget_pages(const ModelFile* self) {
  size_t nbytes = (size_t)self->data.model->file_bytes;
  if (self->is_mapped) madvise((void*)(uintptr_t)self->file, nbytes, MADV_DONTNEED);
}

EXPORTED ModelFile* TfLiteModelCreateWithErrorReporter(const void* file, size_t nbytes,
                                                       Report* report, void* user_data) {
  Reporter reporter = {report, user_data};
  Problem problem;
  ModelFile* self = new_model(file, nbytes, reporter, &problem);
  if (!self) report_problem(&reporter, &problem);
  return self;
}

EXPORTED ModelFile* TfLiteModelCreateFromFileWithErrorReporter(const char* path, Report* report,
                                                               void* user_data) {
  Reporter reporter = {report, user_data};
  Problem problem;
  ModelFile* self = map_model(path, reporter, &problem);
  if (!self) report_problem(&reporter, &problem);
  return self;
}

EXPORTED ModelFile* TfLiteModelCreate(const void* file, size_t nbytes) {
  return TfLiteModelCreateWithErrorReporter(file, nbytes, NULL, NULL);
}

EXPORTED ModelFile* TfLiteModelCreateFromFile(const char* path) {
  return TfLiteModelCreateFromFileWithErrorReporter(path, NULL, NULL);
}

EXPORTED void TfLiteModelDelete(ModelFile* self) { release_model(self); }

// The release of TFLite whose C API this is.
EXPORTED const char* TfLiteVersion(void) { return "2.17.0"; }

EXPORTED const char* TfLiteExtensionApisVersion(void) { return TfLiteVersion(); }

EXPORTED int TfLiteSchemaVersion(void) { return 3; }
