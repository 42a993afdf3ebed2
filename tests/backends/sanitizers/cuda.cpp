// `cuda ORDER` sweeps the emulated CUDA kernels.
// `cuda ORDER LABEL SAMPLE` records one row with those values, after a sound one of sample 0.
#include <string>

#include "../../../csrc/cuda/api.h"
#include "problem.h"

using namespace softtarget;

void solve(Problem& problem, cuda::Queue queue) {
  const int rows = problem.call.batch.rows;
  const cuda::Scratch scratch = {problem.allocate<int32_t>(rows), problem.allocate<int32_t>(rows),
                                 problem.allocate<float>(rows), problem.allocate<float>(rows)};
  cuda::forward(problem.call, scratch, /*is_linked=*/false, queue);
  if (problem.call.outputs.loss) cuda::backward(problem.backward, queue);
}

void record(int64_t label, int64_t sample, cuda::Queue queue) {
  Problem problem(2, 10, DType::kFloat32, 0);
  auto& [batch, table, rule, outputs] = problem.call;
  const int64_t labels[] = {0, label}, samples[] = {0, sample};
  batch = {batch.logits, labels, nullptr, samples, batch.rows, batch.classes, batch.dtype};
  table = {problem.allocate<float>(4 * 10), problem.allocate<int32_t>(4), 4};
  rule.weight = problem.allocate<float>(10, 1);  // which a label indexes
  rule.action = Action::kRecord;
  solve(problem, queue);
}

int main(int count, char** arguments) {
  const cuda::Queue queue = {std::stoi(arguments[1]), nullptr};
  if (count == 2) {
    sweep([=](Problem& problem) { solve(problem, queue); });
  } else {
    record(std::stoll(arguments[2]), std::stoll(arguments[3]), queue);
  }
}
