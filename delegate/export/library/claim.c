#include "claim.h"

static bool has_int(const int* values, int64_t count, int64_t wanted) {
  for (int64_t at = 0; at < count; at++) {
    if (values[at] == wanted) return true;
  }
  return false;
}

static bool is_listed(Span span, int64_t wanted) {
  return has_int(LISTED(int, span), COUNT(int, span), wanted);
}

static const char* own_reason(const Partition* partition, const Options* options) {
  if (partition->is_quantized && !options->quantized_models_allowed) {
    return "it is quantized, and quantized_models_allowed is off";
  }
  if (partition->rounds_inputs && !options->dynamic_quantization_allowed) {
    return "it was exported with dynamic quantization, and dynamic_quantization_allowed is off";
  }
  return partition->work < options->min_nodes_per_partition
             ? "its partition is under min_nodes_per_partition"
             : NULL;
}

const char* reason_to_leave(const Subgraph* subgraph, const Partition* partition,
                            const Options* options) {
  const char* reason = own_reason(partition, options);
  int64_t ahead = 0;
  EACH(Partition, other, subgraph->partitions) {
    bool is_larger = other->work > partition->work;
    ahead += (is_larger || (other->work == partition->work && other < partition)) &&
             !own_reason(other, options);
  }
  if (reason || ahead < options->max_delegated_partitions) return reason;
  return "its partition is beyond max_delegated_partitions";
}

IntArray* claimed_nodes(const Subgraph* subgraph, const Options* options) {
  IntArray* nodes = new_int_array(subgraph->node_count);
  if (!nodes) return NULL;
  int* is_claimed = memset(nodes->data, 0, (size_t)nodes->size * sizeof(int));
  EACH(Partition, partition, subgraph->partitions) {
    if (reason_to_leave(subgraph, partition, options)) continue;
    EACH(int, node, partition->nodes) is_claimed[*node] = true;
  }
  EACH(Partition, partition, subgraph->partitions) {
    if (!reason_to_leave(subgraph, partition, options)) continue;
    EACH(int, node, partition->folded_nodes) is_claimed[*node] = false;
  }
  nodes->size = 0;
  for (int node = 0; node < subgraph->node_count; node++) {
    if (is_claimed[node]) nodes->data[nodes->size++] = node;
  }
  return nodes;
}

const Partition* partition_for(const Subgraph* subgraph, const DelegateParams* params) {
  EACH(Partition, partition, subgraph->partitions) {
    if (size_of(params->nodes) && is_listed(partition->nodes, params->nodes->data[0])) {
      return partition;
    }
  }
  return NULL;
}

// Whether the interpreter's partition has all the claimed nodes of ours, and wants the same of
// them.
static bool is_same(const HostContext* context, const DelegateParams* params,
                    const Partition* partition, const IntArray* claimed) {
  int count = 0;
  EACH(int, node, partition->nodes) {
    if (!has_int(claimed->data, claimed->size, *node)) continue;
    if (!has_int(params->nodes->data, params->nodes->size, *node)) return false;
    count++;
  }
  for (int at = 0; at < params->outputs->size; at++) {
    if (!is_listed(partition->results, params->outputs->data[at])) return false;
  }
  for (int64_t at = partition->input_count; at < COUNT(Port, partition->ports); at++) {
    int64_t index = LISTED(Port, partition->ports)[at].tensor;
    if (index == NONE || context->tensors[index].is_variable) continue;
    if (!has_int(params->outputs->data, params->outputs->size, index)) return false;
  }
  return count == params->nodes->size;
}

// The nodes that have one more input for a moment, which steers the interpreter's partitioner.
typedef struct {
  int64_t count;
  IntArray** originals;
} Waiting;

// The nodes move when the interpreter adds one, so they are looked up each time.
static HostNode* waiting_node(HostContext* context, const Subgraph* subgraph, int64_t at) {
  HostNode* node;
  Registration* registration;
  int index = (int)LISTED(Wait, subgraph->waits)[at].node;
  return context->get_node(context, index, &node, &registration) ? NULL : node;
}

static bool start_waiting(Waiting* self, HostContext* context, const Subgraph* subgraph) {
  size_t count = (size_t)COUNT(Wait, subgraph->waits);
  *self = (Waiting){.originals = calloc(count + 1, sizeof(IntArray*))};
  if (!self->originals) return false;
  EACH(Wait, wait, subgraph->waits) {
    HostNode* node = waiting_node(context, subgraph, self->count);
    IntArray* inputs = node ? new_int_array(node->inputs->size + 1) : NULL;
    if (!inputs) return false;
    memcpy(inputs->data, node->inputs->data, (size_t)node->inputs->size * sizeof(int));
    inputs->data[inputs->size - 1] = (int)wait->tensor;
    self->originals[self->count++] = node->inputs;
    node->inputs = inputs;
  }
  return true;
}

static void stop_waiting(Waiting* self, HostContext* context, const Subgraph* subgraph) {
  while (self->count--) {
    HostNode* node = waiting_node(context, subgraph, self->count);
    if (!node) continue;
    free(node->inputs);
    node->inputs = self->originals[self->count];
  }
  free(self->originals);
}

bool check_partitions(HostContext* context, const Subgraph* subgraph, const IntArray* nodes,
                      Problem* problem) {
  IntArray* plan;
  if (context->get_execution_plan(context, &plan)) return fail(problem, "GetExecutionPlan failed");
  for (int at = 0; at < nodes->size; at++) {
    if (!has_int(plan->data, plan->size, nodes->data[at])) {
      return fail(problem, "another delegate has taken node %d", nodes->data[at]);
    }
  }
  Waiting waiting;
  DelegateParams* found = NULL;
  int count = 0, total = 0;
  bool has_memory = start_waiting(&waiting, context, subgraph);
  bool are_same = has_memory && !context->preview_partitioning(context, nodes, &found, &count);
  stop_waiting(&waiting, context, subgraph);
  for (int at = 0; are_same && at < count; total += found[at++].nodes->size) {
    const Partition* partition = partition_for(subgraph, &found[at]);
    are_same = partition && is_same(context, &found[at], partition, nodes);
  }
  if (!has_memory) return out_of_memory(problem);
  return (are_same && total == nodes->size) ||
         fail(problem, "this model has other outputs, or this interpreter divides it another way");
}

bool replace_nodes(HostContext* context, const Subgraph* subgraph, const IntArray* nodes,
                   Registration registration, HostDelegate* delegate, Problem* problem) {
  Waiting waiting;
  bool has_memory = start_waiting(&waiting, context, subgraph);
  bool is_done = has_memory && !context->replace_nodes(context, registration, nodes, delegate);
  stop_waiting(&waiting, context, subgraph);
  if (!has_memory) return out_of_memory(problem);
  return is_done || fail(problem, "ReplaceNodeSubsetsWithDelegateKernels failed");
}
