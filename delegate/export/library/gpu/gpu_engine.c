// Runs a program on a GPU. The outputs wait in memory of ours until the call is known to be good.
#include "../program.h"
#include "gpu.h"

enum { HEADROOM = 4 };  // a buffer that has to grow takes one part in this many more
enum { POISON_BYTES = 1 << 20 };

typedef struct {
  void* handle;
  int64_t nbytes;
  bool is_shared, is_constant;
} GpuBuffer;

typedef struct {
  Program* program;
  const Executable* executable;
  Gpu* gpu;
  void* code;
  bool has_constants;
  GpuBuffer* buffers;
  Launch launch;  // with room for any step's bindings and arguments
  int32_t* status;
  Bytes* copies;  // of each output
  Outcome outcome;
} Loaded;

static int64_t input_count(const Loaded* self) {
  return COUNT(Place, self->executable->inputs) - 1;
}

static int64_t output_count(const Loaded* self) {
  return COUNT(Place, self->executable->outputs) - 1;
}

static Binding binding_of(const Loaded* self, Span places, int64_t at) {
  const Place* place = ROWS(Place, self->executable, places) + at;
  const Sizing* sizing = &self->program->sizing;
  return (Binding){self->buffers[place->buffer].handle, size_at(sizing, place->offset),
                   size_at(sizing, place->nbytes)};
}

static Binding status_of(const Loaded* self) {
  return binding_of(self, self->executable->outputs, output_count(self));
}

static bool is_of_type(const Loaded* self, Span tensors, int64_t at, const char* name) {
  return has_dtype(self->executable, ROWS(TensorInfo, self->executable, tensors) + at, name);
}

static bool fit_buffer(Loaded* self, GpuBuffer* buffer, int64_t nbytes, Problem* problem) {
  const Gpu* gpu = self->gpu;
  if (nbytes <= buffer->nbytes) return true;
  if (buffer->handle) {
    gpu->driver->release(gpu->state, buffer->handle);  // first, so that the two never meet
    int64_t roomy = nbytes + nbytes / HEADROOM;
    nbytes = roomy < GPU_TABLES->buffer_bytes ? roomy : GPU_TABLES->buffer_bytes;
  }
  buffer->handle = gpu->driver->allocate(gpu->state, nbytes, problem);
  buffer->nbytes = buffer->handle ? nbytes : 0;
  return buffer->handle != NULL;
}

static bool upload_constants(Loaded* self, Problem* problem) {
  const Executable* executable = self->executable;
  const ModelData* data = self->program->data;
  const int64_t* recipe = LISTED(int64_t, self->program->plan->recipes);
  FOR_EACH(Constant, constant, executable, executable->constants) {
    Place place = constant->place;
    GpuBuffer* buffer = &self->buffers[place.buffer];
    Binding target = {buffer->handle, place.offset, place.nbytes};
    buffer->is_constant = true;
    if (buffer->is_shared && !buffer->handle) {
      if (!(buffer->handle = share_upload(self->gpu, data, *recipe, problem))) return false;
    } else if (!buffer->is_shared && !upload(self->gpu, data, *recipe, target, problem)) {
      return false;
    }
    recipe++;
  }
  return self->has_constants = true;
}

static bool load_on_gpu(void* loaded, Problem* problem) {
  Loaded* self = loaded;
  const Executable* executable = self->executable;
  const Plan* plan = self->program->plan;
  if (plan->functions.nbytes && !self->code && !(self->code = code_for(self->gpu, plan, problem))) {
    return false;
  }
  GpuBuffer* buffer = self->buffers;
  FOR_EACH(Buffer, wanted, executable, executable->buffers) {
    int64_t nbytes = size_at(&self->program->sizing, wanted->nbytes);
    buffer->is_shared = wanted->digest.nbytes > 0;
    if (!buffer->is_shared && !fit_buffer(self, buffer, nbytes, problem)) return false;
    buffer++;
  }
  return self->has_constants || upload_constants(self, problem);
}

static bool release_buffers(void* loaded, Problem* problem) {
  (void)problem;
  Loaded* self = loaded;
  for (int64_t at = 0; at < COUNT(Buffer, self->executable->buffers); at++) {
    GpuBuffer* buffer = &self->buffers[at];
    if (buffer->handle && buffer->is_shared) release_upload(self->gpu, buffer->handle);
    if (buffer->handle && !buffer->is_shared) {
      self->gpu->driver->release(self->gpu->state, buffer->handle);
    }
  }
  return true;
}

