// What the kernels take. softtarget_ext/_operands.py describes each field, and from_python.h has
// checked every shape, type and device: only the values of labels, samples and draws are left to
// check.
#pragma once

#include <cstdint>

namespace softtarget {

enum class DType : int { kFloat32, kBFloat16, kFloat16 };
enum class Reduction : int { kNone, kSum, kMean };
enum class Action : int { kRecord, kRead, kObserve };

constexpr int kMaxDraws = 256;
constexpr int32_t kNoLabel = -1;

struct Batch {
  const void* logits;          // [rows, classes]
  const int64_t* labels;       // [rows], or null
  const float* probabilities;  // [rows, classes], or null. With no labels either, it observes.
  const int64_t* samples;      // [rows]
  int rows;
  int classes;
  DType dtype;
  // Of the logits and their gradient, in elements. Only a sampled pass takes one above `classes`,
  // and it neither reads nor writes the padding. The last row may have none.
  int row_stride;
};

struct Rule {
  const float* rates;   // beta, gamma
  const float* weight;  // [classes], or null
  int burn_in;
  int update_every;
  int64_t ignore_index;
  float label_smoothing;
  bool starts_at_label;
  bool lagged;
  bool weighs_by_confidence;
  Action action;
};

// All null in a call that only updates the table.
struct Outputs {
  void* loss;      // [rows], or one value
  void* gradient;  // [rows, classes], in the logits' type; float32 for float16 logits
  float* factors;  // [2, rows]: scale, mass
  DType loss_dtype;
  Reduction reduction;
  float* metrics;  // [4, rows], or null: cross-entropy, is correct, entropy, had an average
};

// What a forward pass takes for either kind of table.
struct Forward {
  Batch batch;
  Rule rule;
  Outputs outputs;
};

// How many samples came back with another label, and the first of them.
struct LabelChanges {
  int64_t count, sample, before, after;
};

// Both null if labels are not checked. Without `changes`, the labels are only read.
struct LabelCheck {
  int32_t* labels;  // [samples]: each sample's last label, or kNoLabel
  LabelChanges* changes;
};

// With `has_labels`, each count of visits is followed by the sample's last label + 1, and so one
// cache line holds both. Without `changes`, the labels are only read.
struct DenseTable {
  float* ema;       // [samples, classes]
  int32_t* visits;  // [samples], `stride` apart
  int64_t samples;
  int stride;  // 1 or 2
  bool has_labels;
  LabelChanges* changes;
};

struct DenseForward : Forward {
  DenseTable table;
};

struct SampledTable {
  int32_t* drawn;   // [samples, draws]: classes, in any order
  int32_t* visits;  // [samples]
  int64_t samples;
  int draws;
  LabelCheck check;
};

// What each row would write to a sampled table. All null in a call that does not record.
struct Updates {
  int32_t* drawn;   // [rows, draws]
  int32_t* visits;  // [rows]; 0 for a row that is ignored or not finite, and so writes nothing
  int32_t* labels;  // [rows], or null if labels are not checked
};

// It only reads the table, which may hold just the rows that were gathered for the batch. So
// `batch.samples` are positions in it. `outputs.gradient` may be `batch.logits` itself.
struct SampledForward : Forward {
  SampledTable table;
  const int64_t* seeds;  // [rows]: the sample numbers that the draws are hashed from
  Updates updates;
};

// Writes the first update of each sample to the table.
struct Commit {
  const int64_t* samples;  // [rows]
  int rows;
  Updates updates;
  SampledTable table;
};

struct Transposition {
  const void* from;  // [matrices, rows, columns]
  void* to;          // [matrices, columns, rows]
  int matrices, rows, columns;
  DType dtype;
};

struct Backward {
  const void* gradient;  // as the forward pass left it
  const float* scale;    // [2, rows]: the factors. An ignored row has neither scale nor mass.
  const void* upstream;  // [rows], or one value
  void* result;          // may be `gradient` itself
  int rows;
  int classes;
  DType dtype;
  DType upstream_dtype;
  bool upstream_is_per_row;
  int row_stride;  // of `gradient` and `result`, as in Batch
};

}  // namespace softtarget
