#include "audition.h"

#include "clock.h"
#include "digest.h"

enum { SLACK = 64, MOST_TIMED = 31, TIMED_NANOSECONDS = 200000000 };
static const double SMALLEST_GAP = 1e-6;  // shaders promise an absolute error near zero
static const double FAR = 1e9;

typedef struct {
  int64_t count;
  void** outputs;
  int64_t* sizes;
} Answer;

static int64_t output_count(const Audition* self) {
  return COUNT(TrialOutput, self->trial->outputs);
}

// Each number is a range of bit patterns, so floats need no code of their own.
static void* made_up(const TrialInput* input, int64_t position) {
  uint8_t* data = allocate_aligned(input->nbytes + SLACK);
  if (!data) return NULL;
  memcpy(data, LISTED(uint8_t, input->values), (size_t)input->values.nbytes);
  for (int64_t at = 0; !input->values.nbytes && at < input->nbytes / input->unit; at++) {
    Digest random = (Digest)position << 32;
    digest_number(&random, at);
    int64_t bits = input->low + (int64_t)(random % (uint64_t)input->span);
    memcpy(data + at * input->unit, &bits, sizeof bits);  // the next one covers what is too much
  }
  return data;
}

bool open_audition(Audition* self, const Partition* partition, const Trial* trial,
                   const Input* given, const _Atomic bool* is_cancelled) {
  *self = (Audition){partition, trial, given, NULL, is_cancelled};
  if (!trial->has_inputs) return true;
  self->inputs = self->made = calloc((size_t)partition->input_count + 1, sizeof(Input));
  for (int64_t at = 0; self->made && at < partition->input_count; at++) {
    const TrialInput* input = LISTED(TrialInput, trial->inputs) + at;
    self->made[at] = (Input){LISTED(int, input->shape), (int)COUNT(int, input->shape),
                             LISTED(Port, partition->ports)[at].itemsize, made_up(input, at)};
    if (!self->made[at].data) return close_audition(self), false;
  }
  return self->made != NULL;
}

void close_audition(Audition* self) {
  for (int64_t at = 0; self->made && at < self->partition->input_count; at++) {
    free((void*)(uintptr_t)self->made[at].data);
  }
  free(self->made);
  self->made = NULL;
}

static void close_answer(Answer* self) {
  while (self->count--) free(self->outputs[self->count]);
  free(self->outputs);
  free(self->sizes);
}

// An output that does not depend on the inputs gets no bytes.
static bool open_answer(Answer* answer, const Audition* self, const Program* program) {
  const Port* ports = LISTED(Port, self->partition->ports) + self->partition->input_count;
  answer->outputs = calloc((size_t)output_count(self) + 1, sizeof(void*));
  answer->sizes = calloc((size_t)output_count(self) + 1, sizeof(int64_t));
  if (!answer->outputs || !answer->sizes) return false;
  EACH(PlanOutput, output, program->plan->outputs) {
    int64_t nbytes = output->position == NONE ? 0 : ports[answer->count].itemsize;
    EACH(int64_t, extent, output->shape) nbytes *= size_at(&program->sizing, *extent);
    answer->sizes[answer->count] = nbytes;
    if (!(answer->outputs[answer->count++] = allocate_aligned(nbytes + SLACK))) return false;
  }
  return true;
}

static Outcome ask(const Audition* self, Program* program, Answer* answer, Problem* problem) {
  bool is_late = self->partition->has_late_outputs;
  *answer = (Answer){0};
  if (!is_late && !open_answer(answer, self, program)) return out_of_memory(problem), DEVICE_FAILED;
  Outcome outcome =
      run_program(program, self->inputs, answer->outputs, self->is_cancelled, problem);
  if (outcome != ANSWERED || !is_late) return outcome;
  if (!open_answer(answer, self, program)) return out_of_memory(problem), DEVICE_FAILED;
  fetch_outputs(program, answer->outputs);
  return ANSWERED;
}

static double half_value(uint64_t bits) {
  uint64_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent == 31
                    ? __builtin_inf()
                    : (double)(exponent ? (1024 + fraction) << (exponent - 1) : fraction);
  return (bits >> 15 ? -size : size) * 0x1p-24;
}

