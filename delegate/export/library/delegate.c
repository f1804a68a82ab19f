#include "delegate.h"

#include "claim.h"
#include "identity.h"
#include "levels.h"
#include "lock.h"
#include "session.h"

// An interpreter's variables. They outlast its nodes, which a resize can free. So one of its
// resource tensors carries a buffer handle of ours, which it gives back when it is destroyed.
typedef struct Tied {
  struct Tied* next;
  const HostContext* holder;
  Variables* variables;
} Tied;

typedef struct {
  HostDelegate host;
  Options options;
  Selector* selector;
  Problem failure;
  _Atomic int64_t users;
  Lock lock;
  Tied* tied;
} Delegate;

// One application of the delegate to a subgraph. The interpreter calls back with the delegate
// alone, so each node starts blank, and gets its session afterwards.
typedef struct {
  Delegate* delegate;
  Siblings siblings;
  const Model* model;
  const Subgraph* subgraph;
  IntArray* nodes;
  Settings settings;
  Problem problem;
} Offer;

typedef struct {
  Delegate* delegate;
  Session* session;
} Node;

static void* init_node(HostContext* context, const char* params, size_t zero) {
  (void)context;
  (void)zero;
  Node* node = calloc(1, sizeof *node);
  if (!node) return NULL;
  node->delegate = ((const DelegateParams*)(const void*)params)->delegate->data;
  node->delegate->users++;
  return node;
}

static void free_node(HostContext* context, void* user_data) {
  (void)context;
  Node* node = user_data;
  if (!node) return;
  free_session(node->session);
  release_delegate(&node->delegate->host);
  free(node);
}

static Status report(HostContext* context, const Problem* problem) {
  context->report_error(context, "delegate: %s", problem->text);
  return STATUS_ERROR;
}

static Status prepare_node(HostContext* context, HostNode* node) {
  Problem problem;
  Session* session = ((Node*)node->user_data)->session;
  return prepare_session(session, context, &problem) ? STATUS_OK : report(context, &problem);
}

static Status invoke_node(HostContext* context, HostNode* node) {
  Problem problem;
  Session* session = ((Node*)node->user_data)->session;
  return invoke_session(session, context, &problem) ? report(context, &problem) : STATUS_OK;
}

static const Registration REGISTRATION = {.init = init_node,
                                          .free = free_node,
                                          .prepare = prepare_node,
                                          .invoke = invoke_node,
                                          .custom_name = "GpuDelegate",
                                          .version = 1};

static Tied** link_to(Delegate* self, const HostContext* holder) {
  Tied** link = &self->tied;
  while (*link && (*link)->holder != holder) link = &(*link)->next;
  return link;
}

static Variables* variables_in(Delegate* self, const HostContext* holder) {
  lock(&self->lock);
  Tied* tied = *link_to(self, holder);
  unlock(&self->lock);
  return tied ? tied->variables : NULL;
}

static void untie_variables(HostContext* holder, HostDelegate* delegate, int* handle) {
  Delegate* self = delegate->data;
  *handle = NO_BUFFER_HANDLE;
  lock(&self->lock);
  Tied **link = link_to(self, holder), *tied = *link;
  if (tied) *link = tied->next;
  unlock(&self->lock);
  if (!tied) return;
  free_variables(tied->variables);
  free(tied);
  release_delegate(delegate);
}

static bool has_variables(const Model* model) { return model->holder_tensor != NONE; }

// They are ours in all subgraphs or in none, so the first that we have nodes in decides.
static bool tie_variables(Offer* offer) {
  Delegate* self = offer->delegate;
  for (const Subgraph* x = LISTED(Subgraph, offer->model->subgraphs); x < offer->subgraph; x++) {
    if (x->partitions.nbytes) return fail(&offer->problem, "the model's variables are not ours");
  }
  HostContext* holder = sibling_at(&offer->siblings, (int)offer->model->holder_subgraph);
  HostTensor* tensor = &holder->tensors[offer->model->holder_tensor];
  if (tensor->delegate) return fail(&offer->problem, "another delegate has the model's variables");
  Tied* tied = malloc(sizeof *tied);
  Variables* variables = tied ? new_variables(offer->model) : NULL;
  if (!variables) return free(tied), out_of_memory(&offer->problem);
  lock(&self->lock);
  *tied = (Tied){self->tied, holder, variables};
  self->tied = tied;
  unlock(&self->lock);
  self->users++;
  tensor->delegate = &self->host;
  tensor->buffer_handle = 0;
  offer->settings.variables = variables;
  return true;
}

// The variables that this delegate already keeps for the interpreter, if any.
static Variables* earlier_variables(Offer* offer) {
  for (int index = 0; index < offer->siblings.count; index++) {
    Variables* found = variables_in(offer->delegate, sibling_at(&offer->siblings, index));
    if (found) return found;
  }
  return NULL;
}

// Counts the nodes that the options allow in all subgraphs, and fails if they allow none.
static bool count_nodes(Offer* offer, int64_t* count) {
  const Options* options = &offer->delegate->options;
  const char* reason = NULL;
  *count = 0;
  EACH(Subgraph, subgraph, offer->model->subgraphs) {
    if (!subgraph->partitions.nbytes) continue;
    IntArray* nodes = claimed_nodes(subgraph, options);
    if (!nodes) return out_of_memory(&offer->problem);
    *count += nodes->size;
    free(nodes);
    EACH(Partition, partition, subgraph->partitions) {
      const char* own = reason_to_leave(subgraph, partition, options);
      reason = own ? own : reason;
      *count += own ? 0 : partition->inner_nodes;
    }
  }
  bool takes_nothing = reason && (!*count || has_variables(offer->model));
  return !takes_nothing || fail(&offer->problem, "%s", reason);
}

