#include "session.h"

#include "buffers.h"

struct Session {
  ModelData data;
  const Partition* partition;
  Settings settings;
  Placement* placement;
  Program* current;  // the one that is sized for the inputs, if any
  Input* inputs;
  int* lengths;  // for each input that is a variable, its one extent
  void** outputs;
};

static const Port* input_ports(const Session* self) { return LISTED(Port, self->partition->ports); }

static const Port* output_ports(const Session* self) {
  return input_ports(self) + self->partition->input_count;
}

static int64_t output_count(const Session* self) {
  return COUNT(Port, self->partition->ports) - self->partition->input_count;
}

Session* new_session(const ModelData* data, const Partition* partition, const Settings* settings) {
  Session* self = malloc(sizeof *self);
  if (!self) return NULL;
  size_t ports = (size_t)COUNT(Port, partition->ports) + 1;
  size_t sources = (size_t)COUNT(Source, data->model->sources);
  *self = (Session){.data = {data->model, calloc(sources + 1, sizeof(uint8_t*))},
                    .partition = partition,
                    .settings = *settings,
                    .inputs = calloc(ports, sizeof(Input)),
                    .lengths = calloc(ports, sizeof(int)),
                    .outputs = calloc(ports, sizeof(void*))};
  self->placement = new_placement(&self->data, partition, &self->settings);
  if (!self->data.sources || !self->placement || !self->inputs || !self->lengths ||
      !self->outputs) {
    free_session(self);
    return NULL;
  }
  memcpy(self->data.sources, data->sources, sources * sizeof(uint8_t*));
  return self;
}

void free_session(Session* self) {
  if (!self) return;
  free_placement(self->placement);
  free(self->data.sources);
  free(self->inputs);
  free(self->lengths);
  free(self->outputs);
  free(self);
}

// The address of a tensor's data, or null if the host has given it too little.
static void* data_of(const HostTensor* tensor, int64_t itemsize) {
  uint64_t nbytes = (uint64_t)itemsize;
  for (int axis = 0; axis < size_of(tensor->dims); axis++) {
    nbytes *= (uint64_t)tensor->dims->data[axis];
  }
  return !nbytes ? spare_page : tensor->bytes >= nbytes ? tensor->data : NULL;
}

// Looks at the inputs afresh, as the host moves them at will. They need memory only to be run on.
static bool read_inputs(Session* self, HostContext* context, bool runs, Problem* problem) {
  for (int64_t at = 0; at < self->partition->input_count; at++) {
    const Port* port = input_ports(self) + at;
    if (port->variable != NONE) {
      const Variable* variable = LISTED(Variable, self->data.model->variables) + port->variable;
      self->lengths[at] = (int)(variable->nbytes / port->itemsize);
      void* data = self->settings.variables->values[port->variable].data;
      self->inputs[at] = (Input){&self->lengths[at], 1, port->itemsize, data};
      continue;
    }
    const HostTensor* tensor = &context->tensors[port->tensor];
    self->inputs[at] = (Input){tensor->dims ? tensor->dims->data : NULL, size_of(tensor->dims),
                               port->itemsize, data_of(tensor, port->itemsize)};
    if (runs && !self->inputs[at].data) {
      return fail(problem, "tensor %d has no memory", (int)port->tensor);
    }
  }
  return true;
}

static bool choose_plan(Session* self, bool has_data, Problem* problem) {
  self->current = place(self->placement, self->inputs, has_data, problem);
  return self->current != NULL;
}

// Gives an output the shape that the current plan says. A dynamic one gets its memory that way.
static bool resize_output(Session* self, HostContext* context, int64_t at, Problem* problem) {
  const PlanOutput* output = LISTED(PlanOutput, self->current->plan->outputs) + at;
  const Sizing* sizing = &self->current->sizing;
  const int64_t* shape = LISTED(int64_t, output->shape);
  int64_t rank = COUNT(int64_t, output->shape), index = output_ports(self)[at].tensor;
  HostTensor* tensor = &context->tensors[index];
  bool suits = size_of(tensor->dims) == rank;
  suits &= tensor->data || tensor->allocation_type != DYNAMIC_MEMORY;
  for (int axis = 0; suits && axis < rank; axis++) {
    suits = tensor->dims->data[axis] == size_at(sizing, shape[axis]);
  }
  if (suits) return true;
  IntArray* dims = new_int_array(rank);
  if (!dims) return out_of_memory(problem);
  for (int axis = 0; axis < rank; axis++) dims->data[axis] = (int)size_at(sizing, shape[axis]);
  return context->resize_tensor(context, tensor, dims) == STATUS_OK ||
         fail(problem, "tensor %d could not be resized", (int)index);
}

