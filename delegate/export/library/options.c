#include "options.h"

#include "manifest.h"

enum { CL_ONLY = 2, GL_ONLY = 4, ALL_FLAGS = 15, HIGHEST_PRIORITY = 3 };

typedef enum {
  BACKEND,
  DEVICE,
  PRECISION_LOSS,
  QUANTIZED_MODELS,
  DYNAMIC_QUANTIZATION,
  PREFERENCE,
  SERIALIZATION_DIR,
  MODEL_TOKEN,
  MAX_PARTITIONS,
  MIN_NODES,
  NUM_THREADS,
  CACHE,
  PROFILING,
  KEEP_TENSORS,
  STOCK_PRECISION_LOSS,
  STOCK_FLAGS,
  PRIORITY_1,
  PRIORITY_2,
  PRIORITY_3,
  KEY_COUNT,
} Key;

typedef struct {
  const char* text;
  int value;
} Word;

// Each list of words ends with what to say of a value that is none of them.
static const Word TRUTHS[] = {{"true", 1}, {"yes", 1}, {"on", 1}, {"false", 0},
                              {"no", 0},   {"off", 0}, {NULL, 0}, {"true or false", 0}};
static const Word BACKENDS[] = {
    {"unset", UNSET}, {"opencl", OPENCL}, {"opengl", OPENGL},
    {"cpu", CPU},     {"auto", AUTO},     {"vulkan", VULKAN},
    {"cuda", CUDA},   {"rocm", ROCM},     {"cl", OPENCL},
    {"gl", OPENGL},   {NULL, 0},          {"unset, auto, cpu or the name of a GPU backend", 0}};
static const Word PREFERENCES[] = {{"fast_single_answer", 0},
                                   {"sustained_speed", 1},
                                   {"balanced", 2},
                                   {"inference_preference_fast_single_answer", 0},
                                   {"inference_preference_sustained_speed", 1},
                                   {"inference_preference_balanced", 2},
                                   {NULL, 0},
                                   {"fast_single_answer, sustained_speed or balanced", 0}};
static const Word NO_WORDS[] = {{NULL, 0}, {"an integer in its range", 0}};
static const Word OFF[] = {{"false", 0},
                           {"no", 0},
                           {"off", 0},
                           {"[]", 0},
                           {"()", 0},
                           {NULL, 0},
                           {"off, as an exported library cannot look inside a partition", 0}};

static const struct {
  const char* name;
  const Word* words;  // or null for any text
  int64_t low, high;  // of a number
  bool is_optional;
} KEYS[KEY_COUNT] = {
    [BACKEND] = {"backend", BACKENDS, UNSET, ROCM, false},
    [DEVICE] = {"device", NULL, 0, 0, true},
    [PRECISION_LOSS] = {"precision_loss_allowed", TRUTHS, 0, 1, false},
    [QUANTIZED_MODELS] = {"quantized_models_allowed", TRUTHS, 0, 1, false},
    [DYNAMIC_QUANTIZATION] = {"dynamic_quantization_allowed", TRUTHS, 0, 1, false},
    [PREFERENCE] = {"inference_preference", PREFERENCES, 0, 2, false},
    [SERIALIZATION_DIR] = {"serialization_dir", NULL, 0, 0, true},
    [MODEL_TOKEN] = {"model_token", NULL, 0, 0, true},
    [MAX_PARTITIONS] = {"max_delegated_partitions", NO_WORDS, INT64_MIN, INT64_MAX, true},
    [MIN_NODES] = {"min_nodes_per_partition", NO_WORDS, 0, INT64_MAX, false},
    [NUM_THREADS] = {"num_threads", NO_WORDS, -1, INT32_MAX, true},
    [CACHE] = {"cache_allowed", TRUTHS, 0, 1, false},
    [PROFILING] = {"profiling", OFF, 0, 0, false},
    [KEEP_TENSORS] = {"keep_tensors", OFF, 1, 0, true},
    [STOCK_PRECISION_LOSS] = {"is_precision_loss_allowed", TRUTHS, INT64_MIN, INT64_MAX, false},
    [STOCK_FLAGS] = {"experimental_flags", NO_WORDS, 0, ALL_FLAGS, false},
    [PRIORITY_1] = {"inference_priority1", NO_WORDS, 0, HIGHEST_PRIORITY, false},
    [PRIORITY_2] = {"inference_priority2", NO_WORDS, 0, HIGHEST_PRIORITY, false},
    [PRIORITY_3] = {"inference_priority3", NO_WORDS, 0, HIGHEST_PRIORITY, false},
};

