// The fused pass over a sampled table: blend, loss, new draws and gradient, one thread group to a
// row. It only reads the table, so rows are independent.
//
// A row that fits in the group's shared memory is read from global memory once. Of a longer row the
// end stays in shared memory, and the rest is read again for the gradient.
#pragma once

#include <algorithm>

#include "../draws.h"
#include "batch.cuh"
#include "row.cuh"

namespace softtarget::cuda {

// ---- Shared memory ------------------------------------------------------------------------------
// How a thread group divides its dynamic shared memory.

// What the second sweep needs from the first. Held in registers, it would spill while drawing.
struct RowState {
  Visit visit;
  RowResult result;
  float scale;       // of the gradient
  bool needs_masks;  // see mask_label_sums
};

template <typename T>
struct SharedArrays {
  RowState* state;
  int32_t* classes;      // [draws + 1]: the old draws, and then the label
  float* stored;         // [draws + 1]: see SparseClasses
  float* logits;         // [draws + 1]: of those classes
  int32_t* sorted;       // [draws]: the old draws in ascending order
  float* thread_masses;  // [group size]: of the dense segment; see draw_row
  T* window;             // see SampledRow
};

struct SharedLayout {
  // A row is loaded in windows of up to `window` classes. The last stays in shared memory for the
  // second sweep, so the short one is the first. All but the last are whole chunks, so results do
  // not depend on the window's size, which differs between devices.
  int first_window, window;
  int window_offset, group_bytes;

  // `budget` is the most bytes that the group may have.
  template <typename T>
  static SharedLayout plan(int classes, int draws, int group_size, int chunk_size, int budget) {
    const int offset =
        round_up(sizeof(RowState) + 4 * (3 * (draws + 1) + draws + group_size), kMaxPackBytes);
    const int capacity = std::min(budget - offset - kMaxPackBytes, kMaxWindowBytes) / sizeof(T);
    const int window = classes <= capacity ? classes : capacity / chunk_size * chunk_size;
    const int before_last = round_up(classes - window, chunk_size) % window;
    const int window_bytes = round_up(window * sizeof(T), kMaxPackBytes) + kMaxPackBytes;
    return {before_last > 0 ? before_last : window, window, offset, offset + window_bytes};
  }

  // This group's arrays.
  template <typename T>
  SOFTTARGET_INLINE SharedArrays<T> arrays(int draws) const {
    char* const bytes = dynamic_shared_memory() + threadIdx.y * group_bytes;
    SharedArrays<T> arrays;
    arrays.state = reinterpret_cast<RowState*>(bytes);
    arrays.classes = reinterpret_cast<int32_t*>(arrays.state + 1);
    arrays.stored = reinterpret_cast<float*>(arrays.classes + draws + 1);
    arrays.logits = arrays.stored + draws + 1;
    arrays.sorted = reinterpret_cast<int32_t*>(arrays.logits + draws + 1);
    arrays.thread_masses = reinterpret_cast<float*>(arrays.sorted + draws);
    arrays.window = reinterpret_cast<T*>(bytes + window_offset);
    return arrays;
  }
};

// ---- A row --------------------------------------------------------------------------------------
// One row, and the window of its logits that is in shared memory.
//
// A row of odd width has an alignment that depends on its position in the batch, but its sums and
// draws must not. So logits are copied to shared memory in aligned 16-byte packs, and then read
// from there one by one, by class number.

// Without kHasClassInputs there are no class weights or probability targets.
template <typename T, bool kHasClassInputs>
class SampledRow {
 public:
  using Weight = std::conditional_t<kHasClassInputs, float, Unweighted>;
  static constexpr int kWidth = kMaxPackBytes / sizeof(T);

  // `buffer` is aligned to a pack, and holds the longest window plus one pack.
  SOFTTARGET_INLINE SampledRow(const Forward& call, const Constants& constants, int row, int label,
                               T* buffer)
      : call(call),
        constants(constants),
        batch_offset(int64_t{row} * call.batch.row_stride),
        label(label),
        row_(row),
        window_(buffer + misalignment<kWidth>(logits())) {}

