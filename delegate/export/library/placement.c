#include "placement.h"

#include "audition.h"
#include "levels.h"
#include "pool.h"

static const int PERCENT = 100;

typedef enum {
  UNTRIED,
  TRUSTED,
  REFUSED,  // its device has failed
  RETIRED,  // its float16 has fallen short
} Standing;

typedef struct {
  Program* program;  // made when it is first tried
  Gpu* gpu;
  Executable* inflated;
  Standing standing;
  int64_t time, cpu_time;  // on its trial, under AUTO
  bool is_chosen, has_answered;
} Candidate;

struct Placement {
  const ModelData* data;
  const Partition* partition;
  const Settings* settings;
  Selector* selector;
  const Options* options;
  Pools* pools;
  bool float16;
  // These belong to the choice in progress.
  const Input* inputs;
  bool has_data, is_waiting, has_auditioned;
  Candidate candidates[];  // one for each plan
};

static int64_t plan_count(const Placement* self) { return COUNT(Plan, self->partition->plans); }

static const Trial* trial_of(const Placement* self, const Candidate* candidate) {
  return LISTED(Trial, self->partition->trials) + candidate->program->plan->trial;
}

Placement* new_placement(const ModelData* data, const Partition* partition,
                         const Settings* settings) {
  size_t count = (size_t)COUNT(Plan, partition->plans);
  Placement* self = calloc(1, sizeof *self + count * sizeof(Candidate));
  if (!self) return NULL;
  *self = (Placement){.data = data,
                      .partition = partition,
                      .settings = settings,
                      .selector = settings->selector,
                      .options = options_in(settings->selector),
                      .pools = share_pools(settings->threads)};
  self->float16 = self->options->precision_loss_allowed;
  return self->pools ? self : (free(self), NULL);
}

void free_placement(Placement* self) {
  if (!self) return;
  for (int64_t at = 0; at < plan_count(self); at++) {
    free_program(self->candidates[at].program);
    free(self->candidates[at].inflated);
  }
  release_pools(self->pools);
  free(self);
}

static bool make_program(Placement* self, Candidate* candidate, const Plan* plan, Gpu* gpu) {
  const Executable* executable = LISTED(Executable, plan->executable);
  if (gpu && !candidate->inflated) {
    candidate->inflated = inflated(gpu, plan->executable, plan->executable_bytes);
    if (!candidate->inflated) return false;
  }
  candidate->gpu = gpu;
  candidate->program = gpu ? new_program(plan, candidate->inflated, self->data, &GPU_ENGINE, gpu)
                           : new_program(plan, executable, self->data, &CPU_ENGINE, self->pools);
  return candidate->program != NULL;
}

// Sizes a device's first plan that takes some inputs. Those in float16 are listed first.
static Candidate* find_plan(Placement* self, Gpu* gpu, bool float16, const Input* inputs,
                            Problem* problem) {
  int64_t level = gpu ? gpu->level : self->settings->level;
  float16 &= !gpu || gpu->info.quirks->unpacks_float16;
  for (int64_t at = 0; at < plan_count(self); at++) {
    const Plan* plan = LISTED(Plan, self->partition->plans) + at;
    Candidate* candidate = &self->candidates[at];
    if (plan->level != level || plan->float16 > float16 || candidate->standing == RETIRED) continue;
    if (!candidate->program && !make_program(self, candidate, plan, gpu)) {
      return out_of_memory(problem), NULL;
    }
    if (size_program(candidate->program, inputs)) return candidate;
  }
  fail(problem, "the library %s for the shapes", gpu ? "has no kernels of it" : "was not exported");
  for (int64_t at = 0; at < self->partition->input_count; at++) {
    if (LISTED(Port, self->partition->ports)[at].variable != NONE) continue;
    elaborate(problem, " [");
    for (int axis = 0; axis < inputs[at].rank; axis++) {
      elaborate(problem, "%s%d", axis ? "," : "", inputs[at].extents[axis]);
    }
    elaborate(problem, "]");
  }
  if (!gpu) elaborate(problem, "; %s", TEXT_OF(self->partition->shapes));
  return NULL;
}

static Entry entry_of(const Placement* self, const Candidate* candidate, const char* kind) {
  Entry entry = entry_for(candidate->gpu, self->options, candidate->program->plan, kind);
  digest_number(&entry.key, self->data->model->weights_digest);
  return entry;
}