typedef struct {
  bool is_given[KEY_COUNT];
  int64_t values[KEY_COUNT];
  const char* texts[KEY_COUNT];
} Entries;

Options default_options(void) {
  return (Options){.precision_loss_allowed = MANIFEST->float16,
                   .quantized_models_allowed = true,
                   .dynamic_quantization_allowed = true,
                   .max_delegated_partitions = INT64_MAX};
}

static bool is_space(char character) { return character && strchr(" \t\r\n", character); }

static bool is_word(const char* text, size_t length, const char* word) {
  return length == strlen(word) && !strncasecmp(text, word, length);
}

static bool read_value(Entries* entries, Key key, const char* given, Problem* problem) {
  const char* text = given;
  while (is_space(*text)) text++;
  size_t length = strlen(text);
  while (length && is_space(text[length - 1])) length--;
  // Python's load_delegate passes each value through str(), so None arrives as "None".
  bool is_absent = KEYS[key].is_optional && (!length || is_word(text, length, "none"));
  const Word* word = KEYS[key].words;
  if (!is_absent) entries->texts[key] = given;
  if (is_absent || !word) return true;
  entries->is_given[key] = true;
  for (; word->text; word++) {
    if (is_word(text, length, word->text)) return entries->values[key] = word->value, true;
  }
  char* end;
  int64_t number = entries->values[key] = strtoll(text, &end, 10);
  bool is_in_range = number >= KEYS[key].low && number <= KEYS[key].high;
  if (length && end == text + length && is_in_range && (key != NUM_THREADS || number)) return true;
  return fail(problem, "option %s is '%s': it must be %s", KEYS[key].name, given, word[1].text);
}

static int64_t value_or(const Entries* entries, Key key, int64_t otherwise) {
  return entries->is_given[key] ? entries->values[key] : otherwise;
}

bool apply_stock_settings(Options* options, const StockSettings* stock, Problem* problem) {
  int64_t first = stock->priorities[0], second = stock->priorities[1], third = stock->priorities[2];
  bool is_in_range = first > 0 && (uint64_t)(first | second | third) <= HIGHEST_PRIORITY;
  if (!is_in_range || second == first ||
      (third && (!second || third == first || third == second))) {
    return fail(
        problem,
        "inference priorities must be different values from 1 to 3, with 0 only after them");
  }
  options->precision_loss_allowed = stock->is_precision_loss_allowed == -1
                                        ? first != MAX_PRECISION
                                        : stock->is_precision_loss_allowed != 0;
  options->quantized_models_allowed = stock->flags & ENABLE_QUANT;
  options->backend = stock->flags & CL_ONLY ? OPENCL : stock->flags & GL_ONLY ? OPENGL : UNSET;
  return true;
}

// Gives a key the value that one of the stock delegate's keys implies.
static bool imply(Entries* entries, Key source, Key key, int64_t value, Problem* problem) {
  if (!entries->is_given[source]) return true;
  if (value_or(entries, key, value) != value) {
    return fail(problem, "options %s and %s contradict each other", KEYS[source].name,
                KEYS[key].name);
  }
  entries->values[key] = value;
  return entries->is_given[key] = true;
}

