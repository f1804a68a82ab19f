#include "variables.h"

Variables* new_variables(const Model* model) {
  Variables* self = malloc(sizeof *self);
  if (!self) return NULL;
  size_t count = (size_t)COUNT(Variable, model->variables);
  *self = (Variables){.model = model,
                      .values = calloc(count + 1, sizeof(Value)),
                      .has_run = calloc((size_t)COUNT(Subgraph, model->subgraphs), sizeof(bool))};
  bool is_whole = self->values && self->has_run;
  for (size_t at = 0; is_whole && at < count; at++) {
    self->values[at].data = allocate_aligned(LISTED(Variable, model->variables)[at].nbytes);
    is_whole = self->values[at].data != NULL;
  }
  if (is_whole) return self;
  free_variables(self);
  return NULL;
}

void free_variables(Variables* self) {
  if (!self) return;
  for (int64_t at = 0; self->values && at < COUNT(Variable, self->model->variables); at++) {
    free(self->values[at].data);
  }
  free(self->values);
  free(self->has_run);
  free(self);
}

static bool set_first_value(Variables* self, const ModelData* data, const FirstValue* first) {
  Value* value = &self->values[first->variable];
  int64_t nbytes = LISTED(Variable, self->model->variables)[first->variable].nbytes;
  if (nbytes && !pack_into(data, first->recipe, value->data)) return false;
  for (int64_t done = packed_size(self->model, first->recipe); done < nbytes; done *= 2) {
    int64_t more = done < nbytes - done ? done : nbytes - done;
    memcpy((uint8_t*)value->data + done, value->data, (size_t)more);
  }
  return value->is_assigned = true;
}

bool ready_variables(Variables* self, const ModelData* data, const Partition* partition,
                     Problem* problem) {
  EACH(int64_t, subgraph, partition->calls) {
    if (self->has_run[*subgraph]) continue;
    EACH(FirstValue, first, LISTED(Subgraph, self->model->subgraphs)[*subgraph].first_values) {
      if (!set_first_value(self, data, first)) return out_of_memory(problem);
    }
    self->has_run[*subgraph] = true;
  }
  for (int64_t at = 0; at < partition->input_count; at++) {
    int64_t variable = LISTED(Port, partition->ports)[at].variable;
    if (variable == NONE || self->values[variable].is_assigned) continue;
    return fail(problem, "the variable '%s' is read before anything is assigned to it",
                TEXT_OF(LISTED(Variable, self->model->variables)[variable].name));
  }
  return true;
}

void note_assignments(Variables* self, const Partition* partition) {
  EACH(Port, port, partition->ports) {
    if (port->variable != NONE) self->values[port->variable].is_assigned = true;
  }
}
