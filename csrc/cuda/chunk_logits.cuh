// Where a chunk of the dense kernel keeps its logits between the two sweeps, and how its gradient
// leaves. Both classes give a thread the same classes, whatever the row's address.
#pragma once

#include "memory.cuh"
#include "peel.cuh"
#include "shared_memory.cuh"
#include "tiling.cuh"

namespace softtarget::cuda {

// An optimisation barrier. Without it the compiler keeps values derived from the thread's position,
// such as each class's label, live from one sweep to the next, and spills registers.
SOFTTARGET_INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Without it the compiler may put off a computation, and keep all its inputs live until then.
SOFTTARGET_INLINE float computed_now(float value) {
  return __int_as_float(opaque(__float_as_int(value)));
}

// In registers, where their exponentials then replace them. `logits` and `remaining` count from the
// thread's first class. Past the row's end a logit is -inf.
template <typename T, typename Tiling>
class RegisterLogits {
  static constexpr int kWidth = Tiling::kWidth;

 public:
  SOFTTARGET_INLINE void start_loading(const T* logits, int remaining) {
    Tiling::for_each_pack([&](int pack, int offset) {
      logits_[pack] = filled_pack<kWidth, T>(-INFINITY);
      if (offset < remaining) logits_[pack] = load_pack<kWidth>(logits + offset);
    });
  }
  SOFTTARGET_INLINE void finish_loading(const T*, int) {}

  SOFTTARGET_INLINE void start_sweep() {}
  SOFTTARGET_INLINE Pack<T, kWidth> logits(int pack, int) const { return logits_[pack]; }

  SOFTTARGET_INLINE void keep_exps(int pack, const Pack<float, kWidth>& exps) {
    exps_[pack] = exps;
  }
  SOFTTARGET_INLINE Pack<float, kWidth> exps(int pack, int, float) const { return exps_[pack]; }

  // `remaining` is 0 where there is no gradient.
  SOFTTARGET_INLINE void store_gradient(GradientOf<T>* gradient, int remaining, int offset,
                                        const Pack<GradientOf<T>, kWidth>& values) {
    if (offset < remaining) store_pack(gradient + offset, values);
  }
  SOFTTARGET_INLINE void finish_storing(GradientOf<T>*, int) {}

 private:
  Pack<T, kWidth> logits_[Tiling::kPacks];
  Pack<float, kWidth> exps_[Tiling::kPacks];
};

// In shared memory, for 16-bit types. A warp copies its part of the chunk in, and a gradient of the
// same type out, 16 bytes at a time at any alignment. Exponentials are computed again, which frees
// a register for each class. The whole warp must call each function.
template <typename T, typename Tiling>
class StagedLogits {
  static constexpr int kWidth = Tiling::kWidth, kCopyWidth = kMaxPackBytes / sizeof(T);
  static constexpr int kWarpClasses = kWarp * Tiling::kPerThread;
  static constexpr bool kStagesGradient = std::is_same_v<T, GradientOf<T>>;

 public:
  // A pack more than its classes, so that they can be aligned as they are in global memory.
  static constexpr int kWarpBytes = kWarpClasses * sizeof(T) + kMaxPackBytes;

  SOFTTARGET_INLINE void start_loading(const T* logits, int remaining) {
    const T* const from = logits - lane_offset();
    const int warp = (threadIdx.y * blockDim.x + threadIdx.x) / kWarp;
    own_ = warp * (kWarpBytes / sizeof(T)) + misalignment<kCopyWidth>(from) + lane_offset();
    T* const to = own() - lane_offset();
    Warp::sync();  // other lanes may still be reading the previous chunk
    peel<kCopyWidth>(from, warp_count(remaining))
        .template for_each_pack<Warp, kCopyWidth>(
            [&](int at) { __pipeline_memcpy_async(to + at, from + at, kMaxPackBytes); });
    __pipeline_commit();
  }

  SOFTTARGET_INLINE void finish_loading(const T* logits, int remaining) {
    const T* const from = logits - lane_offset();
    T* const to = own() - lane_offset();
    const int count = warp_count(remaining);
    peel<kCopyWidth>(from, count).template for_each_scalar<Warp>([&](int at) {
      to[at] = from[at];
    });
#pragma unroll 1
    for (int at = count + Warp::thread_rank(); at < kWarpClasses; at += kWarp) to[at] = -INFINITY;
    __pipeline_wait_prior(0);
    Warp::sync();
  }

  // Or the compiler would keep what the last sweep read in registers.
  SOFTTARGET_INLINE void start_sweep() { own_ = opaque(own_); }
  SOFTTARGET_INLINE Pack<T, kWidth> logits(int, int offset) const {
    return load_pack<kWidth>(own() + offset);
  }

  SOFTTARGET_INLINE void keep_exps(int, const Pack<float, kWidth>&) {}
  SOFTTARGET_INLINE Pack<float, kWidth> exps(int pack, int offset, float shift) const {
    const Pack<T, kWidth> values = logits(pack, offset);
    Pack<float, kWidth> exps;
    for (int i = 0; i < kWidth; ++i) {
      exps.values[i] = __expf(static_cast<float>(values.values[i]) - shift);
    }
    return exps;
  }

  // A thread overwrites only the logits that it has just read.
  SOFTTARGET_INLINE void store_gradient(GradientOf<T>* gradient, int remaining, int offset,
                                        const Pack<GradientOf<T>, kWidth>& values) {
    if constexpr (kStagesGradient) {
      store_pack(own() + offset, values);
    } else if (offset < remaining) {
      store_pack(gradient + offset, values);
    }
    // Only to keep the compiler from reading every logit before it stores any, which would spill.
    if (offset > 0 && offset % (kWarpClasses / 4) == 0) Warp::sync();
  }

  SOFTTARGET_INLINE void finish_storing(GradientOf<T>* gradient, int remaining) {
    if constexpr (kStagesGradient) {
      if (!gradient) return;
      Warp::sync();
      const T* const from = own() - lane_offset();
      T* const to = gradient - lane_offset();
      const int count = warp_count(remaining);
      // Logits that are a view may be aligned differently from the gradient.
      const bool is_alike = misalignment<kCopyWidth>(from) == misalignment<kCopyWidth>(to);
      const PeeledRange range = is_alike ? peel<kCopyWidth>(to, count) : PeeledRange{0, 0, count};
      range.for_each_scalar<Warp>([&](int at) { to[at] = from[at]; });
      range.for_each_pack<Warp, kCopyWidth>([&](int at) {
        *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at);
      });
    }
  }

 private:
  // Of the thread's first class from the warp's.
  SOFTTARGET_INLINE static int lane_offset() { return Warp::thread_rank() * kWidth; }

  // How many of the warp's classes are inside the row. Its first one is.
  SOFTTARGET_INLINE static int warp_count(int remaining) {
    const int count = remaining + lane_offset();
    return count < kWarpClasses ? count : kWarpClasses;
  }

  SOFTTARGET_INLINE T* own() const { return reinterpret_cast<T*>(dynamic_shared_memory()) + own_; }

  int own_;  // where the thread's first class lies in shared memory
};

template <typename T, typename Tiling>
using ChunkLogits =
    std::conditional_t<Tiling::kIsStaged, StagedLogits<T, Tiling>, RegisterLogits<T, Tiling>>;

}  // namespace softtarget::cuda
