// What is digested here must not depend on the interpreter's version, on the present shapes or on
// other delegates. identity.py digests the same, in the same order.
#include "identity.h"

#include "digest.h"

enum { HIGHEST_PLAUSIBLE_CODE = 64, LONGEST_LIST = 8 };

typedef struct {
  Digest graph, weights;
} Digests;

// It follows no pointer, so it is safe on structs of any other layout.
static bool has_known_layout(const HostContext* context) {
  for (size_t index = 0; index < context->tensor_count; index++) {
    const HostTensor* tensor = &context->tensors[index];
    bool is_plausible = (unsigned)tensor->type < HIGHEST_PLAUSIBLE_CODE &&
                        (unsigned)tensor->allocation_type < HIGHEST_PLAUSIBLE_CODE &&
                        (tensor->buffer_handle == NO_BUFFER_HANDLE || tensor->delegate) &&
                        tensor->is_variable <= 1 && tensor->data_is_stale <= 1;
    if (!is_plausible) return false;
  }
  return true;
}

static void digest_array(Digest* digest, const IntArray* array) {
  digest_bytes(digest, array ? array->data : NULL, (size_t)size_of(array) * sizeof(int));
}

static void digest_text(Digest* digest, const char* text) {
  digest_bytes(digest, text, text ? strlen(text) : 0);
}

// Some interpreters keep equal values once. Returns whether they differ.
static bool digest_per_channel(Digest* digest, const IntArray* array) {
  size_t count = (size_t)size_of(array);
  if (count > 1 && !memcmp(array->data, array->data + 1, (count - 1) * sizeof(int))) count = 1;
  digest_bytes(digest, array ? array->data : NULL, count * sizeof(int));
  return count > 1;
}

static void digest_quantization(Digest* digest, const HostTensor* tensor) {
  int kind = tensor->quantization ? tensor->quantization_type : 0;
  digest_number(digest, kind);
  if (kind == AFFINE_QUANTIZATION) {
    const AffineQuantization* affine = tensor->quantization;
    bool varies = digest_per_channel(digest, affine->scales);
    varies |= digest_per_channel(digest, affine->zero_points);
    digest_number(digest, varies ? affine->axis : 0);
  } else if (kind == BLOCKWISE_QUANTIZATION) {
    const BlockwiseQuantization* blockwise = tensor->quantization;
    digest_number(digest, blockwise->scales);
    digest_number(digest, blockwise->size);
  }
}

static void digest_constant(Digests* digests, const HostTensor* tensor) {
  digest_number(&digests->graph, tensor->type);
  digest_array(&digests->graph, tensor->dims);
  digest_bytes(&digests->weights, tensor->data, tensor->data ? tensor->bytes : 0);
  const Sparsity* sparsity = tensor->sparsity;
  if (!sparsity) return;
  digest_array(&digests->weights, sparsity->traversal_order);
  digest_array(&digests->weights, sparsity->block_map);
  for (int at = 0; at < sparsity->level_count; at++) {
    const SparseLevel* level = &sparsity->levels[at];
    digest_number(&digests->weights, level->dense_size);
    digest_array(&digests->weights, level->is_sparse ? level->segments : NULL);
    digest_array(&digests->weights, level->is_sparse ? level->indices : NULL);
  }
}

static void digest_tensors(Digests* digests, const HostContext* context, const IntArray* indices,
                           bool with_shapes) {
  digest_array(&digests->graph, indices);
  for (int at = 0; at < size_of(indices); at++) {
    if ((size_t)indices->data[at] >= context->tensor_count) continue;  // it is optional
    const HostTensor* tensor = &context->tensors[indices->data[at]];
    digest_number(&digests->graph, 2 * tensor->type + tensor->is_variable);
    if (with_shapes) digest_array(&digests->graph, tensor->dims);
    digest_quantization(&digests->weights, tensor);
  }
}

static void digest_field(Digest* digest, const OptionField* field, const uint8_t* options) {
  const uint8_t* value = options + field->offset;
  size_t nbytes = (size_t)field->nbytes;
  if (field->kind == TEXT) {
    digest_text(digest, *(const char* const*)value);
  } else if (field->kind == FLOATS) {
    const struct {
      int count;
      const float* items;
    }* span = (const void*)value;
    digest_bytes(digest, span->items, span->count > 0 ? (size_t)span->count * sizeof(float) : 0);
  } else if (field->kind == LIST) {
    int count = *(const int*)(value + LONGEST_LIST * nbytes);
    digest_bytes(digest, value, count < 0 || count > LONGEST_LIST ? 0 : (size_t)count * nbytes);
  } else {
    digest_bytes(digest, value, nbytes);
  }
}