  SOFTTARGET_INLINE int classes() const { return call.batch.classes; }

  SOFTTARGET_INLINE const T* logits() const {
    return static_cast<const T*>(call.batch.logits) + batch_offset;
  }

  // Each is null if the call has none.
  SOFTTARGET_INLINE const float* weights() const {
    return kHasClassInputs ? call.rule.weight : nullptr;
  }
  SOFTTARGET_INLINE const float* probabilities() const {
    const float* const all = call.batch.probabilities;
    return kHasClassInputs && all ? all + int64_t{row_} * classes() : nullptr;
  }

  // Makes [begin, end) the window. `begin` is a multiple of kWidth, so that the copy has the
  // alignment of the original. No thread may still be reading the previous window.
  template <typename Group>
  SOFTTARGET_INLINE void load_window(int begin, int end) {
    window_begin_ = begin;
    const T* const from = logits() + begin;
    const PeeledRange range = peel<kWidth>(from, end - begin);
    range.for_each_pack<Group, kWidth>(
        [&](int at) { __pipeline_memcpy_async(window_ + at, from + at, kMaxPackBytes); });
    __pipeline_commit();
    range.for_each_scalar<Group>([&](int at) { window_[at] = from[at]; });
    __pipeline_wait_prior(0);
    Group::sync();
  }

  SOFTTARGET_INLINE const T* window() const { return window_; }
  SOFTTARGET_INLINE int window_begin() const { return window_begin_; }

  // Any class's logit, once the window is the row's last.
  SOFTTARGET_INLINE float logit(int at) const {
    return at >= window_begin_ ? window_[at - window_begin_] : logits()[at];
  }

  SOFTTARGET_INLINE float probability(int at) const {
    return probabilities() ? probabilities()[at] : 0;
  }

  SOFTTARGET_INLINE Weight weight(int at) const {
    if constexpr (kHasClassInputs) {
      return weights() ? weights()[at] : 1;
    } else {
      return {};
    }
  }

  // The smoothed label of a class, leaving out the 1 of an integer label.
  SOFTTARGET_INLINE float smoothed(float probability) const {
    return kHasClassInputs ? constants.floor + constants.label_scale * probability
                           : constants.floor;
  }

  // What an integer label adds to smoothed().
  SOFTTARGET_INLINE float one_hot(int at) const { return at == label ? constants.label_scale : 0; }

  const Forward& call;
  const Constants& constants;
  const int64_t batch_offset;  // of the row in the logits and the gradient
  const int label;             // kNoLabel without integer labels

 private:
  const int row_;
  T* const window_;
  int window_begin_ = 0;
};

// ---- First sweep --------------------------------------------------------------------------------
// Which thread sums a class, and in what order, depends on the class's number alone.

// One thread's sums over its classes. They leave out the old draws and an integer label's 1, which
// SparseClasses adds, and take the label's coefficient in the target to be 1.
struct ThreadSums {
  RunningSums running;
  float label_mass = 0;  // the sum of the smoothed label's positive entries
  ArgMax argmax;         // of the probabilities