static bool resize_outputs(Session* self, HostContext* context, Problem* problem) {
  for (int64_t at = 0; at < output_count(self); at++) {
    if (output_ports(self)[at].tensor == NONE) continue;
    if (!resize_output(self, context, at, problem)) return false;
  }
  return true;
}

// Whether the outputs' shapes are known only when the partition runs.
static bool is_dynamic(const Session* self) {
  return self->partition->needs_values || self->partition->has_late_outputs;
}

bool prepare_session(Session* self, HostContext* context, Problem* problem) {
  for (int64_t at = 0; is_dynamic(self) && at < output_count(self); at++) {
    int64_t index = output_ports(self)[at].tensor;
    HostTensor* tensor = index == NONE ? NULL : &context->tensors[index];
    if (!tensor || tensor->is_variable || tensor->allocation_type == DYNAMIC_MEMORY) continue;
    tensor->allocation_type = DYNAMIC_MEMORY;
    tensor->data = NULL;
  }
  if (self->partition->needs_values) return true;
  return read_inputs(self, context, false, problem) && choose_plan(self, false, problem) &&
         (is_dynamic(self) || resize_outputs(self, context, problem));
}

static bool find_outputs(Session* self, HostContext* context, Problem* problem) {
  if (is_dynamic(self) && !resize_outputs(self, context, problem)) return false;
  for (int64_t at = 0; at < output_count(self); at++) {
    const Port* port = output_ports(self) + at;
    self->outputs[at] = port->variable != NONE
                            ? self->settings.variables->values[port->variable].data
                            : data_of(&context->tensors[port->tensor], port->itemsize);
    if (!self->outputs[at]) return fail(problem, "tensor %d has no memory", (int)port->tensor);
  }
  return true;
}

// Writes the outputs that do not depend on the inputs' data. One may be a variable, so it is last.
static void write_constants(Session* self) {
  for (int64_t at = 0; at < output_count(self); at++) {
    const void* constant = self->current->constants[at];
    if (!constant) continue;
    int64_t recipe = LISTED(PlanOutput, self->current->plan->outputs)[at].recipe;
    memcpy(self->outputs[at], constant, (size_t)packed_size(self->data.model, recipe));
  }
}

static Outcome run_current(Session* self, HostContext* context, Problem* problem) {
  bool is_late = self->partition->has_late_outputs;
  if (!is_late && !find_outputs(self, context, problem)) return FAILED;
  Outcome outcome = run_program(self->current, self->inputs, is_late ? NULL : self->outputs,
                                self->settings.is_cancelled, problem);
  if (outcome != ANSWERED) return outcome;
  if (is_late && !find_outputs(self, context, problem)) return FAILED;
  if (is_late) fetch_outputs(self->current, self->outputs);
  write_constants(self);
  return ANSWERED;
}

// Variables change last, so a failure leaves them as they were, and a second try is safe.
static Outcome invoke(Session* self, HostContext* context, Problem* problem) {
  Variables* variables = self->settings.variables;
  if (!read_inputs(self, context, true, problem)) return FAILED;
  if (variables && !ready_variables(variables, &self->data, self->partition, problem))
    return FAILED;
  bool is_placed = !self->partition->needs_values && self->current && !is_waiting(self->placement);
  Outcome outcome;
  do {
    if (!is_placed && !choose_plan(self, true, problem)) return FAILED;
    outcome = run_current(self, context, problem);
    is_placed = false;
  } while (note_outcome(self->placement, self->current, outcome, problem));
  if (outcome == DEVICE_FAILED) self->current = NULL;
  if (variables && outcome == ANSWERED) note_assignments(variables, self->partition);
  return outcome;
}

Status invoke_session(Session* self, HostContext* context, Problem* problem) {
  Outcome outcome = invoke(self, context, problem);
  return outcome == ANSWERED ? STATUS_OK : outcome == CANCELLED ? STATUS_CANCELLED : STATUS_ERROR;
}
