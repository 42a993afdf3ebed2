// `cuda ORDER` sweeps the emulated CUDA kernels.
// `cuda ORDER LABEL SAMPLE` records one row with those values, after a sound one of sample 0.
#include <string>

#include "../../../csrc/cuda/api.h"
#include "problem.h"

using namespace softtarget;

void solve(Problem& problem, cuda::Stream stream) {
  const int rows = problem.call.batch.rows;
  const cuda::Workspace workspace = {problem.allocate<int32_t>(rows),
                                     problem.allocate<int32_t>(rows), problem.allocate<float>(rows),
                                     problem.allocate<float>(rows)};
  cuda::dense_pass(problem.dense_pass(), workspace, /*is_linked=*/false, stream);
  if (problem.call.outputs.loss) cuda::backward(problem.backward, stream);
}

void record(int64_t label, int64_t sample, cuda::Stream stream) {
  Problem problem(2, 10, 0, DType::kFloat32, 0);
  auto& [batch, rule, outputs] = problem.call;
  const int64_t labels[] = {0, label}, samples[] = {0, sample};
  batch = {batch.logits, labels, nullptr, samples, batch.rows, batch.classes, batch.dtype};
  problem.ema = problem.allocate<float>(4 * 10);
  problem.table = {nullptr, problem.allocate<int32_t>(4), 4, 0, {}};
  rule.weight = problem.allocate<float>(10, 1);  // which a label indexes
  rule.action = Action::kRecord;
  solve(problem, stream);
}

int main(int count, char** arguments) {
  const cuda::Stream stream = {std::stoi(arguments[1]), nullptr};
  if (count == 2) {
    sweep([=](Problem& problem) { solve(problem, stream); });
  } else {
    record(std::stoll(arguments[2]), std::stoll(arguments[3]), stream);
  }
}