// Compares a GPU's plan with the CPU's, or with `times` times one, or the CPU on the same trial.
static Outcome audition(Placement* self, Candidate* candidate, bool on_gpu, bool times,
                        int64_t* result, Problem* problem) {
  Audition tried;
  self->has_auditioned = true;
  const _Atomic bool* is_cancelled = self->has_data ? self->settings->is_cancelled : NULL;
  if (!open_audition(&tried, self->partition, trial_of(self, candidate), self->inputs,
                     is_cancelled)) {
    return out_of_memory(problem), DEVICE_FAILED;
  }
  // The CPU answers in float32, and is timed as it would run.
  Candidate* cpu = find_plan(self, NULL, times && self->float16, tried.inputs, problem);
  Outcome outcome = DEVICE_FAILED;
  double excess = 0;
  if (cpu && (!on_gpu || size_program(candidate->program, tried.inputs))) {
    Program* program = on_gpu ? candidate->program : cpu->program;
    outcome = times ? time_calls(&tried, program, result, problem)
                    : compare(&tried, program, cpu->program, &excess, problem);
    if (outcome == FELL_SHORT && !on_gpu &&
        (cpu = find_plan(self, NULL, false, tried.inputs, problem))) {
      outcome = time_calls(&tried, cpu->program, result, problem);
    }
  }
  if (!times) *result = (int64_t)((excess < INT32_MAX ? excess : INT32_MAX) * PERCENT);
  close_audition(&tried);
  return outcome;
}

static Outcome time_of(Placement* self, Candidate* candidate, bool on_gpu, Problem* problem) {
  int64_t* time = on_gpu ? &candidate->time : &candidate->cpu_time;
  if (*time) return ANSWERED;
  Entry entry = entry_of(self, candidate, on_gpu ? "time" : "the CPU's time");
  digest_number(&entry.key, on_gpu ? 0 : 2 * worker_count(self->pools) + self->float16);
  if (recall(self->selector, entry, time)) return ANSWERED;
  Outcome outcome = audition(self, candidate, on_gpu, true, time, problem);
  if (outcome == ANSWERED) remember(self->selector, entry, *time);
  if (outcome != ANSWERED) *time = 0;
  return outcome;
}

// A forced backend doubts an earlier fault.
static Outcome check(Placement* self, Candidate* candidate, Problem* problem) {
  Entry entry = entry_of(self, candidate, "verdict");
  int64_t excess;
  if (!recall(self->selector, entry, &excess) ||
      (excess > PERCENT && is_forced(self->options->backend))) {
    Outcome outcome = audition(self, candidate, true, false, &excess, problem);
    if (outcome != ANSWERED) return outcome;
    remember(self->selector, entry, excess);
  }
  if (excess <= PERCENT) return ANSWERED;
  fail(problem, "its answer is %.3g times as far from the CPU's as rounding explains",
       (double)excess / PERCENT);
  return DEVICE_FAILED;
}

// Returns whether the options allow another device. If not, the problem then names this one.
static bool move_on(Placement* self, const Gpu* gpu, Problem* problem) {
  if (!is_forced(self->options->backend))
    return pass_over(self->selector, gpu, problem->text), true;
  Problem cause = *problem;
  return fail(problem, "%s on %s failed: %s", backend_name(gpu->backend), gpu->info.name,
              cause.text);
}

static bool give_up(Placement* self, Candidate* candidate, Problem* problem) {
  unload_program(candidate->program);
  candidate->standing = is_forced(self->options->backend) ? UNTRIED : REFUSED;
  return move_on(self, candidate->gpu, problem);
}

static bool must_wait(Placement* self, const Candidate* candidate) {
  return self->is_waiting = !self->has_data && !trial_of(self, candidate)->has_inputs;
}

// Settles the standing of a GPU's plan. Returns false if there can be no answer.
static bool try_out(Placement* self, Candidate* candidate, Problem* problem) {
  Outcome outcome = check(self, candidate, problem);
  if (outcome == ANSWERED && self->options->backend == AUTO) {
    outcome = time_of(self, candidate, false, problem);
    if (outcome == ANSWERED) outcome = time_of(self, candidate, true, problem);
  }
  if (outcome == CANCELLED) return fail(problem, "the call was cancelled");
  // If the CPU refuses a call's own inputs, no device is at fault.
  if (outcome == FAILED && !trial_of(self, candidate)->has_inputs) return false;
  if (outcome == FELL_SHORT) say(self->selector, "float16 fell short on a trial; using float32");
  if (outcome != ANSWERED && outcome != FELL_SHORT) return give_up(self, candidate, problem);
  candidate->standing = outcome == ANSWERED ? TRUSTED : RETIRED;
  return true;
}

// Sets `found` to a GPU's plan for the inputs, if it has one that can be trusted.
static bool consult(Placement* self, Gpu* gpu, Candidate** found, Problem* problem) {
  Candidate* candidate;
  *found = NULL;
  do {
    candidate = find_plan(self, gpu, self->float16, self->inputs, problem);
    if (!candidate) return move_on(self, gpu, problem);
    if (candidate->standing != UNTRIED) break;
    if (must_wait(self, candidate)) return true;
    if (!try_out(self, candidate, problem)) return false;
  } while (candidate->standing == RETIRED);
  if (candidate->standing == TRUSTED) *found = candidate;
  return true;
}