  SOFTTARGET_INLINE RowSums<float> for_target(const Mix& target) const {
    RowSums<float> sums = running.sums;
    sums.fixed_mass *= target.label;
    sums.fixed_dot = weighted(target.label, sums.fixed_dot);
    return sums;
  }
};

// Adds this thread's classes of one chunk, which start at `first`. With kIsFull, the chunk lies
// wholly inside the row.
template <typename Tiling, bool kIsFull, typename Row>
SOFTTARGET_INLINE void add_chunk(const Row& row, int first, ThreadSums& own) {
  const int remaining = row.classes() - first;
  const int in_window = first - row.window_begin();
  float logits[Tiling::kPacks], probabilities[Tiling::kPacks];
  typename Row::Weight weights[Tiling::kPacks];
  float max_logit = own.running.max;
  Tiling::for_each_pack([&](int i, int offset) {
    logits[i] = -INFINITY, probabilities[i] = 0, weights[i] = {};
    if (!kIsFull && offset >= remaining) return;
    logits[i] = row.window()[in_window + offset];
    probabilities[i] = row.probability(first + offset);
    weights[i] = row.weight(first + offset);
  });
  for (const float logit : logits) max_logit = fmaxf(max_logit, logit);
  own.running.raise_max(max_logit);

  RowSums<float> sums = {};
  float label_mass = 0;
  Tiling::for_each_pack([&](int i, int offset) {
    const bool is_inside = kIsFull || offset < remaining;
    const float shifted = logits[i] - max_logit;
    const float label = is_inside ? row.smoothed(probabilities[i]) : 0;
    const Column<float, typename Row::Weight> column = {__expf(shifted), 0, label, weights[i]};
    sums.add(Mix{0, 0, 1}, column, shifted);
    label_mass += fmaxf(label, 0);
    if (row.probabilities() && is_inside) own.argmax.add(probabilities[i], first + offset);
  });
  own.running.sums.add(sums);
  own.label_mass += label_mass;
}

// Leaves the row's last window in shared memory. The sums are shifted by the row's largest logit.
template <typename Tiling, typename Row>
SOFTTARGET_INLINE ThreadSums sum_row(Row& row, const SharedLayout& layout) {
  using Group = typename Tiling::Group;
  static_assert(Tiling::kWidth == 1, "a pack would have to be aligned");
  const int classes = row.classes(), chunk_size = Tiling::chunk_size();
  ThreadSums own;
  int begin = 0, end = layout.first_window;
  while (true) {
    row.template load_window<Group>(begin, end);
#pragma unroll 1
    for (; end - begin >= chunk_size; begin += chunk_size) {
      add_chunk<Tiling, true>(row, begin + Tiling::first_class(), own);
    }
    if (end == classes) break;
    end += classes - end < layout.window ? classes - end : layout.window;
    Group::sync();
  }
  if (begin + Tiling::first_class() < classes) {
    add_chunk<Tiling, false>(row, begin + Tiling::first_class(), own);
  }
  own.running.raise_max(Group::max(own.running.max));
  return own;
}

// A first average that starts at a smoothed label, or at probabilities, has mass outside the sparse
// classes. If some of it is masked, this corrects the thread's sums and returns true.
template <typename Tiling, typename Row>
SOFTTARGET_INLINE bool mask_label_sums(const Row& row, const Visit& visit, float max_logit,
                                       RowSums<float>& sums) {
  if (!blends_label(visit) || !(row.probabilities() || row.constants.floor != 0)) return false;
  bool found = false;
  const RowSums<float> masked = masked_sums<Tiling>(
      visit, row.classes(), [&](int at) { return row.logit(at) - max_logit; },
      [&](int at, float shifted) {
        const float label = row.smoothed(row.probability(at));
        found |= is_masked(shifted) && label != 0;
        return Column<float, typename Row::Weight>{0, 0, label, row.weight(at)};
      });
  if (!Tiling::Group::any(found)) return false;
  sums.fixed_mass = masked.fixed_mass;
  sums.fixed_dot = masked.fixed_dot;
  return true;
}

// ---- Old draws ----------------------------------------------------------------------------------
// Corrections at a row's old draws and its integer label: at most draws + 1 classes.
//
// The sweeps treat every class as if its stored average and one-hot label were 0, so that they need
// no look-up for each class. A thread corrects the entries rank, rank + group size, and so on.

template <typename T, typename Group>
class SparseClasses {
 public:
  // The group must synchronise before add_to_sums(). The draws are not checked or used yet, since
  // they mean nothing where the sample has no average.
  SOFTTARGET_INLINE SparseClasses(const SharedArrays<T>& shared, const int32_t* drawn, int draws,
                                  int label)
      : shared_(shared), draws_(draws) {
#pragma unroll 1
    for (int entry = Group::thread_rank(); entry <= draws; entry += Group::size()) {
      shared.classes[entry] = entry < draws ? drawn[entry] : label;
    }
  }

