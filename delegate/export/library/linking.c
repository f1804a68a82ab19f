#include "linking.h"

static const int32_t NEVER_SET = 0;  // stands for a status word

static void* new_array(int64_t count, size_t size) { return calloc((size_t)count + 1, size); }

// Says how each input and output travels. A zero-copy buffer is the memory of the last that lies in
// it, which is an output if any is, as kernels may write to it.
static void choose_transfers(Linked* self, const Executable* executable) {
  const Call* call = &self->call;
  const Properties* properties = properties_of(executable);
  const Place* inputs = ROWS(Place, executable, executable->inputs);
  const Place* outputs = ROWS(Place, executable, executable->outputs);
  for (int64_t at = 0; at < call->input_count + call->output_count; at++) {
    int64_t output = at - call->input_count,
            buffer = (output < 0 ? inputs[at] : outputs[output]).buffer;
    IoBinding* binding = &call->inputs[at];
    binding->is_zero_copy = buffer < properties->zero_copy_buffers;
    for (int64_t later = output < 0 ? 0 : output + 1; later < call->output_count; later++) {
      binding->is_zero_copy &= outputs[later].buffer != buffer;
    }
    const TensorInfo* tensors = ROWS(TensorInfo, executable, executable->output_tensors);
    binding->finite =
        output >= 0 && properties->float16 && has_dtype(executable, tensors + output, "float32");
  }
}

bool open_linked(Linked* self, const Executable* executable) {
  int64_t words = 0, moving = 0, step_count = COUNT(Step, executable->steps);
  FOR_EACH(Step, step, executable, executable->steps) {
    words += COUNT(Place, step->places) + COUNT(int64_t, step->arguments);
    FOR_EACH(Place, place, executable, step->places) {
      moving += place->buffer < properties_of(executable)->zero_copy_buffers;
    }
  }
  // The status words come last among the inputs and the outputs, and need no binding.
  *self = (Linked){.call = {.input_count = COUNT(Place, executable->inputs) - 1,
                            .output_count = COUNT(Place, executable->outputs) - 1,
                            .block_count = COUNT(Block, executable->blocks),
                            .error_flag_count = COUNT(Error, executable->errors) +
                                                2 * COUNT(RangeFlags, executable->range_flags),
                            .relocation_count = moving,
                            .malloc = malloc,
                            .free = free}};
  Call* call = &self->call;
  self->steps = new_array(step_count, sizeof(LinkedStep));
  self->tables = new_array(words, sizeof(uint64_t));
  self->jobs = new_array(call->block_count + 2 * COUNT(Repeat, executable->repeats), sizeof(Job));
  call->inputs = new_array(call->input_count + call->output_count, sizeof(IoBinding));
  call->blocks = new_array(call->block_count, sizeof(LinkedBlock));
  call->error_flags = new_array(call->error_flag_count, sizeof(ErrorFlag));
  call->relocations = new_array(moving, sizeof(Relocation));
  if (!self->steps || !self->tables || !self->jobs || !call->inputs || !call->blocks ||
      !call->error_flags || !call->relocations) {
    return false;
  }
  call->outputs = call->inputs + call->input_count;
  choose_transfers(self, executable);
  return true;
}