static bool translate_stock_keys(Entries* entries, Problem* problem) {
  StockSettings stock = {value_or(entries, STOCK_PRECISION_LOSS, -1),
                         {value_or(entries, PRIORITY_1, MAX_PRECISION),
                          value_or(entries, PRIORITY_2, 0), value_or(entries, PRIORITY_3, 0)},
                         value_or(entries, STOCK_FLAGS, ENABLE_QUANT)};
  Key precision = stock.is_precision_loss_allowed == -1 ? PRIORITY_1 : STOCK_PRECISION_LOSS;
  Options meant = {0};
  return apply_stock_settings(&meant, &stock, problem) &&
         imply(entries, precision, PRECISION_LOSS, meant.precision_loss_allowed, problem) &&
         imply(entries, STOCK_FLAGS, QUANTIZED_MODELS, meant.quantized_models_allowed, problem) &&
         (meant.backend == UNSET || imply(entries, STOCK_FLAGS, BACKEND, meant.backend, problem));
}

static bool copy_text(char* target, size_t room, Key key, const char* text, Problem* problem) {
  return (size_t)snprintf(target, room, "%s", text ? text : "") < room ||
         fail(problem, "option %s is longer than %d bytes", KEYS[key].name, (int)room - 1);
}

static bool set_device(Options* options, const char* text, Problem* problem) {
  char* device = options->device;
  while (text && is_space(*text)) text++;
  if (!copy_text(device, sizeof options->device, DEVICE, text, problem)) return false;
  for (size_t end = strlen(device); end && is_space(device[end - 1]);) device[--end] = 0;
  return true;
}

bool set_serialization(Options* options, const char* folder, const char* token, Problem* problem) {
  if (token) digest_bytes(&options->model_token, token, strlen(token));
  return copy_text(options->serialization_dir, sizeof options->serialization_dir, SERIALIZATION_DIR,
                   folder, problem);
}

bool parse_options(Options* options, const char* const* keys, const char* const* values,
                   size_t count, Problem* problem) {
  Entries entries = {0};
  for (size_t at = 0; at < count; at++) {
    if (!keys || !values || !keys[at] || !values[at]) return fail(problem, "an option is null");
    Key key = 0;
    while (key < KEY_COUNT && strcmp(keys[at], KEYS[key].name)) key++;
    if (key == KEY_COUNT) return fail(problem, "unknown option '%s'", keys[at]);
    if (!read_value(&entries, key, values[at], problem)) return false;
  }
  if (!translate_stock_keys(&entries, problem)) return false;
  int64_t most = value_or(&entries, MAX_PARTITIONS, INT64_MAX);
  int64_t threads = value_or(&entries, NUM_THREADS, -1);
  *options = (Options){
      .backend = (Backend)value_or(&entries, BACKEND, UNSET),
      .precision_loss_allowed = value_or(&entries, PRECISION_LOSS, MANIFEST->float16),
      .quantized_models_allowed = value_or(&entries, QUANTIZED_MODELS, true),
      .dynamic_quantization_allowed = value_or(&entries, DYNAMIC_QUANTIZATION, true),
      .max_delegated_partitions = most > 1 ? most : 1,
      .min_nodes_per_partition = value_or(&entries, MIN_NODES, 0),
      .threads = threads > 0 ? (int)threads : 0,
  };
  const char* folder = value_or(&entries, CACHE, true) ? entries.texts[SERIALIZATION_DIR] : NULL;
  return set_device(options, entries.texts[DEVICE], problem) &&
         set_serialization(options, folder, entries.texts[MODEL_TOKEN], problem);
}

bool apply_environment(Options* options, Problem* problem) {
  const char* named = getenv("DELEGATE_BACKEND");
  Entries entries = {0};
  Problem cause;
  while (named && is_space(*named)) named++;
  if (!named || !*named || is_forced(options->backend)) return true;
  if (!read_value(&entries, BACKEND, named, &cause)) {
    return fail(problem, "DELEGATE_BACKEND: %s", cause.text);
  }
  options->backend = (Backend)entries.values[BACKEND];
  return true;
}

const char* backend_name(Backend backend) { return BACKENDS[backend].text; }