  // Adds the corrections to this thread's sums, sorts the old draws, and saves the logits, which
  // the gradient may overwrite. The draws are in any order, so all pairs are compared.
  template <typename Row>
  SOFTTARGET_INLINE void add_to_sums(const Row& row, const Visit& visit, float max_logit,
                                     RowSums<float>& sums) const {
    const int old_draws = visit.reads_table ? draws_ : 0;
#pragma unroll 1
    for (int entry = Group::thread_rank(); entry <= draws_; entry += Group::size()) {
      shared_.stored[entry] = kUnused;
      const bool is_draw = entry < old_draws, is_label = entry == draws_ && row.label != kNoLabel;
      if (!is_draw && !is_label) continue;
      const int at = shared_.classes[entry];
      if (is_draw) assert_draw(at, row.classes());
      const float logit = row.logit(at);
      int smaller = 0, equal = 0, equal_before = 0;
#pragma unroll 4
      for (int other = 0; other < old_draws; ++other) {
        const int other_class = shared_.classes[other];
        smaller += other_class < at;
        equal += other_class == at;
        equal_before += other_class == at && other < entry;
      }
      if (is_draw) shared_.sorted[smaller + equal_before] = at;
      if (equal_before > 0) continue;  // the first entry of a class stands for all of them
      const float stored = static_cast<float>(equal) / static_cast<float>(draws_);
      shared_.stored[entry] = stored;
      shared_.logits[entry] = logit;
      const Column<float, typename Row::Weight> missed = {0, stored, row.one_hot(at),
                                                          row.weight(at)};
      sums.add(target_at(visit, logit - max_logit), missed, logit - max_logit);
    }
  }

  // Overwrites these classes' gradient, so that it is rounded only once. The group must have
  // synchronised since the second sweep. Returns this thread's largest average.
  template <typename Row, typename Writer>
  SOFTTARGET_INLINE float write_gradient(const Row& row, const Writer& writer) const {
    float max_average = 0;
#pragma unroll 1
    for (int entry = Group::thread_rank(); entry <= draws_; entry += Group::size()) {
      if (shared_.stored[entry] == kUnused) continue;
      const int at = shared_.classes[entry];
      const float label = row.smoothed(row.probability(at)) + row.one_hot(at);
      const Column<float, typename Row::Weight> column = {
          writer.exp(shared_.logits[entry]), shared_.stored[entry], label, row.weight(at)};
      writer.gradient[at] = writer.masked_gradient_of(column, shared_.logits[entry]);
      max_average = fmaxf(max_average, writer.average_of(column));
    }
    return max_average;
  }

 private:
  static constexpr float kUnused = -1;  // in place of an entry's stored average

