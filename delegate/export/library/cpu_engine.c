// Runs a program on the processor, through the generated runtime library.
#include "buffers.h"
#include "linking.h"
#include "pool.h"
#include "program.h"

typedef struct {
  Buffers buffers;
  Linked linked;
} Loaded;

static void link_program(Program* program) {
  Loaded* self = program->loaded;
  link_sizes(&self->linked, &program->sizing, self->buffers.bases, worker_count(program->device));
}

static int64_t follow(void* follower, int64_t ended, int64_t following) {
  Program* program = follower;
  bool was_fitted = program->is_fitted;
  program->is_fitted = true;
  bool stops = follow_block(program, ended, following);
  if (!program->is_fitted && !program->is_cramped) link_program(program);
  program->is_fitted &= was_fitted;
  return stops;
}

static void unload(Program* program) {
  Loaded* self = program->loaded;
  close_buffers(&self->buffers);
  close_linked(&self->linked);
  free(self);
  program->loaded = NULL;
}

static bool load(Program* program, Problem* problem) {
  Loaded* self = program->loaded;
  if (!self) {
    if (!(self = program->loaded = calloc(1, sizeof *self))) return out_of_memory(problem);
    if (!open_buffers(&self->buffers, program->plan, program->data) ||
        !open_linked(&self->linked, program->sizing.executable)) {
      return unload(program), out_of_memory(problem);
    }
    self->linked.call.follow = follow;
    self->linked.call.follower = program;
  }
  if (!fit_buffers(&self->buffers, &program->sizing)) return out_of_memory(problem);
  link_program(program);
  return true;
}

static void bind_outputs(const Program* program, Call* call, void* const* outputs) {
  int64_t at = 0;
  EACH(PlanOutput, output, program->plan->outputs) {
    if (output->position != NONE) {
      call->outputs[output->position].external = outputs ? outputs[at] : NULL;
    }
    at++;
  }
}

static Outcome run(Program* program, void* const* outputs, Problem* problem) {
  Linked* linked = &((Loaded*)program->loaded)->linked;
  Call* call = &linked->call;
  for (int64_t at = 0; at < call->input_count; at++) {
    call->inputs[at].external = program->inputs[at].data;
  }
  bind_outputs(program, call, outputs);
  memset(linked->status, 0, (size_t)linked->status_bytes);
  bool grows = program->sizing.executable->assignments.nbytes > 0;
  bool may_share = linked->shares_work || (grows && worker_count(program->device) > 1);
  call->pools = may_share ? pools_for_call(program->device) : NULL;
  int64_t stopped = program->is_refused ? true : run_call(call);
  if (!stopped) return ANSWERED;
  if (stopped == NO_MEMORY) return out_of_memory(problem), FAILED;
  Outcome outcome = outcome_of(program, linked->status, problem);
  return outcome == ANSWERED ? FELL_SHORT : outcome;  // an output is not finite
}

static void fetch(Program* program, void* const* outputs) {
  Call* call = &((Loaded*)program->loaded)->linked.call;
  bind_outputs(program, call, outputs);
  Call copy_out = {.outputs = call->outputs, .output_count = call->output_count};
  run_call(&copy_out);
}

const Engine CPU_ENGINE = {load, unload, run, fetch};
