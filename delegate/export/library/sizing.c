#include "sizing.h"

static float float_of(int64_t bits) {
  union {
    int32_t bits;
    float number;
  } both = {.bits = (int32_t)bits};
  return both.number;
}

static int64_t bits_of(float number) {
  union {
    float number;
    int32_t bits;
  } both = {.number = number};
  return both.bits;
}

static int64_t saturating_sum(int64_t a, int64_t b) {
  int64_t sum;
  return !__builtin_add_overflow(a, b, &sum) ? sum : a < 0 ? INT64_MIN : INT64_MAX;
}

static int64_t saturating_product(int64_t a, int64_t b) {
  int64_t product;
  if (!__builtin_mul_overflow(a, b, &product)) return product;
  return (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
}

static int64_t to_integer(float number) {
  if (number < (float)INT32_MIN) return INT32_MIN;
  return number < -(float)INT32_MIN ? (int64_t)number : INT32_MAX;  // NaN gives the largest too
}

static int64_t apply(Operator operation, int64_t a, int64_t b) {
  switch (operation) {
    case ADD:
      return saturating_sum(a, b);
    case MULTIPLY:
      return saturating_product(a, b);
    case DIVIDE:
      return b > 0 ? a / b - (a % b < 0) : 0;
    case MINIMUM:
      return a < b ? a : b;
    case MAXIMUM:
      return a > b ? a : b;
    case TO_FLOAT:
      return bits_of((float)(double)a);  // NumPy too rounds twice
    case TO_INTEGER:
      return to_integer(float_of(a));
    case FLOAT_ADD:
      return bits_of(float_of(a) + float_of(b));
    case FLOAT_MULTIPLY:
      return bits_of(float_of(a) * float_of(b));
    case FLOAT_DIVIDE:
      return bits_of(float_of(a) / float_of(b));
    case FLOAT_SQRT:
      return bits_of(__builtin_sqrtf(float_of(a)));
    case FLOAT_FLOOR:
      return bits_of(__builtin_floorf(float_of(a)));
    default:
      return bits_of(__builtin_rintf(float_of(a)));
  }
}

// An element of one byte is a truth, and a float is read as its bits.
static int64_t element_of(const Input* input, int64_t position) {
  int64_t count = 1, wide;
  int32_t narrow;
  for (int axis = 0; axis < input->rank; axis++) count *= input->extents[axis];
  if (position >= count) return 0;
  const uint8_t* element = (const uint8_t*)input->data + position * input->itemsize;
  if (input->itemsize == sizeof wide) return memcpy(&wide, element, sizeof wide), wide;
  if (input->itemsize == sizeof narrow) return memcpy(&narrow, element, sizeof narrow), narrow;
  return *element != 0;
}

static const Formula* formulas_of(const Sizing* self) {
  return ROWS(Formula, self->executable, self->executable->formulas);
}

static int64_t formula_count(const Sizing* self) {
  return COUNT(Formula, self->executable->formulas);
}

// With inputs it starts a call. Without, it follows the STATE registers, and no room grows.
static void compute(Sizing* self, const Input* inputs) {
  int64_t* registers = self->registers;
  const Formula* formulas = formulas_of(self);
  for (int64_t at = inputs ? 0 : self->first_state, end = formula_count(self); at < end; at++) {
    int64_t operation = formulas[at].operation, a = formulas[at].a, b = formulas[at].b;
    if (operation >= ADD) {
      registers[at] = apply((Operator)operation, registers[a], registers[b]);
    } else if (operation == CONSTANT) {
      registers[at] = a;
    } else if (!inputs) {
      continue;
    } else if (operation == EXTENT) {
      registers[at] = inputs[a].extents[b];
    } else if (operation == ELEMENT) {
      registers[at] = element_of(&inputs[a], b);
    } else if (operation == STATE) {
      registers[at] = 0;
    } else if (registers[at] < registers[a]) {
      registers[at] = registers[a];
    }
  }
}

bool open_sizing(Sizing* self, const Executable* executable) {
  *self = (Sizing){.executable = executable};
  if (!properties_of(executable)->is_resizable) return true;
  int64_t count = formula_count(self);
  while (self->first_state < count && formulas_of(self)[self->first_state].operation != STATE) {
    self->first_state++;
  }
  // Each assignment has a word after the registers, for its value while the others are read.
  count += COUNT(Assignment, executable->assignments);
  return (self->registers = calloc((size_t)count + 1, sizeof(int64_t))) != NULL;
}

void close_sizing(Sizing* self) { free(self->registers); }

bool start_sizing(Sizing* self, const Input* inputs) {
  const Executable* executable = self->executable;
  if (!self->registers) return true;
  compute(self, inputs);
  bool suits = admits_block(self, WHOLE_CALL);
  FOR_EACH(TensorInfo, tensor, executable, executable->input_tensors) {
    const int64_t* shape = ROWS(int64_t, executable, tensor->shape);
    for (int axis = 0; axis < inputs->rank; axis++) {
      suits &= inputs->extents[axis] == self->registers[shape[axis]];
    }
    inputs++;
  }
  if (!suits) empty_rooms(self);
  return suits;
}

bool admits_block(const Sizing* self, int64_t block) {
  FOR_EACH(Guard, guard, self->executable, self->executable->guards) {
    if (guard->block == block && self->registers[guard->value] < 0) return false;
  }
  return true;
}

bool assign_states(Sizing* self, int64_t block) {
  const Executable* executable = self->executable;
  int64_t *values = self->registers + formula_count(self), count = 0;
  FOR_EACH(Assignment, each, executable, executable->assignments) {
    if (each->block == block) values[count++] = self->registers[each->value];
  }
  FOR_EACH(Assignment, each, executable, executable->assignments) {
    if (each->block == block) self->registers[each->state] = *values++;
  }
  if (count) compute(self, NULL);
  return count > 0;
}

bool make_room(Sizing* self) {
  const Formula* formulas = formulas_of(self);
  int64_t *registers = self->registers, count = formula_count(self);
  bool is_cramped = false;
  for (int64_t at = self->first_state; at < count; at++) {
    is_cramped |= formulas[at].operation == ROOM && registers[formulas[at].a] > registers[at];
  }
  for (int64_t at = self->first_state; is_cramped && at < count; at++) {
    if (formulas[at].operation != ROOM) continue;
    registers[at] = apply(MAXIMUM, registers[at], saturating_product(registers[formulas[at].a], 2));
  }
  return is_cramped;
}

void empty_rooms(Sizing* self) {
  for (int64_t at = self->first_state; at < formula_count(self); at++) {
    if (formulas_of(self)[at].operation == ROOM) self->registers[at] = 0;
  }
}