static double value_at(const TrialOutput* output, const uint8_t* data, int64_t at) {
  uint64_t bits = 0;
  float number;
  int spare = 64 - 8 * (int)output->unit;
  for (int64_t byte = output->unit; byte--;) bits = bits << 8 | data[at * output->unit + byte];
  if (output->kind == UNSIGNED) return (double)bits;
  if (output->kind == SIGNED) return (double)((int64_t)(bits << spare) >> spare);
  if (output->unit == 2) return half_value(bits);
  return memcpy(&number, &bits, sizeof number), number;
}

// The distance between two outputs in the L2 norm, over what is allowed. With no share, an output
// only has to be finite where the CPU's is.
static double excess_of(const TrialOutput* output, int64_t share, const void* got, const void* want,
                        int64_t count) {
  double gaps = 0, sizes = 0;
  for (int64_t at = 0; at < count; at++) {
    double right = value_at(output, want, at), size = right - (double)output->zero_point;
    if (!__builtin_isfinite(right)) continue;  // drivers may treat those as they like
    double gap = __builtin_fabs(value_at(output, got, at) - right) - (double)output->step;
    if (!__builtin_isfinite(gap)) return FAR;
    gaps += gap > 0 ? gap * gap : 0;
    sizes += size * size;
  }
  if (share == NONE) return 0;
  double allowed = (double)share / (double)WHOLE_SHARE * __builtin_sqrt(sizes) +
                   SMALLEST_GAP * __builtin_sqrt((double)count + 1);
  return __builtin_sqrt(gaps) / allowed;
}

// Every continuous output has to agree. Of the others, which one last digit can upset, one has to.
static double judge(const Audition* self, const Answer* got, const Answer* want, bool float16) {
  double worst = 0, best = NONE;
  for (int64_t at = 0; at < output_count(self); at++) {
    const TrialOutput* output = LISTED(TrialOutput, self->trial->outputs) + at;
    int64_t nbytes = want->sizes[at];
    if (!nbytes || !got->sizes[at]) continue;
    int64_t share = output->shares[float16];
    double excess = share == NONE ? 0 : FAR;
    if (got->sizes[at] == nbytes) {
      excess = excess_of(output, share, got->outputs[at], want->outputs[at], nbytes / output->unit);
    }
    bool is_required = output->is_continuous || share == NONE;
    if (is_required && excess > worst) worst = excess;
    if (!is_required && (best < 0 || excess < best)) best = excess;
  }
  return best > worst ? best : worst;
}

Outcome compare(const Audition* self, Program* program, Program* cpu, double* excess,
                Problem* problem) {
  Answer got = {0}, want;
  Outcome outcome = ask(self, cpu, &want, problem);
  if (outcome == ANSWERED) {
    program->is_on_trial = true;
    outcome = ask(self, program, &got, problem);
    program->is_on_trial = false;
    if (outcome == FAILED) outcome = DEVICE_FAILED;
    if (outcome == ANSWERED) *excess = judge(self, &got, &want, program->plan->float16);
  }
  close_answer(&got);
  close_answer(&want);
  return outcome;
}

Outcome time_calls(const Audition* self, Program* program, int64_t* nanoseconds, Problem* problem) {
  Answer answer;
  Outcome outcome = ask(self, program, &answer, problem);
  void* const* outputs = self->partition->has_late_outputs ? NULL : answer.outputs;
  int64_t times[MOST_TIMED] = {0}, total = 0;
  int count = 0;
  for (; outcome == ANSWERED && count < MOST_TIMED && total < TIMED_NANOSECONDS; count++) {
    int64_t start = now();
    outcome = run_program(program, self->inputs, outputs, self->is_cancelled, problem);
    int64_t time = now() - start + 1;
    int at = count;
    for (; at && times[at - 1] > time; at--) times[at] = times[at - 1];
    times[at] = time;
    total += time;
  }
  close_answer(&answer);
  *nanoseconds = times[count / 2];
  return outcome;
}
