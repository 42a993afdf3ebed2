// Which classes of a row each thread of a group holds.
#pragma once

#include "../inline.h"
#include "thread_group.cuh"

namespace softtarget::cuda {

// How a kernel holds rows of some range of lengths. kLeastBlocks caps a thread's registers, by
// promising the compiler that many blocks on a multiprocessor.
template <int kLaneCount, int kClassesPerThread, int kMostThreads, int kBlocks,
          bool kIsWhole = true>
struct Rows {
  static constexpr int kLanes = kLaneCount, kPerThread = kClassesPerThread;
  static constexpr int kMaxGroupSize = kMostThreads, kLeastBlocks = kBlocks;
  static constexpr bool kFitsInRegisters = kIsWhole;
  static constexpr int kMostClasses = kMaxGroupSize * kPerThread;
};

// clang-format off
//                       lanes  classes a thread  group  blocks
using ShortRows =   Rows<8,     16,               8,    4>;         // to 128 classes: part of a warp
using WarpRows =    Rows<kWarp, 16,               32,   5>;         // to 512
using BlockRows =   Rows<kWarp, 32,               512,  1>;         // to 16,384
using OptionRows =  Rows<kWarp, 16,               512,  1>;         // to 8,192: options need registers
using ChunkedRows = Rows<kWarp, 16,               512,  1, false>;  // any length
// clang-format on

// A group takes a row in chunks of kPerThread classes a thread. Each warp, or part of one, has its
// own stretch of the chunk, in which neighbouring threads hold neighbouring packs of kWidth
// classes. So accesses coalesce, and a thread's packs lie at constant offsets, which need no
// registers.
template <typename Kind, int kPackWidth>
struct Tiling : Kind {
  using Group = ThreadGroup<Kind::kLanes>;
  static constexpr int kWidth = kPackWidth;
  static constexpr int kPacks = Kind::kPerThread / kWidth;
  static constexpr int kLargestBlock =
      Kind::kMaxGroupSize > kWarp ? Kind::kMaxGroupSize : kSharedBlock;

  SOFTTARGET_INLINE static int chunk_size() { return Group::size() * Kind::kPerThread; }

  // This thread's first class in the first chunk.
  SOFTTARGET_INLINE static int first_class() {
    const int warp = Group::thread_rank() / Kind::kLanes,
              lane = Group::thread_rank() % Kind::kLanes;
    return warp * Kind::kLanes * Kind::kPerThread + lane * kWidth;
  }

  // Calls step(pack, its distance from the thread's first class).
  template <typename Step>
  SOFTTARGET_INLINE static void for_each_pack(Step step) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) step(pack, pack * Kind::kLanes * kWidth);
  }
};

}  // namespace softtarget::cuda
