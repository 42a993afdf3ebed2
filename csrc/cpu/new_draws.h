// Finds the classes under the points of the dense segment (see ../draws.h).
//
// The segment runs through a row block by block, and through a block lane by lane. In that order
// the running sums within a block are plain vector additions, and only the blocks that hold a point
// need them.
#pragma once

#include "../draws.h"
#include "row.h"

namespace softtarget::cpu {
namespace {

// A float just below `limit`, so that a search for the first sum above it ends on a class with
// mass.
inline float below(float value, float limit) { return smaller(value, limit * 0x1.fffffep-1f); }

class BlockSums {
 public:
  // mass(at, count) gives a vector of masses, none negative. Some class of the block has mass.
  template <typename Mass>
  BlockSums(int begin, int end, Mass mass) : begin_(begin) {
    Floats running = {};
    for_each_vector(begin, end,
                    [&](int at, int count) { sums_[vectors_++] = running += mass(at, count); });
    for (int lane = 0; lane < kLanes; ++lane) {
      lane_starts_[lane] = total_;
      total_ += running[lane];
    }
  }

  // The class at `position`, from 0 to 1, along the block.
  int32_t class_at(float position) const {
    const float point = below(position * total_, total_);
    const int lane = -fold(lane_starts_ <= point, plus) - 1;  // a true comparison is -1
    const float within = below(point - lane_starts_[lane], sums_[vectors_ - 1][lane]);
    int first = 0;
    for (int size = vectors_; size > 1; size -= size / 2) {
      first += sums_[first + size / 2 - 1][lane] <= within ? size / 2 : 0;
    }
    return begin_ + first * kLanes + lane;
  }

 private:
  Floats sums_[kVectorsPerBlock];
  Floats lane_starts_ = {};
  float total_ = 0;
  int begin_, vectors_ = 0;
};

// Writes drawn[plan.kept, draws). `block_masses` holds the sum of `mass` over each block.
template <typename Mass>
void draw_from_blocks(const DrawPlan& plan, int draws, int classes, const float* block_masses,
                      Mass mass, int32_t* drawn) {
  double total = 0;
  for_each_block(classes, [&](int block, int, int) { total += block_masses[block]; });
  // The last block with mass ends at exactly `total`, so it takes whatever points are left.
  const auto point = [&](int draw) { return plan.dense_position(draw) * total; };
  double stop = 0;
  int draw = plan.kept;
  for_each_block(classes, [&](int block, int begin, int end) {
    const double start = stop, size = block_masses[block];
    stop += size;
    if (draw == draws || !(size > 0) || point(draw) > stop) return;
    const BlockSums sums(begin, end, mass);
    for (; draw < draws && point(draw) <= stop; ++draw) {
      drawn[draw] = sums.class_at(static_cast<float>(larger(point(draw) - start, 0.0) / size));
    }
  });
}

}  // namespace
}  // namespace softtarget::cpu