static void unload(Program* program) {
  Loaded* self = program->loaded;
  Problem unused;
  if (self->buffers) perform(&self->gpu->worker, release_buffers, self, &unused);
  for (int64_t at = 0; self->copies && at < output_count(self); at++) {
    free(self->copies[at].data);
  }
  free(self->buffers);
  free(self->launch.bindings);
  free(self->launch.arguments);
  free(self->status);
  free(self->copies);
  free(self);
  program->loaded = NULL;
}

static bool open_loaded(Program* program) {
  const Executable* executable = program->sizing.executable;
  Loaded* self = program->loaded = malloc(sizeof *self);
  if (!self) return false;
  *self = (Loaded){.program = program, .executable = executable, .gpu = program->device};
  int64_t most = 1;
  FOR_EACH(Step, step, executable, executable->steps) {
    int64_t count = COUNT(Place, step->places) + COUNT(int64_t, step->arguments);
    if (count > most) most = count;
  }
  self->buffers = calloc((size_t)COUNT(Buffer, executable->buffers), sizeof(GpuBuffer));
  self->launch.bindings = calloc((size_t)most, sizeof(Binding));
  self->launch.arguments = calloc((size_t)most, sizeof(int32_t));
  self->copies = calloc((size_t)output_count(self) + 1, sizeof(Bytes));
  self->status = self->buffers ? calloc((size_t)status_of(self).nbytes + 1, 1) : NULL;
  if (self->status && self->launch.bindings && self->launch.arguments && self->copies) return true;
  return unload(program), false;
}

static bool load(Program* program, Problem* problem) {
  if (!program->loaded && !open_loaded(program)) return out_of_memory(problem);
  return perform(&((Gpu*)program->device)->worker, load_on_gpu, program->loaded, problem);
}

static bool reserve(Bytes* copy, int64_t nbytes, Problem* problem) {
  if (nbytes <= copy->nbytes) return true;
  free(copy->data);
  copy->data = malloc((size_t)nbytes);
  copy->nbytes = copy->data ? nbytes : 0;
  return copy->data || out_of_memory(problem);
}

static bool write_inputs(Loaded* self, Problem* problem) {
  const Gpu* gpu = self->gpu;
  for (int64_t at = 0; at < input_count(self); at++) {
    Binding target = binding_of(self, self->executable->inputs, at);
    const void* source = self->program->inputs[at].data;
    if (!target.nbytes) continue;
    if (!gpu->driver->write(gpu->state, target, source, problem)) return false;
  }
  Binding status = status_of(self);
  memset(self->status, 0, (size_t)status.nbytes);
  return !status.nbytes || gpu->driver->write(gpu->state, status, self->status, problem);
}

// `turn` is NONE, or else takes the place of the step's first argument.
static bool launch_step(Loaded* self, int64_t number, int64_t turn, Problem* problem) {
  const Step* step = ROWS(Step, self->executable, self->executable->steps) + number;
  const Sizing* sizing = &self->program->sizing;
  Launch* launch = &self->launch;
  int64_t threads = size_at(sizing, step->threads);
  if (threads <= 0) return true;
  launch->function = step->function;
  launch->group_size = step->group_size;
  launch->groups = (threads - 1) / step->group_size + 1;
  launch->effort = size_at(sizing, step->effort);
  launch->binding_count = COUNT(Place, step->places);
  for (int64_t at = 0; at < launch->binding_count; at++) {
    launch->bindings[at] = binding_of(self, step->places, at);
  }
  launch->argument_count = 0;
  FOR_EACH(int64_t, argument, self->executable, step->arguments) {
    launch->arguments[launch->argument_count++] = (int32_t)size_at(sizing, *argument);
  }
  if (turn != NONE) launch->arguments[0] = (int32_t)turn;
  return self->gpu->driver->launch(self->gpu->state, self->code, launch, problem);
}

static bool counts_turns(const Executable* executable, const Repeat* repeat, int64_t step) {
  FOR_EACH(int64_t, counting, executable, repeat->counting) {
    if (*counting == step) return true;
  }
  return false;
}

static bool launch_steps(Loaded* self, int64_t first, int64_t last, Problem* problem) {
  for (int64_t end = last; first < last; first = end, end = last) {
    const Repeat* repeat = repeat_at(self->executable, first, &end);
    int64_t turns = repeat ? size_at(&self->program->sizing, repeat->turns) : 1;
    for (int64_t turn = 0; turn < turns; turn++) {
      for (int64_t step = first; step < end; step++) {
        bool counts = repeat && counts_turns(self->executable, repeat, step);
        if (!launch_step(self, step, counts ? turn : NONE, problem)) return false;
      }
    }
  }
  return true;
}

