// What was exported: the models, their partitions and their plans. manifest.py writes it.
//
// Every offset counts from the start of `manifest`, and every text ends in a zero.
#pragma once

#include "executable.h"

typedef struct {
  Span levels;         // a Level each, the best first. A GPU's levels are numbered after them.
  Span models;         // a Model each
  Span option_fields;  // an OptionField each, in the order of their ops
  int64_t float16;     // whether there are plans in float16
  Span gpu_tables;     // one GpuTables
} Manifest;

typedef struct {
  Span name;
} Level;

typedef enum { BYTES, LIST, TEXT, FLOATS } FieldKind;

// A field of an op's options that the compiler reads.
typedef struct {
  int64_t op, since;  // the first version of the op that has it
  int64_t kind, offset;
  int64_t nbytes;  // of the field, or of one item of a list
} OptionField;

typedef struct {
  Span name;  // of its file
  int64_t file_bytes, file_digest, graph_digest, weights_digest;
  int64_t node_count, nodes_left;  // in all its subgraphs
  Span subgraphs;                  // a Subgraph each
  Span recipes;                    // the book that packing.c reads
  Span sources;                    // a Source each
  Span variables;                  // a Variable each
  // The resource tensor that an interpreter's variables are tied to, or NONE.
  int64_t holder_subgraph, holder_tensor;
  Span signatures;  // a Signature each
} Model;

// A range of the model's file, and the constant tensor that has it.
typedef struct {
  int64_t file_offset, subgraph, tensor, offset;
} Source;

typedef struct {
  Span name;
  int64_t nbytes;
} Variable;

typedef struct {
  int64_t node_count, tensor_count;
  int64_t is_body;  // whether a node runs it, so that the order of its inputs and outputs counts
  Span inputs, outputs;  // the tensors' indices, as ints
  Span partitions;       // a Partition each
  Span waits;            // a Wait each
  Span first_values;     // a FirstValue for each variable that it sets, if CALL_ONCE runs it
  int64_t is_exported;
  Span tensors;  // a TensorDetail for each input, output and variable tensor
} Subgraph;

// A tensor for a node to wait for, which steers the interpreter's partitioner.
typedef struct {
  int64_t node, tensor;
} Wait;

typedef struct {
  int64_t variable, recipe;  // its bytes are repeated until the variable is full
} FirstValue;

typedef struct {
  Span nodes, results;  // ints, as the interpreter's partitioner lists them
  Span folded_nodes;    // of other partitions, which the interpreter needs if this one is left
  int64_t work;         // how many of its nodes have any at run time
  int64_t inner_nodes;  // how many the subgraphs that they run have
  int64_t is_quantized, rounds_inputs, pays_for_copies;
  // Whether a shape arrives as data, and whether a loop decides an output's.
  int64_t needs_values, has_late_outputs;
  Span calls;  // the subgraphs whose first values are due before it runs
  Span ports;  // a Port for each input, and then each output
  int64_t input_count;
  Span plans;   // a Plan each, the most special first
  Span trials;  // a Trial each, if there are plans for GPUs
  Span shapes;  // the text that says which were exported
} Partition;

typedef struct {
  int64_t tensor, variable;  // one of them is NONE
  int64_t itemsize;
} Port;

typedef struct {
  int64_t level, float16;
  int64_t trial, slot;  // the second is a digest that names its files in the cache
  // It has no code and no constants' content. The processor's has functions that are numbered as
  // in `kernels`. A GPU's is deflated, and `functions` has the number of each one's text.
  Span executable;
  int64_t executable_bytes, prelude, source_digest;
  Span functions;
  Span recipes;  // for each of the executable's constants
  Span inputs;   // a PlanInput for each of the partition's
  Span tables;   // the source of each further input that the executable has
  Span outputs;  // a PlanOutput for each of the partition's
} Plan;

typedef struct {
  int64_t low, high;
} Bounds;

typedef struct {
  int64_t position;  // among the executable's inputs, or NONE
  Span bounds;       // for each axis
  Span expected;     // the bytes that it was compiled for, if they decide a shape
} PlanInput;

typedef struct {
  int64_t position;  // among the executable's outputs, or NONE for a constant
  int64_t recipe;    // of that constant, or NONE if it is empty
  Span shape;        // in registers, if the executable is resizable
} PlanOutput;

// A call on which a GPU is compared with the CPU, and timed.
typedef struct {
  int64_t work;        // in operations
  int64_t has_inputs;  // if none could be made up, the first call's are used
  Span inputs;         // a TrialInput for each of the partition's
  Span outputs;        // a TrialOutput for each of the partition's
} Trial;

typedef struct {
  Span shape;   // ints
  Span values;  // if they decide a shape
  // Otherwise it has random numbers of `unit` bytes each: one of `span`, from `low` up.
  int64_t nbytes, unit, low, span;
} TrialInput;

typedef enum { FLOATING, SIGNED, UNSIGNED } NumberKind;
enum { WHOLE_SHARE = 1 << 20 };

typedef struct {
  int64_t kind, unit, zero_point;
  int64_t step;  // by which each number may be off
  int64_t is_continuous;
  int64_t shares[2];  // of its norm, by which it may be off in float32 and in float16, or NONE
} TrialOutput;

typedef struct {
  int64_t index, type, itemsize;
  Span name, shape;  // its extents are ints
  Span scale;        // one float
  int64_t zero_point, is_variable;
  int64_t file_offset;  // of a constant's data, or NONE
} TensorDetail;

typedef struct {
  Span key;
  int64_t subgraph;
  Span inputs, outputs;  // a NamedTensor each
} Signature;

typedef struct {
  Span name;
  int64_t index;
} NamedTensor;

typedef void Kernel(uint64_t* table, int thread);

extern const uint8_t manifest[];
extern Kernel* const kernels[];

#define MANIFEST ((const Manifest*)manifest)
#define LISTED(Row, span) ROWS(Row, manifest, span)
#define EACH(Row, row, span) FOR_EACH(Row, row, manifest, span)
#define TEXT_OF(span) LISTED(char, span)