// Settles what to take, and changes nothing in the interpreter's graph.
static bool consider(Offer* offer, int64_t* count) {
  Problem* problem = &offer->problem;
  if (!choose_level(&offer->settings.level, problem)) return false;
  if (!(offer->model = identify(&offer->siblings, problem))) return false;
  if (!count_nodes(offer, count)) return false;
  offer->subgraph = LISTED(Subgraph, offer->model->subgraphs) + offer->siblings.own_index;
  offer->nodes = claimed_nodes(offer->subgraph, &offer->delegate->options);
  if (!offer->nodes) return out_of_memory(problem);
  if (!offer->nodes->size) return true;
  return check_partitions(offer->siblings.own, offer->subgraph, offer->nodes, problem) &&
         (!has_variables(offer->model) || offer->settings.variables || tie_variables(offer));
}

static const uint8_t** find_sources(const Offer* offer) {
  size_t count = (size_t)COUNT(Source, offer->model->sources);
  const uint8_t** sources = calloc(count + 1, sizeof *sources);
  for (size_t at = 0; sources && at < count; at++) {
    const Source* source = LISTED(Source, offer->model->sources) + at;
    const HostContext* context = sibling_at(&offer->siblings, (int)source->subgraph);
    sources[at] = (const uint8_t*)context->tensors[source->tensor].data + source->offset;
  }
  return sources;
}

static bool open_sessions(Offer* offer, const ModelData* data) {
  HostContext* context = offer->siblings.own;
  IntArray* plan;
  if (context->get_execution_plan(context, &plan)) return false;
  for (int at = 0; at < plan->size; at++) {
    HostNode* found;
    Registration* registration;
    if (context->get_node(context, plan->data[at], &found, &registration)) return false;
    if (registration->init != init_node) continue;
    Node* node = found->user_data;
    if (node && node->session) continue;  // of another of our delegates
    const DelegateParams* params = (const void*)found->builtin_data;
    const Partition* partition = partition_for(offer->subgraph, params);
    if (!node || !partition) return false;
    if (!(node->session = new_session(data, partition, &offer->settings))) return false;
  }
  return true;
}

static bool take_nodes(Offer* offer) {
  ModelData data = {offer->model, find_sources(offer)};
  if (!data.sources) return out_of_memory(&offer->problem);
  bool is_done = replace_nodes(offer->siblings.own, offer->subgraph, offer->nodes, REGISTRATION,
                               &offer->delegate->host, &offer->problem) &&
                 (open_sessions(offer, &data) || out_of_memory(&offer->problem));
  free(data.sources);
  return is_done;
}

// Whether any model has nodes for us in such a subgraph. Most subgraphs then cost no digest.
static bool might_take(const Siblings* siblings) {
  EACH(Model, model, MANIFEST->models) {
    if (COUNT(Subgraph, model->subgraphs) != siblings->count) continue;
    if (LISTED(Subgraph, model->subgraphs)[siblings->own_index].partitions.nbytes) return true;
  }
  return false;
}

static Status apply(HostContext* context, HostDelegate* delegate) {
  Delegate* self = delegate->data;
  if (!self->selector) return report(context, &self->failure);
  Offer offer = {.delegate = self, .siblings = siblings_of(context)};
  bool is_main = offer.siblings.own_index == 0;
  if (!is_main && !might_take(&offer.siblings)) return STATUS_OK;
  offer.settings = (Settings){
      .threads = self->options.threads ? self->options.threads : context->recommended_num_threads,
      .selector = self->selector,
      .variables = earlier_variables(&offer)};
  bool accepts = consider(&offer, &offer.settings.nodes);
  // Once the variables are ours, the interpreter's own kernels would miss their values.
  bool is_done = accepts ? !offer.nodes->size || take_nodes(&offer) : !offer.settings.variables;
  free(offer.nodes);
  if (!is_done) return report(context, &offer.problem);
  if (accepts && !offer.settings.nodes) {
    say(self->selector, "0 of %d nodes", (int)offer.model->node_count);
  } else if (!accepts && (is_main || offer.subgraph)) {
    const char* part = is_main ? "" : " of a signature";
    say(self->selector, "taking no nodes%s, as %s", part, offer.problem.text);
  }
  return STATUS_OK;
}

HostDelegate* new_delegate(const Options* options, const Problem* failure) {
  Delegate* self = calloc(1, sizeof *self);
  if (!self) return NULL;
  self->host = (HostDelegate){.data = self,
                              .prepare = apply,
                              .free_buffer_handle = untie_variables,
                              .flags = ALLOW_DYNAMIC_TENSORS};
  self->options = *options;
  self->users = 1;
  if (failure) self->failure = *failure;
  if (!failure) self->selector = new_selector(options, &self->failure);
  return &self->host;
}

void release_delegate(HostDelegate* delegate) {
  Delegate* self = delegate ? delegate->data : NULL;
  if (!self || --self->users) return;
  free_selector(self->selector);
  free(self);
}

const Options* options_of(const HostDelegate* delegate) {
  return delegate && delegate->prepare == apply ? &((Delegate*)delegate->data)->options : NULL;
}

Selector* selector_of(const HostDelegate* delegate) {
  return ((const Delegate*)delegate->data)->selector;
}

const char* failure_of(const HostDelegate* delegate) {
  return selector_of(delegate) ? NULL : ((const Delegate*)delegate->data)->failure.text;
}
