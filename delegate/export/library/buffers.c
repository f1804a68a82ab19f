#include "buffers.h"

enum { HEADROOM = 8 };  // a buffer that has to grow takes one part in this many more

_Alignas(64) uint8_t spare_page[4096];

static bool pack_constants(Buffers* self, const Plan* plan, const ModelData* data) {
  const Executable* executable = LISTED(Executable, plan->executable);
  const Buffer* buffers = ROWS(Buffer, executable, executable->buffers);
  const int64_t* recipe = LISTED(int64_t, plan->recipes);
  FOR_EACH(Constant, constant, executable, executable->constants) {
    BufferMemory* memory = &self->memory[constant->place.buffer];
    int64_t end = constant->place.offset + constant->place.nbytes;
    memory->is_constant = true;
    if (end > memory->nbytes) memory->nbytes = end;
  }
  FOR_EACH(Constant, constant, executable, executable->constants) {
    Place place = constant->place;
    BufferMemory* memory = &self->memory[place.buffer];
    if (buffers[place.buffer].digest.nbytes) {
      if (!(memory->shared = share_weights(data, *recipe++))) return false;
      self->bases[place.buffer] = (uintptr_t)memory->shared;
      continue;
    }
    if (!memory->own && !(memory->own = allocate_aligned(memory->nbytes))) return false;
    self->bases[place.buffer] = (uintptr_t)memory->own;
    uint8_t* target = (uint8_t*)memory->own + place.offset;
    int64_t nbytes = packed_size(data->model, *recipe);
    if (!pack_into(data, *recipe++, target)) return false;
    memset(target + nbytes, 0, (size_t)(place.nbytes - nbytes));
  }
  return true;
}

bool open_buffers(Buffers* self, const Plan* plan, const ModelData* data) {
  int64_t count = COUNT(Buffer, LISTED(Executable, plan->executable)->buffers);
  *self = (Buffers){.memory = calloc((size_t)count, sizeof(BufferMemory)),
                    .bases = calloc((size_t)count, sizeof(uint64_t))};
  if (!self->memory || !self->bases) return false;
  for (; self->count < count; self->count++) self->bases[self->count] = (uintptr_t)spare_page;
  return pack_constants(self, plan, data);
}

bool fit_buffers(Buffers* self, const Sizing* sizing) {
  const Executable* executable = sizing->executable;
  const Buffer* buffers = ROWS(Buffer, executable, executable->buffers);
  for (int64_t at = properties_of(executable)->zero_copy_buffers; at < self->count; at++) {
    BufferMemory* memory = &self->memory[at];
    int64_t nbytes = size_at(sizing, buffers[at].nbytes);
    if (memory->is_constant || (memory->own && nbytes <= memory->nbytes)) continue;
    if (memory->own) nbytes += nbytes / HEADROOM;
    free(memory->own);  // first, so that the two never take memory at once
    if (!(memory->own = allocate_aligned(nbytes))) return false;
    memory->nbytes = nbytes;
    self->bases[at] = (uintptr_t)memory->own;
  }
  return true;
}

void close_buffers(Buffers* self) {
  for (int64_t at = 0; at < self->count; at++) {
    free(self->memory[at].own);
    release_weights(self->memory[at].shared);
  }
  free(self->memory);
  free(self->bases);
}