static void digest_node(Digests* digests, const HostContext* context, const HostNode* node,
                        const Registration* registration) {
  int op = registration->builtin_code;
  digest_number(&digests->graph, op);
  if (op == OP_CUSTOM) {
    digest_text(&digests->graph, registration->custom_name);
    size_t nbytes = node->custom_data ? (size_t)node->custom_data_size : 0;
    digest_bytes(&digests->graph, node->custom_data, nbytes);
  }
  EACH(OptionField, field, MANIFEST->option_fields) {
    if (field->op != op || !node->builtin_data || registration->version < field->since) continue;
    digest_field(&digests->graph, field, node->builtin_data);
  }
  digest_tensors(digests, context, node->inputs, false);
  // The stored shape of a read is all that gives a variable's size.
  digest_tensors(digests, context, node->outputs, op == OP_READ_VARIABLE);
  digest_tensors(digests, context, node->intermediates, false);
}

// The file's nodes stay when a delegate takes them, and delegates' own come after them all.
static bool digest_subgraph(Digests* digests, HostContext* context) {
  IntArray* plan;
  if (context->get_execution_plan(context, &plan)) return false;
  int last = NONE, count = 0;
  for (int at = 0; at < plan->size; at++) last = plan->data[at] > last ? plan->data[at] : last;
  for (; count <= last; count++) {
    HostNode* node;
    Registration* registration;
    if (context->get_node(context, count, &node, &registration)) return false;
    if (registration->builtin_code == OP_DELEGATE) break;
    digest_node(digests, context, node, registration);
  }
  digest_number(&digests->graph, count);
  for (size_t index = 0; index < context->tensor_count; index++) {
    if (context->tensors[index].allocation_type != CONSTANT_MEMORY) continue;
    digest_number(&digests->graph, (int64_t)index);
    digest_constant(digests, &context->tensors[index]);
  }
  return true;
}

static bool digest_model(Digests* digests, const Siblings* siblings, Problem* problem) {
  for (int index = 0; index < siblings->count; index++) {
    HostContext* context = acquire_sibling(siblings, index);
    bool is_known = context && has_known_layout(context) && digest_subgraph(digests, context);
    if (context) release_sibling(siblings, index);
    if (!is_known) return fail(problem, "this interpreter has structs that we do not know");
  }
  digest_number(&digests->graph, siblings->count);
  return true;
}

static bool has_same_bodies(const Siblings* siblings, const Model* model) {
  for (int index = 0; index < siblings->count; index++) {
    const Subgraph* subgraph = LISTED(Subgraph, model->subgraphs) + index;
    if (subgraph->is_body && !has_same_io(siblings, index, subgraph)) return false;
  }
  return true;
}

static bool has_stored_shape(const HostContext* context, const TensorDetail* detail) {
  if ((size_t)detail->index >= context->tensor_count) return false;
  const IntArray* dims = context->tensors[detail->index].dims;
  size_t nbytes = (size_t)detail->shape.nbytes;
  return (size_t)size_of(dims) * sizeof(int) == nbytes &&
         (!nbytes || !memcmp(dims->data, LISTED(int, detail->shape), nbytes));
}

// One network may have been converted twice, for other shapes or with other outputs.
static int likeness(const Siblings* siblings, const Model* model) {
  const Subgraph* first = LISTED(Subgraph, model->subgraphs);
  bool has_shapes = true;
  for (int index = 0; index < siblings->count; index++) {
    const HostContext* context = sibling_at(siblings, index);
    EACH(TensorDetail, detail, first[index].tensors)
    has_shapes &= has_stored_shape(context, detail);
  }
  return 2 * (siblings->is_reachable && has_same_io(siblings, 0, first)) + has_shapes;
}

void refuse_model(Problem* problem, const char* reason) {
  fail(problem, "%s; the library was exported for", reason);
  EACH(Model, model, MANIFEST->models) elaborate(problem, " %s", TEXT_OF(model->name));
}

const Model* identify(const Siblings* siblings, Problem* problem) {
  Digests digests = {0};
  if (!digest_model(&digests, siblings, problem)) return NULL;
  const char* reason = "this model has another graph";
  const Model* found = NULL;
  EACH(Model, model, MANIFEST->models) {
    if (!siblings->is_reachable && COUNT(Subgraph, model->subgraphs) > 1) {
      reason = "this interpreter does not let a delegate see other subgraphs";
    } else if (digests.graph != (Digest)model->graph_digest) {
      continue;
    } else if (digests.weights != (Digest)model->weights_digest) {
      reason = "this model has other weights";
    } else if (!has_same_bodies(siblings, model)) {
      reason = "this model's subgraphs do not show the same inputs and outputs";
    } else if (!found || likeness(siblings, model) > likeness(siblings, found)) {
      found = model;
    }
  }
  if (!found) refuse_model(problem, reason);
  return found;
}