// Waits for the GPU, and notes what its status words say.
static bool read_status(Loaded* self, Problem* problem) {
  const Gpu* gpu = self->gpu;
  Binding status = status_of(self);
  if (status.nbytes && !gpu->driver->read(gpu->state, status, self->status, problem)) return false;
  if (!gpu->driver->finish(gpu->state, problem)) return false;
  self->outcome = outcome_of(self->program, self->status, problem);
  return true;
}

static bool read_outputs(Loaded* self, Problem* problem) {
  for (int64_t at = 0; at < output_count(self); at++) {
    Binding source = binding_of(self, self->executable->outputs, at);
    Bytes* copy = &self->copies[at];
    if (source.nbytes &&
        !(reserve(copy, source.nbytes, problem) &&
          self->gpu->driver->read(self->gpu->state, source, copy->data, problem))) {
      return false;
    }
  }
  return true;
}

static bool follow_blocks(Loaded* self, Problem* problem) {
  const Block* blocks = ROWS(Block, self->executable, self->executable->blocks);
  bool stops = self->program->is_refused;
  for (int64_t at = 0, next; !stops && at < COUNT(Block, self->executable->blocks); at = next) {
    if (!launch_steps(self, at ? blocks[at - 1].end : 0, blocks[at].end, problem)) return false;
    next = blocks[at].target;
    if (blocks[at].condition != NONE) {
      if (!read_status(self, problem)) return false;
      if (self->outcome != ANSWERED) return true;  // the loop might never end
      if (self->status[blocks[at].condition]) next = at + 1;
    }
    stops = follow_block(self->program, at, next);
  }
  return (stops || read_outputs(self, problem)) && read_status(self, problem);
}

// New memory may have an earlier, right answer in it, which would excuse a kernel that never ran.
static bool poison_buffers(Loaded* self, Problem* problem) {
  const Gpu* gpu = self->gpu;
  void* poison = malloc(POISON_BYTES);
  if (!poison) return out_of_memory(problem);
  memset(poison, 0xFF, POISON_BYTES);
  bool is_written = true;
  for (int64_t at = 0; at < COUNT(Buffer, self->executable->buffers); at++) {
    const GpuBuffer* buffer = &self->buffers[at];
    for (int64_t done = 0; !buffer->is_constant && done < buffer->nbytes; done += POISON_BYTES) {
      int64_t rest = buffer->nbytes - done;
      Binding part = {buffer->handle, done, rest < POISON_BYTES ? rest : POISON_BYTES};
      is_written = is_written && gpu->driver->write(gpu->state, part, poison, problem);
    }
  }
  is_written &= gpu->driver->finish(gpu->state, problem);
  free(poison);
  return is_written;
}

static bool run_on_gpu(void* loaded, Problem* problem) {
  Loaded* self = loaded;
  Problem unused;
  if (self->program->is_on_trial && !poison_buffers(self, problem)) return false;
  if (write_inputs(self, problem) && follow_blocks(self, problem)) return true;
  self->gpu->driver->finish(self->gpu->state, &unused);  // it must be done with the host's memory
  return false;
}

static bool are_outputs_finite(const Loaded* self) {
  for (int64_t at = 0; at < output_count(self); at++) {
    if (!is_of_type(self, self->executable->output_tensors, at, "float32")) continue;
    const float* values = (const void*)self->copies[at].data;
    int64_t count = binding_of(self, self->executable->outputs, at).nbytes / 4;
    bool are_finite = true;
    for (int64_t each = 0; each < count; each++)
      are_finite &= __builtin_isfinite(values[each]) != 0;
    if (!are_finite) return false;
  }
  return true;
}

static void fetch(Program* program, void* const* outputs) {
  const Loaded* self = program->loaded;
  EACH(PlanOutput, output, program->plan->outputs) {
    void* target = *outputs++;
    if (output->position == NONE) continue;
    const void* source = self->copies[output->position].data;
    int64_t nbytes = binding_of(self, self->executable->outputs, output->position).nbytes;
    if (nbytes) memcpy(target, source, (size_t)nbytes);
  }
}

static Outcome run(Program* program, void* const* outputs, Problem* problem) {
  Loaded* self = program->loaded;
  if (!perform(&self->gpu->worker, run_on_gpu, self, problem)) {
    program->is_cramped = false;
    return DEVICE_FAILED;
  }
  if (self->outcome != ANSWERED || program->is_cramped) return self->outcome;
  if (program->plan->float16 && !are_outputs_finite(self)) return FELL_SHORT;
  if (outputs) fetch(program, outputs);
  return ANSWERED;
}

const Engine GPU_ENGINE = {load, unload, run, fetch};
