// runner LIBRARY MODEL INPUTS BACKEND SECONDS: runs a model on one backend of a standalone library.
//
// It prints each output's bytes in hex, and then the time of each of some more calls. The library's
// own lines, which name the device, go to stderr.
#include "clock.h"
#include "system.h"

enum {
  FAILED = 1,
  UNAVAILABLE = 3,
  ALL_CORES = 1024,
  MOST_TIMED = 99,
  TIMED_NANOSECONDS = 300000000
};

unsigned alarm(unsigned seconds);
char* dlerror(void);

typedef void* Handle;

// clang-format off
#define FUNCTIONS(F)                                                                               \
  F(Handle, tflite_plugin_create_delegate, const char* const*, char* const*, size_t, void*)        \
  F(void, tflite_plugin_destroy_delegate, Handle)                                                  \
  F(Handle, TfLiteModelCreateFromFile, const char*)                                                \
  F(Handle, TfLiteInterpreterOptionsCreate, void)                                                  \
  F(void, TfLiteInterpreterOptionsSetNumThreads, Handle, int32_t)                                  \
  F(void, TfLiteInterpreterOptionsAddDelegate, Handle, Handle)                                     \
  F(Handle, TfLiteInterpreterCreate, Handle, Handle)                                               \
  F(int, TfLiteInterpreterAllocateTensors, Handle)                                                 \
  F(int32_t, TfLiteInterpreterGetInputTensorCount, Handle)                                         \
  F(int32_t, TfLiteInterpreterGetOutputTensorCount, Handle)                                        \
  F(Handle, TfLiteInterpreterGetInputTensor, Handle, int32_t)                                      \
  F(Handle, TfLiteInterpreterGetOutputTensor, Handle, int32_t)                                     \
  F(int, TfLiteInterpreterInvoke, Handle)                                                          \
  F(void, TfLiteInterpreterDelete, Handle)                                                         \
  F(size_t, TfLiteTensorByteSize, Handle)                                                          \
  F(uint8_t*, TfLiteTensorData, Handle)
// clang-format on

#define DECLARE(Result, name, ...) static Result (*name)(__VA_ARGS__);
#define FIND(Result, name, ...) &&(name = dlsym(library, #name))
FUNCTIONS(DECLARE)

static bool print(const char* text) {
  for (long done; *text; text += done) {
    if ((done = write(STDOUT_FILENO, text, strlen(text))) <= 0) return false;
  }
  return true;
}

static int complain(const char* problem) {
  print("runner: ");
  print(problem ? problem : "it failed");
  print("\n");
  return FAILED;
}

static bool read_inputs(Handle interpreter, int file) {
  for (int32_t at = 0; at < TfLiteInterpreterGetInputTensorCount(interpreter); at++) {
    Handle tensor = TfLiteInterpreterGetInputTensor(interpreter, at);
    size_t nbytes = TfLiteTensorByteSize(tensor);
    if (nbytes && read(file, TfLiteTensorData(tensor), nbytes) != (long)nbytes) return false;
  }
  return true;
}

static bool print_outputs(Handle interpreter) {
  for (int32_t at = 0; at < TfLiteInterpreterGetOutputTensorCount(interpreter); at++) {
    Handle tensor = TfLiteInterpreterGetOutputTensor(interpreter, at);
    size_t nbytes = TfLiteTensorByteSize(tensor);
    const uint8_t* data = TfLiteTensorData(tensor);
    char* text = calloc(2 * nbytes + 1, 1);
    for (size_t digit = 0; text && digit < 2 * nbytes; digit++) {
      text[digit] = "0123456789abcdef"[data[digit / 2] >> (digit % 2 ? 0 : 4) & 15];
    }
    bool is_printed = text && print("\noutput ") && print(text) && print("\n");
    free(text);
    if (!is_printed) return false;
  }
  return true;
}

static bool print_times(Handle interpreter) {
  int64_t total = 0;
  for (int count = 0; count < MOST_TIMED && total < TIMED_NANOSECONDS; count++) {
    int64_t start = now();
    if (TfLiteInterpreterInvoke(interpreter)) return false;
    int64_t time = now() - start;
    char line[64];
    snprintf(line, sizeof line, "nanoseconds %lld\n", (long long)time);
    if (!print(line)) return false;
    total += time;
  }
  return true;
}

static int main_of_runner(int count, char** words) {
  if (count != 6) return complain("it takes LIBRARY MODEL INPUTS BACKEND SECONDS");
  alarm((unsigned)strtoll(words[5], NULL, 10));
  void* library = dlopen(words[1], RTLD_NOW);
  if (!(library FUNCTIONS(FIND))) return complain(dlerror());
  Handle delegate = tflite_plugin_create_delegate((const char*[]){"backend"}, words + 4, 1, NULL);
  if (!delegate) return UNAVAILABLE;
  Handle model = TfLiteModelCreateFromFile(words[2]), options = TfLiteInterpreterOptionsCreate();
  if (!model || !options) return FAILED;
  TfLiteInterpreterOptionsSetNumThreads(options, ALL_CORES);
  TfLiteInterpreterOptionsAddDelegate(options, delegate);
  Handle interpreter = TfLiteInterpreterCreate(model, options);
  if (!interpreter || TfLiteInterpreterAllocateTensors(interpreter)) return FAILED;
  if (!read_inputs(interpreter, open(words[3], O_RDONLY))) return complain("the inputs are short");
  if (TfLiteInterpreterInvoke(interpreter)) return FAILED;
  if (!print_outputs(interpreter) || !print_times(interpreter)) return FAILED;
  TfLiteInterpreterDelete(interpreter);
  tflite_plugin_destroy_delegate(delegate);
  return 0;
}

// The rest is what a C library's start-up object would bring. `stack` has the count of the words.
#ifdef __ANDROID__
void __libc_init(long* stack, void* unused, int (*main)(int, char**), void* constructors);

__attribute__((used)) static void enter(long* stack, void* at_exit) {
  static void* no_constructors[6];
  (void)at_exit;
  __libc_init(stack, NULL, main_of_runner, no_constructors);
}
#else
void __libc_start_main(int (*main)(int, char**), int count, void* words, void* init, void* fini,
                       void* at_exit, void* stack_end);

__attribute__((used)) static void enter(long* stack, void* at_exit) {
  __libc_start_main(main_of_runner, (int)*stack, stack + 1, NULL, NULL, at_exit, stack);
}
#endif

#ifdef __aarch64__
__asm__(".globl _start\n_start: mov x1, x0\n mov x0, sp\n mov x29, #0\n mov x30, #0\n b enter");
#else
__asm__(".globl _start\n_start: mov %rsp, %rdi\n mov %rdx, %rsi\n and $-16, %rsp\n call enter");
#endif
