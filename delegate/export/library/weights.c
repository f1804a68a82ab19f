#include "weights.h"

#include "lock.h"
#include "packing.h"

enum { ALIGNMENT = 64, BUCKETS = 256 };

typedef struct Shared {
  struct Shared* next;
  const Model* model;
  int64_t recipe, users;
  _Alignas(ALIGNMENT) uint8_t content[];
} Shared;

static Lock weights_lock;
static Shared* buckets[BUCKETS];  // by recipe

void* allocate_aligned(int64_t nbytes) {
  void* memory;
  return posix_memalign(&memory, ALIGNMENT, nbytes ? (size_t)nbytes : 1) ? NULL : memory;
}

int64_t packed_size(const Model* model, int64_t recipe) {
  return recipe_size(LISTED(uint8_t, model->recipes), recipe);
}

bool pack_into(const ModelData* data, int64_t recipe, void* target) {
  return follow_recipe(LISTED(uint8_t, data->model->recipes), recipe, data->sources, target);
}

// Joins the users of a recipe's weights. If there are none, `fresh` takes that place.
static Shared* join(const Model* model, int64_t recipe, Shared* fresh) {
  lock(&weights_lock);
  Shared **bucket = &buckets[recipe % BUCKETS], *found = *bucket;
  while (found && (found->model != model || found->recipe != recipe)) found = found->next;
  if (!found && fresh) {
    *fresh = (Shared){.next = *bucket, .model = model, .recipe = recipe};
    found = *bucket = fresh;
  }
  if (found) found->users++;
  unlock(&weights_lock);
  return found;
}

const void* share_weights(const ModelData* data, int64_t recipe) {
  Shared* found = join(data->model, recipe, NULL);
  if (found) return found->content;
  // Packing is too slow to hold the lock for, so another thread may get there first.
  Shared* fresh = allocate_aligned((int64_t)sizeof(Shared) + packed_size(data->model, recipe));
  if (fresh && pack_into(data, recipe, fresh->content)) found = join(data->model, recipe, fresh);
  if (found != fresh) free(fresh);
  return found ? found->content : NULL;
}

void release_weights(const void* weights) {
  if (!weights) return;
  Shared* shared = (Shared*)((uintptr_t)weights - offsetof(Shared, content));
  lock(&weights_lock);
  bool is_last = --shared->users == 0;
  if (is_last) {
    Shared** link = &buckets[shared->recipe % BUCKETS];
    while (*link != shared) link = &(*link)->next;
    *link = shared->next;
  }
  unlock(&weights_lock);
  if (is_last) free(shared);
}
