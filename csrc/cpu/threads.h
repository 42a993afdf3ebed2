// Runs work on torch's thread pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <stdexcept>
#include <vector>

namespace softtarget::cpu {

// The type of torch_parallel_for, torch's stable C entry to its thread pool. It returns 0 on
// success.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*task)(int64_t begin, int64_t end, void* context),
                                void* context);

class Threads {
 public:
  explicit Threads(ParallelFor parallel_for) : parallel_for_(parallel_for) {}

  // Calls task(begin, end) on parts of [0, count). Up to `grain` are not worth another thread.
  template <typename Task>
  void split(int count, int grain, Task task) const {
    if (count <= grain) return task(0, count);
    const auto run = [](int64_t begin, int64_t end, void* context) {
      (*static_cast<Task*>(context))(static_cast<int>(begin), static_cast<int>(end));
    };
    if (parallel_for_(0, count, grain, run, &task) != 0) {
      throw std::runtime_error("the SoftTarget kernel failed on torch's thread pool");
    }
  }

  // Gives task(begin, end) of each block of rows, in order, or throws the earliest exception.
  // Blocks have a fixed size, so a sum over them has the same bits with any number of threads.
  template <typename Task>
  auto map_blocks(int rows, Task task) const {
    constexpr int kBlockRows = 8192;
    using Results = std::vector<decltype(task(0, 0))>;
    if (rows <= kBlockRows) return Results{task(0, rows)};
    const int blocks = (rows - 1) / kBlockRows + 1;
    Results results(blocks);
    std::vector<std::exception_ptr> errors(blocks);
    split(blocks, 1, [&](int first, int last) {
      for (int block = first; block < last; ++block) {
        const int begin = block * kBlockRows;
        try {
          results[block] = task(begin, begin + std::min(kBlockRows, rows - begin));
        } catch (...) {
          errors[block] = std::current_exception();
        }
      }
    });
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
    return results;
  }

 private:
  ParallelFor parallel_for_;
};

}  // namespace softtarget::cpu
