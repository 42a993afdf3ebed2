// Which classes of a row each thread of a group holds.
#pragma once

#include "../inline.h"
#include "thread_group.cuh"

namespace softtarget::cuda {

// A kernel's configuration for a range of row lengths. kMinBlocks is the second argument of
// __launch_bounds__, which caps a thread's registers.
template <int kLaneCount, int kClassesPerThread, int kThreads, int kBlocks, bool kIsOneChunk = true>
struct TileConfig {
  static constexpr int kLanes = kLaneCount, kPerThread = kClassesPerThread;
  static constexpr int kMaxGroupSize = kThreads, kMinBlocks = kBlocks;
  static constexpr bool kFitsInRegisters = kIsOneChunk;
  static constexpr int kMaxClasses = kMaxGroupSize * kPerThread;
};

// clang-format off
//                             lanes  classes a thread  group  blocks
using ShortRows =   TileConfig<8,     16,               8,     4>;         // to 128 classes
using WarpRows =    TileConfig<kWarp, 16,               32,    5>;         // to 512
using BlockRows =   TileConfig<kWarp, 32,               512,   1>;         // to 16,384
using OptionRows =  TileConfig<kWarp, 16,               512,   1>;         // to 8,192, with options
using ChunkedRows = TileConfig<kWarp, 16,               512,   1, false>;  // any length
// clang-format on

// A group processes a row in chunks of kPerThread classes a thread. Each warp, or part of one, has
// a contiguous range of the chunk, in which consecutive threads hold consecutive packs of kWidth
// classes. So accesses coalesce, and a thread's packs lie at constant offsets, which need no
// registers.
template <typename Config, int kPackWidth>
struct Tiling : Config {
  using Group = ThreadGroup<Config::kLanes>;
  static constexpr int kWidth = kPackWidth;
  static constexpr int kPacks = Config::kPerThread / kWidth;
  static constexpr int kMaxBlockSize =
      Config::kMaxGroupSize > kWarp ? Config::kMaxGroupSize : kSmallBlock;

  SOFTTARGET_INLINE static int chunk_size() { return Group::size() * Config::kPerThread; }

  // This thread's first class in the first chunk.
  SOFTTARGET_INLINE static int first_class() {
    const int warp = Group::thread_rank() / Config::kLanes,
              lane = Group::thread_rank() % Config::kLanes;
    return warp * Config::kLanes * Config::kPerThread + lane * kWidth;
  }

  // Calls step(pack, its offset from the thread's first class).
  template <typename Step>
  SOFTTARGET_INLINE static void for_each_pack(Step step) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) step(pack, pack * Config::kLanes * kWidth);
  }
};

}  // namespace softtarget::cuda
