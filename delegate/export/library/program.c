#include "program.h"

static const Executable* executable_of(const Program* self) { return self->sizing.executable; }

static bool grows(const Program* self) { return executable_of(self)->assignments.nbytes > 0; }

Program* new_program(const Plan* plan, const ModelData* data, Pools* pools) {
  const Executable* executable = LISTED(Executable, plan->executable);
  int64_t count = COUNT(TensorInfo, executable->input_tensors);
  Program* self = malloc(sizeof *self);
  if (!self) return NULL;
  *self = (Program){.plan = plan, .data = data, .pools = pools};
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

static void unload(Program* self) {
  for (int64_t at = 0; self->constants && at < COUNT(PlanOutput, self->plan->outputs); at++) {
    release_weights(self->constants[at]);
  }
  free(self->constants);
  self->constants = NULL;
  close_buffers(&self->buffers);
  close_linked(&self->linked);
  self->buffers = (Buffers){0};
  self->linked = (Linked){0};
}

void free_program(Program* self) {
  if (!self) return;
  unload(self);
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
  self->is_linked &= !self->sizing.registers;
  return start_sizing(&self->sizing, self->inputs);
}

static void link_program(Program* self) {
  link_sizes(&self->linked, &self->sizing, self->buffers.bases, worker_count(self->pools));
}

// Does what comes between two blocks, or after the last, and returns whether to stop.
static int64_t follow_block(void* follower, int64_t ended, int64_t following) {
  Program* self = follower;
  if (self->is_cancelled && *self->is_cancelled) return true;
  if (grows(self) && assign_states(&self->sizing, ended)) {
    self->is_linked = false;  // for the next call
    if ((self->is_cramped = make_room(&self->sizing))) return true;
    link_program(self);
  }
  return self->is_refused = !admits_block(&self->sizing, following);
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
  if (!self->is_loaded) {
    self->is_loaded = open_buffers(&self->buffers, self->plan, self->data) &&
                      open_linked(&self->linked, executable_of(self)) &&
                      pack_constant_outputs(self);
    if (!self->is_loaded) {
      unload(self);
      return out_of_memory(problem);
    }
    self->linked.call.follow = follow_block;
    self->linked.call.follower = self;
  }
  if (self->is_linked) return true;
  if (!fit_buffers(&self->buffers, &self->sizing)) {
    empty_rooms(&self->sizing);
    return out_of_memory(problem);
  }
  link_program(self);
  return self->is_linked = true;
}

static void bind_outputs(Program* self, void* const* outputs) {
  int64_t at = 0;
  EACH(PlanOutput, output, self->plan->outputs) {
    if (output->position != NONE) {
      self->linked.call.outputs[output->position].external = outputs ? outputs[at] : NULL;
    }
    at++;
  }
}

// Says why a call has stopped short.
static Outcome verdict(Program* self, Problem* problem) {
  const Executable* executable = executable_of(self);
  const int32_t* status = self->linked.status;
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
  if (!self->is_refused) return FELL_SHORT;  // an output is not finite
  fail(problem, "a loop has reached shapes that its kernels cannot take");
  return FAILED;
}

Outcome run_program(Program* self, const Input* inputs, void* const* outputs,
                    const _Atomic bool* is_cancelled, Problem* problem) {
  Call* call = &self->linked.call;
  take_inputs(self, inputs);
  self->is_cancelled = is_cancelled;
  do {  // it starts again whenever a tensor outgrows its room
    self->is_cramped = false;
    if (!self->is_linked && !start_sizing(&self->sizing, self->inputs)) {
      fail(problem, "a loop has grown a tensor past the largest size that we can hold");
      return FAILED;
    }
    if (!load_program(self, problem)) return FAILED;
    for (int64_t at = 0; at < call->input_count; at++) {
      call->inputs[at].external = self->inputs[at].data;
    }
    bind_outputs(self, outputs);
    memset(self->linked.status, 0, (size_t)self->linked.status_bytes);
    bool may_share = self->linked.shares_work || (grows(self) && worker_count(self->pools) > 1);
    call->pools = may_share ? pools_for_call(self->pools) : NULL;
    self->is_refused = !admits_block(&self->sizing, 0);
    if (!self->is_refused && !run_call(call)) return ANSWERED;
  } while (self->is_cramped);
  return verdict(self, problem);
}

void fetch_outputs(Program* self, void* const* outputs) {
  bind_outputs(self, outputs);
  Call copy_out = {.outputs = self->linked.call.outputs,
                   .output_count = self->linked.call.output_count};
  run_call(&copy_out);
}
