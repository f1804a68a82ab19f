#include "siblings.h"

enum {
  SAME_LIBRARY = 1 << 24,  // bytes between two of the interpreter's functions, at most
  SEARCHED_WORDS = 54,     // of the interpreter's Subgraph object, from where its context ends
  NODES_TO_IO = 4,         // words: the vector of nodes, and a flag
};

// A std::vector<int>.
typedef struct {
  uintptr_t begin, end, capacity;
} IntVector;

static bool is_near(uintptr_t function, uintptr_t known) {
  return (function > known ? function - known : known - function) < SAME_LIBRARY;
}

static void say_nothing(HostContext* context, const char* format, ...) {
  (void)context;
  (void)format;
}

HostContext* acquire_sibling(const Siblings* self, int index) {
  HostContext *own = self->own, *found = NULL;
  if (!self->is_reachable) return index ? NULL : own;
  // A failure's message would be kept, and put ahead of the app's next error.
  void (*report_error)(HostContext*, const char*, ...) = own->report_error;
  own->report_error = say_nothing;
  Status status = own->acquire_subgraph(own, index, &found);
  own->report_error = report_error;
  return status == STATUS_OK ? found : NULL;
}

void release_sibling(const Siblings* self, int index) {
  // Releasing the own subgraph would end the delegate's access to it.
  if (index != self->own_index) self->own->release_subgraph(self->own, index);
}

HostContext* sibling_at(const Siblings* self, int index) {
  HostContext* found = acquire_sibling(self, index);
  if (found) release_sibling(self, index);
  return found;
}

Siblings siblings_of(HostContext* own) {
  uintptr_t known = (uintptr_t)own->resize_tensor;
  Siblings self = {.own = own, .own_index = NONE};
  self.is_reachable = is_near((uintptr_t)own->acquire_subgraph, known) &&
                      is_near((uintptr_t)own->release_subgraph, known);
  for (HostContext* found; (found = acquire_sibling(&self, self.count)); self.count++) {
    if (found == own) self.own_index = self.count;
    release_sibling(&self, self.count);
  }
  return self.own_index == NONE ? (Siblings){.own = own, .count = 1} : self;
}

// The interpreter may have struck out an input that nothing reads.
static bool lists(IntVector vector, Span exported) {
  bool is_vector = vector.begin % sizeof(int) == 0 && vector.end <= vector.capacity &&
                   vector.capacity - vector.begin < SAME_LIBRARY;
  if (!is_vector || vector.end - vector.begin != (uintptr_t)exported.nbytes) return false;
  if (!vector.begin) return !exported.nbytes;
  const int* found = (const int*)vector.begin;
  EACH(int, wanted, exported) {
    if (*found != *wanted && *found != NONE) return false;
    found++;
  }
  return true;
}

// The C interface has no call for these lists, so they are read from the C++ object. That holds the
// context, and further on the vectors of nodes, inputs and outputs.
bool has_same_io(const Siblings* self, int index, const Subgraph* exported) {
  HostContext* other = sibling_at(self, index);
  HostNode* first_node;
  Registration* registration;
  if (!other || self->own->get_node(self->own, 0, &first_node, &registration)) return false;
  const uintptr_t* words = (const uintptr_t*)(self->own + 1);
  for (int at = 0; at < SEARCHED_WORDS; at++) {
    if (words[at] != (uintptr_t)first_node) continue;
    const IntVector* io = (const IntVector*)((const uintptr_t*)(other + 1) + at + NODES_TO_IO);
    return lists(io[0], exported->inputs) && lists(io[1], exported->outputs);
  }
  return false;
}
