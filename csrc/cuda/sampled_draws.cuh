// A row's new draws (see draws.h), with no further sweep over the row.
//
// The dense segment is ordered by thread, and then by each thread's classes. The first sweep has
// left each thread's mass, so a draw takes one search among the threads and one among a thread's
// classes.
#pragma once

#include "../draws.h"
#include "sampled_sums.cuh"

namespace softtarget::cuda {

// An item on a line of items, and a position within that item, in [0, 1].
struct Hit {
  int item;
  float position;
};

// Calls step(item, mass_of(item)) for the items from `first` to `count` by `stride`, and for a few
// past the end with no mass. They go in batches, so that several loads are in flight.
template <typename MassOf, typename Step>
SOFTTARGET_INLINE void for_each_mass(int first, int count, int stride, MassOf mass_of, Step step) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (; first < count; first += kInFlight * stride) {
    float masses[kInFlight];
#pragma unroll
    for (int i = 0, item = first; i < kInFlight; ++i, item += stride) {
      const float mass = mass_of(item < count ? item : first);
      masses[i] = item < count ? mass : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) step(first + i * stride, masses[i]);
  }
}

// Finds the item at `position`, in [0, 1], on a line of `count` items with lengths mass_of(item).
// It takes the last item that has mass and starts at or before the point, so no rounding can choose
// an empty one. If all are empty it returns item 0.
//
// Each aligned run of `lanes` threads, a power of two, makes one search. The whole warp must call
// it. The line is ordered by lane, and lane l has the items l, l + lanes, and so on.
template <typename MassOf>
SOFTTARGET_INLINE Hit search(int count, float position, int lanes, MassOf mass_of) {
  const int lane = threadIdx.x & (lanes - 1);
  float start = 0, total = 0;
  for_each_mass(lane, count, lanes, mass_of, [&](int, float mass) { total += mass; });
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {  // an exclusive scan
    const float other = __shfl_xor_sync(~0u, total, distance);
    if (lane & distance) start += other;
    total += other;
  }

  const float point = position * total;
  Hit hit = {-1, 0};
  float hit_mass = 1;
  for_each_mass(lane, count, lanes, mass_of, [&](int item, float mass) {
    if (mass > 0 && start <= point) hit = {item, point - start}, hit_mass = mass;
    start += mass;
  });
  hit.position = fminf(__fdividef(hit.position, hit_mass), 1);
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {  // the highest lane with a hit wins
    const Hit other = {__shfl_xor_sync(~0u, hit.item, distance),
                       __shfl_xor_sync(~0u, hit.position, distance)};
    if (other.item >= 0 && (hit.item < 0 || !(lane & distance))) hit = other;
  }
  return hit.item < 0 ? Hit{0, 0} : hit;
}

// Writes drawn[plan.kept] to drawn[draws - 1]. `mass_of_class` must sum over each thread's classes
// to its entry of `thread_masses`, up to rounding.
template <typename Tiling, typename MassOf>
SOFTTARGET_INLINE void draw_dense_segment(const DrawPlan& plan, int draws, int classes,
                                          const float* thread_masses, MassOf mass_of_class,
                                          int32_t* drawn) {
  using Group = typename Tiling::Group;
  // As many lanes to a search as still let all searches run at once.
  int lanes = kWarp;
  while (lanes > 1 && lanes * (draws - plan.kept) > Group::size()) lanes /= 2;
  const int rank = Group::thread_rank(), lane = rank % kWarp;
  const int classes_per_thread = ((classes - 1) / Tiling::chunk_size() + 1) * Tiling::kPerThread;
#pragma unroll 1
  for (int warp_first = plan.kept + (rank - lane) / lanes; warp_first < draws;
       warp_first += Group::size() / lanes) {
    const int draw = warp_first + lane / lanes;  // may be past the last, to keep the warp together
    const Hit thread = search(Group::size(), plan.dense_position(draw), lanes,
                              [&](int item) { return thread_masses[item]; });
    const Hit hit = search(classes_per_thread, thread.position, lanes, [&](int item) {
      const int at = Tiling::class_of(thread.item, item);
      const float mass = mass_of_class(at < classes ? at : classes - 1);  // loads need no branch
      return at < classes ? mass : 0;
    });
    if (draw < draws && lane % lanes == 0) drawn[draw] = Tiling::class_of(thread.item, hit.item);
  }
}

// Writes `draws` draws from the visit's new average to `drawn`. It reads the row's logits.
template <typename Tiling, typename Row, typename T>
SOFTTARGET_INLINE void draw_row(const Row& row, const Visit& visit, const RowResult& result,
                                const ThreadSums& own, const SharedArrays<T>& shared, int draws,
                                float offset, int32_t* drawn) {
  using Group = typename Tiling::Group;
  const int rank = Group::thread_rank();
  const bool has_label = row.label != kNoLabel && Tiling::thread_of(row.label) == rank;
  const float own_label_mass = own.label_mass + (has_label ? row.one_hot(row.label) : 0);
  float label_mass[] = {own_label_mass};
  if (visit.average.label != 0) Group::sum(label_mass);
  const DrawPlan plan(visit.average, label_mass[0], draws, offset);

  // The dense segment is scaled to length 1. A thread's mass is then either dropped as negligible,
  // or so large that one of its classes has a mass that is not flushed to zero.
  constexpr float kNegligibleMass = 0x1p-60f;
  const float scale = 1 / (plan.dense.prediction + weighted(plan.dense.label, label_mass[0]));
  const float per_exp = scale * plan.dense.prediction * result.inverse_sum;
  const float per_label = scale * plan.dense.label;
  const float own_mass = per_exp * own.running.sums.exp + per_label * own_label_mass;
  shared.thread_masses[rank] = own_mass > kNegligibleMass ? own_mass : 0;
  Group::sync();

#pragma unroll 1
  for (int draw = rank; draw < plan.kept; draw += Group::size()) {
    drawn[draw] = shared.sorted[plan.old_rank(draw)];
  }
  const auto mass_of_class = [&](int at) {
    const float label = fmaxf(row.smoothed(row.probability(at)), 0) + row.one_hot(at);
    return per_exp * __expf(row.logit(at) - own.running.max) + per_label * label;
  };
  draw_dense_segment<Tiling>(plan, draws, row.classes(), shared.thread_masses, mass_of_class,
                             drawn);
}

}  // namespace softtarget::cuda
