#include "program.h"

Program* new_program(const Plan* plan, const Executable* executable, const ModelData* data,
                     const Engine* engine, void* device) {
  int64_t count = COUNT(TensorInfo, executable->input_tensors);
  Program* self = malloc(sizeof *self);
  if (!self) return NULL;
  *self = (Program){.plan = plan, .data = data, .engine = engine, .device = device};
  self->inputs = calloc((size_t)count + 1, sizeof(Input));
  if (!open_sizing(&self->sizing, executable) || !self->inputs) {
    free_program(self);
    return NULL;
  }
  // Large tables are read where they lie. Their shapes never change, so no formula asks for them.
  Input* table = self->inputs + count - COUNT(int64_t, plan->tables);
  EACH(int64_t, source, plan->tables) table++->data = data->sources[*source];
  return self;
}

void unload_program(Program* self) {
  for (int64_t at = 0; self->constants && at < COUNT(PlanOutput, self->plan->outputs); at++) {
    release_weights(self->constants[at]);
  }
  free(self->constants);
  if (self->loaded) self->engine->unload(self);
  self->constants = NULL;
  self->loaded = NULL;
  self->is_fitted = false;
}

void free_program(Program* self) {
  if (!self) return;
  unload_program(self);
  close_sizing(&self->sizing);
  free(self->inputs);
  free(self);
}

static bool is_within_bounds(const PlanInput* wanted, const Input* input) {
  if (input->rank != COUNT(Bounds, wanted->bounds)) return false;
  const int* extent = input->extents;
  EACH(Bounds, bounds, wanted->bounds) {
    if (*extent < bounds->low || *extent > bounds->high) return false;
    extent++;
  }
  size_t nbytes = (size_t)wanted->expected.nbytes;
  return !nbytes || !memcmp(input->data, LISTED(uint8_t, wanted->expected), nbytes);
}

static void take_inputs(Program* self, const Input* inputs) {
  EACH(PlanInput, wanted, self->plan->inputs) {
    if (wanted->position != NONE) self->inputs[wanted->position] = *inputs;
    inputs++;
  }
}

bool size_program(Program* self, const Input* inputs) {
  const Input* input = inputs;
  EACH(PlanInput, wanted, self->plan->inputs) {
    if (!is_within_bounds(wanted, input++)) return false;
  }
  take_inputs(self, inputs);
  self->is_fitted &= !self->sizing.registers;
  return start_sizing(&self->sizing, self->inputs);
}

static bool pack_constant_outputs(Program* self) {
  self->constants = calloc((size_t)COUNT(PlanOutput, self->plan->outputs) + 1, sizeof(void*));
  if (!self->constants) return false;
  const void** constant = self->constants;
  EACH(PlanOutput, output, self->plan->outputs) {
    if (output->recipe != NONE && !(*constant = share_weights(self->data, output->recipe))) {
      return false;
    }
    constant++;
  }
  return true;
}

bool load_program(Program* self, Problem* problem) {
  if (self->is_fitted) return true;
  if (!self->constants && !pack_constant_outputs(self)) {
    unload_program(self);
    return out_of_memory(problem);
  }
  if (!(self->is_fitted = self->engine->load(self, problem))) empty_rooms(&self->sizing);
  return self->is_fitted;
}

bool follow_block(Program* self, int64_t ended, int64_t following) {
  if (self->is_cancelled && *self->is_cancelled) return true;
  if (assign_states(&self->sizing, ended)) {
    self->is_fitted = false;  // for the next call
    if ((self->is_cramped = make_room(&self->sizing))) return true;
  }
  return self->is_refused = !admits_block(&self->sizing, following);
}

Outcome outcome_of(const Program* self, const int32_t* status, Problem* problem) {
  const Executable* executable = self->sizing.executable;
  if (self->is_cancelled && *self->is_cancelled) return CANCELLED;
  // These come first, as float16's damage may be what caused an error.
  FOR_EACH(RangeFlags, range, executable, executable->range_flags) {
    const int32_t* words = status + range->word;
    if (words[OVERFLOWED] || (words[TINY] && !words[HEALTHY])) return FELL_SHORT;
  }
  FOR_EACH(Error, error, executable, executable->errors) {
    if (!status[error->word]) continue;
    fail(problem, "%.*s", (int)error->text.nbytes, ROWS(char, executable, error->text));
    return FAILED;
  }
  if (!self->is_refused) return ANSWERED;
  fail(problem, "a loop has reached shapes that its kernels cannot take");
  return FAILED;
}

Outcome run_program(Program* self, const Input* inputs, void* const* outputs,
                    const _Atomic bool* is_cancelled, Problem* problem) {
  Outcome outcome;
  take_inputs(self, inputs);
  self->is_cancelled = is_cancelled;
  do {  // it starts again whenever a tensor outgrows its room
    self->is_cramped = false;
    if (!self->is_fitted && !start_sizing(&self->sizing, self->inputs)) {
      fail(problem, "a loop has grown a tensor past the largest size that we can hold");
      return FAILED;
    }
    if (!load_program(self, problem)) return DEVICE_FAILED;
    self->is_refused = !admits_block(&self->sizing, 0);
    outcome = self->engine->run(self, outputs, problem);
  } while (self->is_cramped);
  return outcome;
}

void fetch_outputs(Program* self, void* const* outputs) { self->engine->fetch(self, outputs); }