// Gives each step a table: the address of each binding, then its arguments.
static void link_steps(Linked* self, const Sizing* sizing, uint64_t* bases, int workers) {
  const Executable* executable = sizing->executable;
  int64_t zero_copy_buffers = properties_of(executable)->zero_copy_buffers;
  LinkedStep* linked = self->steps;
  Relocation* relocation = self->call.relocations;
  uint64_t* word = self->tables;
  FOR_EACH(Step, step, executable, executable->steps) {
    int64_t threads = size_at(sizing, step->threads);
    bool is_shared = workers > 1 && threads > 1 && size_at(sizing, step->effort) >= SHARED_EFFORT;
    *linked++ = (LinkedStep){.function = kernels[step->function],
                             .table = word,
                             .items = threads > 0 ? threads : 0,
                             .shared = is_shared ? CLAIMS : 0};
    FOR_EACH(Place, place, executable, step->places) {
      int64_t offset = size_at(sizing, place->offset);
      if (place->buffer < zero_copy_buffers) {
        *relocation++ = (Relocation){word, &bases[place->buffer], offset};
      }
      *word++ = bases[place->buffer] + (uint64_t)offset;
    }
    FOR_EACH(int64_t, argument, executable, step->arguments) {
      *word++ = (uint64_t)size_at(sizing, *argument);
    }
  }
  FOR_EACH(Repeat, repeat, executable, executable->repeats) {
    FOR_EACH(int64_t, at, executable, repeat->counting) {
      const Step* step = ROWS(Step, executable, executable->steps) + *at;
      self->steps[*at].counter = self->steps[*at].table + COUNT(Place, step->places);
    }
  }
}

// Cuts each block into jobs, so that a repeat has one to itself.
static void link_blocks(Linked* self, const Sizing* sizing) {
  const Executable* executable = sizing->executable;
  LinkedBlock* linked = self->call.blocks;
  Job* job = self->jobs;
  int64_t step = 0;
  self->shares_work = false;
  FOR_EACH(Block, block, executable, executable->blocks) {
    const int32_t* condition =
        block->condition == NONE ? &NEVER_SET : self->status + block->condition;
    *linked = (LinkedBlock){.jobs = job, .condition = condition, .target = block->target};
    for (; step < block->end; job++, linked->job_count++) {
      int64_t end = block->end;
      const Repeat* repeat = repeat_at(executable, step, &end);
      int64_t turns = repeat ? size_at(sizing, repeat->turns) : 1;
      *job = (Job){
          .steps = self->steps + step, .step_count = end - step, .turns = turns > 0 ? turns : 0};
      for (; step < end; step++) job->shared |= turns > 0 && self->steps[step].shared;
      self->shares_work |= job->shared;
    }
    linked++;
  }
}

static void link_bindings(IoBinding* bindings, Span places, const Sizing* sizing, uint64_t* bases) {
  for (int64_t at = 0; at < COUNT(Place, places) - 1; at++) {
    const Place* place = ROWS(Place, sizing->executable, places) + at;
    bindings[at].base = &bases[place->buffer];
    bindings[at].offset = size_at(sizing, place->offset);
    bindings[at].nbytes = size_at(sizing, place->nbytes);
  }
}

// A call stops at an error, and at any float16 tensor that overflowed or had only tiny values.
static void link_error_flags(Linked* self, const Executable* executable) {
  ErrorFlag* flag = self->call.error_flags;
  FOR_EACH(Error, error, executable, executable->errors) {
    *flag++ = (ErrorFlag){self->status + error->word, &NEVER_SET};
  }
  FOR_EACH(RangeFlags, range, executable, executable->range_flags) {
    const int32_t* words = self->status + range->word;
    *flag++ = (ErrorFlag){words + OVERFLOWED, &NEVER_SET};
    *flag++ = (ErrorFlag){words + TINY, words + HEALTHY};
  }
}

void link_sizes(Linked* self, const Sizing* sizing, uint64_t* bases, int workers) {
  const Executable* executable = sizing->executable;
  const Place* status = ROWS(Place, executable, executable->outputs) + self->call.output_count;
  self->status = (int32_t*)(bases[status->buffer] + (uint64_t)size_at(sizing, status->offset));
  self->status_bytes = size_at(sizing, status->nbytes);
  link_steps(self, sizing, bases, workers);
  link_blocks(self, sizing);
  link_bindings(self->call.inputs, executable->inputs, sizing, bases);
  link_bindings(self->call.outputs, executable->outputs, sizing, bases);
  link_error_flags(self, executable);
}

void close_linked(Linked* self) {
  free(self->steps);
  free(self->tables);
  free(self->jobs);
  free(self->call.inputs);
  free(self->call.blocks);
  free(self->call.error_flags);
  free(self->call.relocations);
}
