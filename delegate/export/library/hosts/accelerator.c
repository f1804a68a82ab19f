// The table that LiteRT's CompiledModel looks for in libLiteRtGpuAccelerator.so.
#include "../delegate.h"

enum { KNOWN_MAJOR = 1, GPU = 2 };
typedef enum { SUCCEEDED = 0, OUT_OF_MEMORY = 2, RUNTIME_FAILURE = 3 } LiteRtStatus;

typedef struct {
  uint16_t nbytes, major, minor, reserved;
} AbiHeader;

typedef struct {
  AbiHeader header;
  void* unused[17];
  LiteRtStatus (*wrap_delegate)(HostDelegate* delegate, void (*deleter)(HostDelegate*),
                                void** wrapper);
} RuntimeContext;

typedef struct {
  int major, minor, patch;
} Version;

typedef struct {
  AbiHeader header;
  LiteRtStatus (*get_name)(void* self, const char** name);
  LiteRtStatus (*get_version)(void* self, Version* version);
  LiteRtStatus (*get_hardware)(void* self, int* hardware);
  LiteRtStatus (*compiles_by_itself)(void* self, bool* answer);
  LiteRtStatus (*create_delegate)(const RuntimeContext* runtime, void* environment, void* self,
                                  void* options, void** wrapper);
  void *metrics[2], *buffer_handlers[17];
} Accelerator;

static LiteRtStatus get_name(void* self, const char** name) {
  (void)self;
  *name = "delegate";
  return SUCCEEDED;
}

static LiteRtStatus get_version(void* self, Version* version) {
  (void)self;
  *version = (Version){KNOWN_MAJOR, 0, 0};
  return SUCCEEDED;
}

static LiteRtStatus get_hardware(void* self, int* hardware) {
  (void)self;
  *hardware = GPU;
  return SUCCEEDED;
}

static LiteRtStatus compiles_by_itself(void* self, bool* answer) {
  (void)self;
  *answer = true;
  return SUCCEEDED;
}

static LiteRtStatus create_delegate(const RuntimeContext* runtime, void* environment, void* self,
                                    void* settings, void** wrapper) {
  (void)environment;
  (void)self;
  (void)settings;
  if (runtime->header.major != KNOWN_MAJOR || runtime->header.nbytes < sizeof *runtime) {
    log_line("taking no nodes, as this LiteRT has version %d of its accelerator interface",
             runtime->header.major);
    return RUNTIME_FAILURE;
  }
  Options options = default_options();
  HostDelegate* delegate = new_delegate(&options, NULL);
  if (!delegate) return OUT_OF_MEMORY;
  LiteRtStatus status = runtime->wrap_delegate(delegate, release_delegate, wrapper);
  if (status != SUCCEEDED) release_delegate(delegate);
  return status;
}

EXPORTED const Accelerator LiteRtAcceleratorImpl = {
    .header = {sizeof(Accelerator), KNOWN_MAJOR, 0, 0},
    .get_name = get_name,
    .get_version = get_version,
    .get_hardware = get_hardware,
    .compiles_by_itself = compiles_by_itself,
    .create_delegate = create_delegate,
};