// Why no GPU is worth starting, or else null.
static const char* reason_for_cpu(Placement* self, Candidate* cpu) {
  Problem unused;
  if (is_forced(self->options->backend)) return NULL;
  if (!self->partition->pays_for_copies) return "copying the tensors would cost more than the work";
  if (self->options->backend != AUTO) return NULL;
  if (trial_of(self, cpu)->work < GPU_TABLES->launch_work) {
    return "the work is too small to pay for a launch";
  }
  bool is_quick = !must_wait(self, cpu) && time_of(self, cpu, false, &unused) == ANSWERED &&
                  cpu->cpu_time < GPU_TABLES->launch_time;
  return is_quick ? "the CPU takes less time than a launch would" : NULL;
}

static double cost_of(const Candidate* candidate) {
  return candidate->gpu ? (double)candidate->time / (double)candidate->cpu_time : 1;
}

static void note_loser(Placement* self, const Candidate* loser, const Candidate* winner) {
  Problem reason;
  fail(&reason, "it took %.2f times as long as %s", cost_of(loser) / cost_of(winner),
       winner->gpu ? backend_name(winner->gpu->backend) : "the CPU");
  if (loser->gpu) pass_over(self->selector, loser->gpu, reason.text);
  if (!loser->gpu) say(self->selector, "not using the CPU: %s", reason.text);
}

static Candidate* choose_device(Placement* self, Candidate* cpu, Problem* problem) {
  const char* reason = reason_for_cpu(self, cpu);
  if (reason && !cpu->is_chosen) say(self->selector, "not using a GPU: %s", reason);
  Candidate *best = cpu, *found;
  int position = 0;
  for (Gpu* gpu; !reason && !self->is_waiting && (gpu = next_gpu(self->selector, &position));) {
    if (!consult(self, gpu, &found, problem)) return NULL;
    if (!found) continue;
    if (self->options->backend != AUTO) return found;
    Candidate* winner = cost_of(found) < cost_of(best) ? found : best;
    if (!winner->is_chosen) note_loser(self, winner == found ? best : found, winner);
    best = winner;
  }
  return self->is_waiting ? cpu : best;
}

static void announce(Placement* self, const Gpu* gpu) {
  const Settings* settings = self->settings;
  Problem device;
  if (gpu) {
    fail(&device, "%s (%s%s: %s)", gpu->info.name, backend_name(gpu->backend),
         gpu->info.tier == SOFTWARE ? ", software" : "", gpu->info.driver);
  } else {
    describe_processor(&device, settings->level);
  }
  say(self->selector, "%d of %d nodes on %s", (int)settings->nodes,
      (int)self->data->model->node_count, device.text);
  note_device(self->selector, gpu, self->partition->work);
}

// An audition leaves programs sized for its own inputs, and some that will never answer.
static void tidy_up(Placement* self, Candidate* chosen) {
  for (Candidate* each = self->candidates; each < self->candidates + plan_count(self); each++) {
    if (each->program && each != chosen && !each->is_chosen) unload_program(each->program);
  }
  if (chosen) size_program(chosen->program, self->inputs);
}

Program* place(Placement* self, const Input* inputs, bool has_data, Problem* problem) {
  Candidate* chosen;
  self->inputs = inputs;
  self->has_data = has_data;
  for (;;) {
    self->is_waiting = self->has_auditioned = false;
    chosen = find_plan(self, NULL, self->float16, inputs, problem);
    if (chosen && may_use_gpu(self->selector)) chosen = choose_device(self, chosen, problem);
    if (self->has_auditioned) tidy_up(self, chosen);
    if (!chosen || self->is_waiting) return chosen ? chosen->program : NULL;
    if (load_program(chosen->program, problem)) break;
    if (!note_outcome(self, chosen->program, DEVICE_FAILED, problem)) return NULL;
  }
  if (!chosen->is_chosen) announce(self, chosen->gpu);
  chosen->is_chosen = true;
  return chosen->program;
}

bool is_waiting(const Placement* self) { return self->is_waiting; }

// With no compiler at hand, all of the partition has to change, and not just the damaged tensors.
static void give_up_float16(Placement* self) {
  say(self->selector, "float16 fell short; keeping tensors in float32: all");
  self->float16 = false;
  for (Candidate* each = self->candidates; each < self->candidates + plan_count(self); each++) {
    if (each->program && each->program->plan->float16) unload_program(each->program);
  }
}

bool note_outcome(Placement* self, Program* program, Outcome outcome, Problem* problem) {
  Candidate* candidate = self->candidates + (program->plan - LISTED(Plan, self->partition->plans));
  candidate->has_answered |= outcome == ANSWERED;
  if (outcome == FELL_SHORT && self->float16) return give_up_float16(self), true;
  return outcome == DEVICE_FAILED && candidate->gpu && !candidate->has_answered &&
         give_up(self, candidate, problem);
}