  const SharedArrays<T>& shared_;
  const int draws_;
};

// ---- New draws ----------------------------------------------------------------------------------
// A row's new draws (see draws.h), with no further sweep over the row.
//
// The dense segment is ordered by thread, and then by each thread's classes. The first sweep has
// left each thread's mass, so a draw takes one search among the threads and one among a thread's
// classes.

// An item on a line of items, and a position within that item, in [0, 1].
struct Hit {
  int item;
  float position;
};

// Calls step(item, mass_of(item)) for the items from `first` to `count` by `stride`, and for a few
// past the end with no mass. They go in batches, so that several loads are in flight.
template <int kInFlight, typename MassOf, typename Step>
SOFTTARGET_INLINE void for_each_mass(int first, int count, int stride, MassOf mass_of, Step step) {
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
template <int kInFlight, typename MassOf>
SOFTTARGET_INLINE Hit search(int count, float position, int lanes, MassOf mass_of) {
  const int lane = threadIdx.x & (lanes - 1);
  float start = 0, total = 0;
  for_each_mass<kInFlight>(lane, count, lanes, mass_of, [&](int, float mass) { total += mass; });
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {  // an exclusive scan
    const float other = __shfl_xor_sync(~0u, total, distance);
    if (lane & distance) start += other;
    total += other;
  }

  const float point = position * total;
  Hit hit = {-1, 0};
  float hit_mass = 1;
  for_each_mass<kInFlight>(lane, count, lanes, mass_of, [&](int item, float mass) {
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
  // The configs with fewer classes a thread are those that are short of registers.
  constexpr int kInFlight = Tiling::kPerThread / 4;
  // As many lanes to a search as still let all searches run at once.
  int lanes = kWarp;
  while (lanes > 1 && lanes * (draws - plan.kept) > Group::size()) lanes /= 2;
  const int rank = Group::thread_rank(), lane = rank % kWarp;
  const int classes_per_thread = ((classes - 1) / Tiling::chunk_size() + 1) * Tiling::kPerThread;
#pragma unroll 1
  for (int warp_first = plan.kept + (rank - lane) / lanes; warp_first < draws;
       warp_first += Group::size() / lanes) {
    const int draw = warp_first + lane / lanes;  // may be past the last, to keep the warp together
    const Hit thread = search<kInFlight>(Group::size(), plan.dense_position(draw), lanes,
                                         [&](int item) { return thread_masses[item]; });
    const Hit hit = search<kInFlight>(classes_per_thread, thread.position, lanes, [&](int item) {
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

// ---- Second sweep -------------------------------------------------------------------------------
// It writes the gradient. That is elementwise, so threads can take packs by address.

template <typename T, typename Group, bool kHasClassInputs>
class GradientWriter {
  using Row = SampledRow<T, kHasClassInputs>;
  using RowColumn = Column<float, typename Row::Weight>;

 public:
  static constexpr int kWidth = kGradientPack<T>;

  SOFTTARGET_INLINE GradientWriter(const Row& row, const Visit& visit, const RowResult& result,
                                   float max_logit, float scale)
      : gradient(static_cast<GradientOf<T>*>(row.call.outputs.gradient) + row.batch_offset),
        row_(row),
        visit_(visit),
        result_(result),
        max_logit_(max_logit),
        scale_(result.is_finite ? scale : NAN) {}

  // Writes every class as if it were neither drawn nor the integer label. A thread overwrites only
  // the logits that it has just read. Returns this thread's largest average, also uncorrected.
  SOFTTARGET_INLINE float write_row() const {
    // Without probabilities, the largest average is at the largest logit.
    float max_average = row_.probabilities() ? 0 : average_of({1, 0, row_.smoothed(0), {}});
    const int split = row_.window_begin();
    // What is not in shared memory comes first, while L2 still holds it.
    if (split > 0) write_range<true>(row_.logits(), 0, split, max_average);
    write_range<false>(row_.window(), split, row_.classes() - split, max_average);
    return max_average;
  }

  // The same, class by class, for a row in which mask_label_sums has found masked mass.
  SOFTTARGET_INLINE float write_masked_row() const {
    float max_average = 0;
#pragma unroll 1
    for (int at = Group::thread_rank(); at < row_.classes(); at += Group::size()) {
      const float logit = row_.logit(at);
      const RowColumn column = {exp(logit), 0, row_.smoothed(row_.probability(at)),
                                row_.weight(at)};
      gradient[at] = masked_gradient_of(column, logit);
      max_average = fmaxf(max_average, average_of(column));
    }
    return max_average;
  }

  SOFTTARGET_INLINE float exp(float logit) const { return __expf(logit - max_logit_); }

  SOFTTARGET_INLINE float masked_gradient_of(const RowColumn& column, float logit) const {
    return result_.gradient(target_at(visit_, logit - max_logit_), scale_, column);
  }

  SOFTTARGET_INLINE float average_of(const RowColumn& column) const {
    return result_.mix(visit_.average, column);
  }

  GradientOf<T>* const gradient;  // the row's

 private:
  // Writes `count` classes from `begin` on, whose logits start at `logits`.
  template <bool kIsGlobal>
  SOFTTARGET_INLINE void write_range(const T* logits, int begin, int count,
                                     float& max_average) const {
    const PeeledRange range = peel<kWidth>(gradient + begin, count);
    range.for_each_scalar<Group>([&](int at) {
      const Pack<float, 1> logit = {logits[at]};
      store_pack(gradient + begin + at, gradients(logit, begin + at, max_average));
    });
    // Logits that are a view may be aligned differently from the gradient.
    if (misalignment<kWidth>(logits) != misalignment<kWidth>(gradient + begin)) {
      return range.for_each_pack<Group, kWidth>([&](int at) {
        const Pack<float, kWidth> values = load_unaligned<kWidth>(logits + at);
        store_streaming(gradient + begin + at, gradients(values, begin + at, max_average));
      });
    }

    // Backwards, because the logits that were read last are the likeliest to be in L2. Streaming
    // accesses keep the gradient, and logits that are no longer needed, from evicting the rest.
    constexpr int kInFlight = kIsGlobal && !kHasClassInputs ? 4 : 1;
    const int stride = Group::size() * kWidth;
    int last = range.packs_end - (static_cast<int>(Group::thread_rank()) + 1) * kWidth;
#pragma unroll 1
    for (; last >= range.packs_begin; last -= kInFlight * stride) {
      // The gradient may alias the logits, so the compiler cannot move loads above stores itself.
      PackBits<T, kWidth> packs[kInFlight] = {};
#pragma unroll
      for (int i = 0, at = last; i < kInFlight; ++i, at -= stride) {
        if (at < range.packs_begin) continue;
        const auto* const from = reinterpret_cast<const PackBits<T, kWidth>*>(logits + at);
        packs[i] = kIsGlobal ? __ldcs(from) : *from;
      }
#pragma unroll
      for (int i = 0, at = last; i < kInFlight; ++i, at -= stride) {
        if (at < range.packs_begin) continue;
        const Pack<float, kWidth> values = unpack<T, kWidth>(packs[i]);
        store_streaming(gradient + begin + at, gradients(values, begin + at, max_average));
      }
    }
  }

  // The gradient of kCount classes from `first` on.
  template <int kCount>
  SOFTTARGET_INLINE Pack<GradientOf<T>, kCount> gradients(const Pack<float, kCount>& logits,
                                                          int first, float& max_average) const {
    const auto probabilities = load_or_fill<kCount>(row_.probabilities(), first, 0);
    const auto weights = load_or_fill<kCount>(row_.weights(), first, 1);
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      RowColumn column = {exp(logits.values[i]), 0, row_.smoothed(probabilities.values[i]), {}};
      if constexpr (kHasClassInputs) {
        column.weight = weights.values[i];
        max_average = fmaxf(max_average, average_of(column));
      }
      values[i] = result_.gradient(visit_.target, scale_, column);
    }
    return round_to_pack<GradientOf<T>>(values);
  }

  // kCount values from `values[first]` on, at any alignment; `otherwise` if `values` is null.
  template <int kCount>
  SOFTTARGET_INLINE static Pack<float, kCount> load_or_fill(const float* values, int first,
                                                            float otherwise) {
    if (!values) return filled_pack<kCount>(otherwise);
    values += first;
    return misalignment<kCount>(values) == 0 ? load_pack<kCount>(values)
                                             : load_unaligned<kCount>(values);
  }

  const Row& row_;
  const Visit visit_;
  const RowResult result_;
  const float max_logit_, scale_;
};

// ---- Kernel -------------------------------------------------------------------------------------

template <typename Group>
SOFTTARGET_INLINE void write_update(const Updates& updates, int row, int32_t visits,
                                    int32_t label) {
  if (Group::thread_rank() != 0 || !updates.visits) return;
  updates.visits[row] = visits;
  if (updates.labels) updates.labels[row] = label;
}

template <typename T, typename Tiling, bool kHasClassInputs>
__global__ void __launch_bounds__(Tiling::kMaxBlockSize, Tiling::kMinBlocks)
    sampled_rows(const SampledForward call, const Constants constants, const Workspace workspace,
                 const SharedLayout layout) {
  using Group = typename Tiling::Group;
  using Writer = GradientWriter<T, Group, kHasClassInputs>;
  const Batch& batch = call.batch;
  const Updates& updates = call.updates;
  const int row = Group::row(), draws = call.table.draws;
  if (row >= batch.rows) return;
  const int64_t sample = batch.samples[row];
  const int64_t label = batch.labels ? batch.labels[row] : kNoLabel;
  const float scale = gradient_scale<Group>(call, constants, workspace);
  if (batch.labels && label == call.rule.ignore_index) {
    write_update<Group>(updates, row, 0, kNoLabel);
    return skip_row<T, Group>(call, workspace, row);
  }
  assert_sample(sample, call.table.samples);
  assert_label(batch, label);

  // The table's values are not used until after the first sweep, which hides their latency.
  const int32_t visits = call.table.visits[sample];
  const int32_t* const labels = call.table.check.labels;
  const int32_t last_label = labels ? labels[sample] : kNoLabel;
  const SharedArrays<T> shared = layout.arrays<T>(draws);
  if (Group::thread_rank() == 0) shared.state->scale = scale;
  SampledRow<T, kHasClassInputs> view(call, constants, row, static_cast<int>(label), shared.window);
  const SparseClasses<T, Group> sparse(shared, call.table.drawn + sample * draws, draws,
                                       view.label);
  const ThreadSums own = sum_row<Tiling>(view, layout);

  assert_visits(visits);
  const bool needs_argmax = (labels || updates.labels) && view.probabilities();
  const int32_t own_label = needs_argmax ? own.argmax.reduce<Group>() : view.label;
  const Visit visit = plan_visit(call.rule, visits, is_relabelled(last_label, own_label));
  RowSums<float> sums = own.for_target(visit.target);
  const bool needs_masks = mask_label_sums<Tiling>(view, visit, own.running.max, sums);
  if (Group::thread_rank() == 0) shared.state->needs_masks = needs_masks;
  sparse.add_to_sums(view, visit, own.running.max, sums);
  const RowResult result = finish_in_group<Group>(visit.target, sums);
  if (Group::thread_rank() == 0) shared.state->visit = visit, shared.state->result = result;

  write_update<Group>(updates, row, result.is_finite ? visit.visits_after : 0, own_label);
  if (updates.drawn && result.is_finite) {
    int32_t* const drawn = updates.drawn + int64_t{row} * draws;
    if (visit.has_average && visit.writes_table) {
      const float offset = draw_offset(call.seeds[row], visit.visits_after);
      draw_row<Tiling>(view, visit, result, own, shared, draws, offset, drawn);
    } else {
#pragma unroll 1
      for (int draw = Group::thread_rank(); draw < draws; draw += Group::size()) {
        drawn[draw] = visit.has_average ? shared.classes[draw] : 0;
      }
    }
  }
  if (!call.outputs.gradient) return;

  Group::sync();  // the gradient may alias the logits, which other threads were still reading
  const RowState& state = *shared.state;
  if (call.outputs.metrics) {
    write_metrics<T, Group, kHasClassInputs>(
        call, row, view.label, summary_of(state.visit, state.result, own.running.max));
  }
  const Writer writer(view, state.visit, state.result, own.running.max, state.scale);
  float max_average = state.needs_masks ? writer.write_masked_row() : writer.write_row();
  Group::sync();  // the sparse classes overwrite what other threads wrote
  max_average = fmaxf(max_average, sparse.write_gradient(view, writer));
  report_visit<Group, kHasClassInputs>(call, workspace, row, view.label, state.scale, state.visit,
                                       state.result, max_average);
}

}  // namespace softtarget::cuda
