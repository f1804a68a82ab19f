// The native methods of delegate.gpu.Natives. Text crosses as UTF-8 bytes, which JNI's own is not.
#include "../delegate.h"

// The entries of JNI's table of functions that are used.
typedef struct Jni* const* Env;
struct Jni {
  void* before_length[171];
  int (*get_array_length)(Env env, void* array);
  void* before_new[4];
  void* (*new_byte_array)(Env env, int length);
  void* before_get[23];
  void (*get_byte_array_region)(Env env, void* array, int start, int length, char* target);
  void* before_set[7];
  void (*set_byte_array_region)(Env env, void* array, int start, int length, const char* source);
};

enum { MOST_OPTIONS = 16 };

static HostDelegate* delegate_at(int64_t handle) { return (HostDelegate*)(intptr_t)handle; }

// `entries` has each key and each value, with a zero after it. Returns zero if memory is short.
EXPORTED int64_t Java_delegate_gpu_Natives_create(Env env, void* type, void* entries) {
  (void)type;
  int length = (*env)->get_array_length(env, entries);
  char* text = calloc((size_t)length + 1, 1);
  if (!text) return 0;
  (*env)->get_byte_array_region(env, entries, 0, length, text);
  const char* words[2][MOST_OPTIONS];
  size_t count = 0;
  for (char* word = text; word < text + length && count < 2 * MOST_OPTIONS; count++) {
    words[count % 2][count / 2] = word;
    word += strlen(word) + 1;
  }
  Options options = default_options();
  Problem problem;
  bool is_valid = parse_options(&options, words[0], words[1], count / 2, &problem);
  free(text);
  return (intptr_t)new_delegate(&options, is_valid ? NULL : &problem);
}

EXPORTED void Java_delegate_gpu_Natives_delete(Env env, void* type, int64_t handle) {
  (void)env, (void)type;
  release_delegate(delegate_at(handle));
}

EXPORTED int Java_delegate_gpu_Natives_backend(Env env, void* type, int64_t handle) {
  (void)env, (void)type;
  Selector* selector = selector_of(delegate_at(handle));
  return (int)(selector ? backend_in_use(selector) : UNSET);
}

EXPORTED void* Java_delegate_gpu_Natives_report(Env env, void* type, int64_t handle) {
  (void)type;
  char text[REPORT_BYTES];
  Selector* selector = selector_of(delegate_at(handle));
  if (selector) copy_report(selector, text, sizeof text);
  if (!selector) snprintf(text, sizeof text, "%s\n", failure_of(delegate_at(handle)));
  int length = (int)strlen(text);
  void* array = (*env)->new_byte_array(env, length);  // if it fails, it has thrown
  if (array) (*env)->set_byte_array_region(env, array, 0, length, text);
  return array;
}

EXPORTED uint8_t Java_delegate_gpu_Natives_hasFastGpu(Env env, void* type) {
  (void)env, (void)type;
  Options options = default_options();
  Problem unused;
  int position = 0;
  options.backend = AUTO;
  Selector* selector = new_selector(&options, &unused);
  Gpu* gpu = selector ? next_gpu(selector, &position) : NULL;
  bool is_fast = gpu && gpu->info.tier == FAST;
  free_selector(selector);
  return is_fast;
}
