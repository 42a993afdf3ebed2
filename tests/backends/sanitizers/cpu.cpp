// `cpu INSTRUCTION_SET` sweeps the CPU kernel.
#include "../../../csrc/cpu/driver.h"
#include "problem.h"

using namespace softtarget;

// Last piece first, which works only if the rows of each sample are linked.
int32_t in_pieces(int64_t begin, int64_t end, int64_t grain, void (*task)(int64_t, int64_t, void*),
                  void* context) {
  for (; end > begin; end -= grain) task(std::max(begin, end - grain), end, context);
  return 0;
}

int main(int, char** arguments) {
  const cpu::Driver driver(arguments[1], in_pieces);
  sweep([&](const Problem& problem) {
    if (problem.is_sampled()) {
      driver.sampled_pass(problem.sampled_pass());
      if (problem.updates.visits) driver.commit(problem.commit());
    } else {
      driver.dense_pass(problem.dense_pass());
    }
    if (problem.call.outputs.loss) driver.backward(problem.backward);
  });
}
