// `cuda ORDER` sweeps the emulated CUDA kernels.
// `cuda ORDER DRAWS LABEL SAMPLE DRAW VISITS BETA` records a row of 10 classes with that label and
// sample, after a sound row of sample 0. The last of the table's 4 samples has that last draw and
// those visits. With DRAWS of 0 the table is dense.
#include <string>

#include "../../../csrc/cuda/api.h"
#include "problem.h"

using namespace softtarget;

void solve(Problem& problem, cuda::Stream stream) {
  const int rows = problem.call.batch.rows;
  const bool has_links = !problem.is_sampled();
  std::vector<int32_t> memory(cuda::Workspace::words(rows, has_links));
  const bool needs_memory = has_links || problem.call.outputs.loss;
  const auto workspace =
      cuda::Workspace::in(needs_memory ? memory.data() : nullptr, rows, has_links);
  if (problem.is_sampled()) {
    cuda::sampled_pass(problem.sampled_pass(), workspace, stream);
    if (problem.updates.visits) cuda::commit(problem.commit(), stream);
  } else {
    cuda::dense_pass(problem.dense_pass(), workspace, stream);
  }
  if (problem.call.outputs.loss) cuda::backward(problem.backward, stream);
}

void record(char** values, cuda::Stream stream) {
  constexpr int kRows = 2, kClasses = 10, kSamples = 4;
  const int draws = std::stoi(values[0]);
  const int64_t labels[] = {0, std::stoll(values[1])}, samples[] = {0, std::stoll(values[2])};
  Problem problem(kRows, kClasses, draws, DType::kFloat32, 0);
  auto& [batch, rule, outputs] = problem.call;
  batch = {batch.logits, labels, nullptr, samples, kRows, kClasses, batch.dtype, batch.row_stride};

  SampledTable& table = problem.table;
  problem.dense = {problem.allocate<float>(kSamples * kClasses),
                   problem.allocate<int32_t>(2 * kSamples),
                   kSamples,
                   2,
                   true,
                   problem.allocate<LabelChanges>(1)};
  table = {problem.allocate<int32_t>(kSamples * draws),
           problem.allocate<int32_t>(kSamples),
           kSamples,
           draws,
           {problem.allocate<int32_t>(kSamples, kNoLabel), problem.allocate<LabelChanges>(1)}};
  if (draws > 0) table.drawn[kSamples * draws - 1] = std::stoi(values[3]);
  table.visits[kSamples - 1] = visits_of(problem.dense, kSamples - 1) = std::stoi(values[4]);
  problem.updates = {problem.allocate<int32_t>(kRows * draws), problem.allocate<int32_t>(kRows),
                     problem.allocate<int32_t>(kRows)};

  rule.rates = problem.allocate<float>(2, std::stof(values[5]));
  rule.weight = problem.allocate<float>(kClasses, 1);  // which labels and draws index
  rule.burn_in = 0;
  rule.update_every = 1;
  rule.action = Action::kRecord;
  solve(problem, stream);
}

int main(int count, char** arguments) {
  const cuda::Stream stream = {0, reinterpret_cast<void*>(std::stol(arguments[1]))};
  if (count == 2) {
    sweep([=](Problem& problem) { solve(problem, stream); });
  } else {
    record(arguments + 2, stream);
  }
}
