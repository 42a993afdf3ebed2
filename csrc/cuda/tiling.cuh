// Which classes of a row each thread of a group holds.
#pragma once

#include "../inline.h"
#include "thread_group.cuh"

namespace softtarget::cuda {

// A kernel's configuration for a range of row lengths. kMinBlocks is the second argument of
// __launch_bounds__, which caps a thread's registers.
template <int kLaneCount, int kClassesPerThread, int kThreads, int kBlocks, bool kFits = true>
struct TileConfig {
  static constexpr int kLanes = kLaneCount, kPerThread = kClassesPerThread;
  static constexpr int kMaxGroupSize = kThreads, kMinBlocks = kBlocks;
  static constexpr bool kIsOneChunk = kFits, kIsStaged = false;
  static constexpr int kMaxClasses = kMaxGroupSize * kPerThread;
};

// 16-bit logits wait in shared memory: see chunk_logits.cuh.
template <typename Config>
struct Staged : Config {
  static constexpr bool kIsStaged = true;
};

// "Option" configs serve class weights and probability targets, which need more registers.
// clang-format off
//                                   lanes  classes a thread  group  blocks
using ShortRows =         TileConfig<8,     16,               8,     5>;         // to 128 classes
using ShortOptionRows =   TileConfig<8,     16,               8,     4>;
using WarpRows =          TileConfig<kWarp, 16,               32,    5>;         // to 512
using BlockRows =         TileConfig<kWarp, 32,               512,   1>;         // to 16,384
using BlockOptionRows =   TileConfig<kWarp, 16,               512,   1>;         // to 8,192
using StagedRows = Staged<TileConfig<kWarp, 32,               704,   1>>;        // to 22,528
using LongRows =          TileConfig<kWarp, 32,               512,   1, false>;  // any length
using LongOptionRows =    TileConfig<kWarp, 16,               512,   1, false>;
using SampledRows =       TileConfig<kWarp, 16,               384,   2, false>;  // any length
using SampledOptionRows = TileConfig<kWarp, 8,                384,   2, false>;
// clang-format on

// The sampled kernel has a thread for this many bytes of a row's logits. With fewer, the work that
// each thread does once a row would outweigh the sweeps.
constexpr int kSampledBytesPerThread = 256;
// The most logits that it keeps in shared memory. Two blocks then fit on an H100's multiprocessor,
// so that one computes while the other waits for memory.
constexpr int kMaxWindowBytes = 104 * 1024;

inline int divide_up(int count, int size) { return (count + size - 1) / size; }
inline int round_up(int count, int size) { return divide_up(count, size) * size; }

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

  // A thread's first class in the first chunk.
  SOFTTARGET_INLINE static int first_class(unsigned rank = Group::thread_rank()) {
    const int warp = rank / Config::kLanes, lane = rank % Config::kLanes;
    return warp * Config::kLanes * Config::kPerThread + lane * kWidth;
  }

  // The last chunk in which this thread's warp has a class, in a row of more than one chunk.
  SOFTTARGET_INLINE static int last_chunk_of_warp(int classes) {
    const int warp_first = first_class(Group::thread_rank() / Config::kLanes * Config::kLanes);
    return (classes - 1 - warp_first) / chunk_size();
  }

  // The `item`th of a thread's classes, counting on through the chunks.
  SOFTTARGET_INLINE static int class_of(int rank, unsigned item) {
    const int chunk = item / Config::kPerThread, pack = item % Config::kPerThread / kWidth;
    return first_class(rank) + chunk * chunk_size() + pack * Config::kLanes * kWidth +
           item % kWidth;
  }

  // The rank of the thread that holds a class.
  SOFTTARGET_INLINE static int thread_of(unsigned at) {
    const int warp = at % chunk_size() / (Config::kLanes * Config::kPerThread);
    return warp * Config::kLanes + at / kWidth % Config::kLanes;
  }

  // Calls step(pack, its offset from the thread's first class).
  template <typename Step>
  SOFTTARGET_INLINE static void for_each_pack(Step step) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) step(pack, pack * Config::kLanes * kWidth);
  }
};

}  // namespace softtarget::cuda
