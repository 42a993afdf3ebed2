// Built without sanitizers, which would take each switch of stack for an exception.
#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace emulator {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 * 1024 + 320;  // uneven, or all stacks would share cache sets

enum class State { kRunnable, kAtBarrier, kAtLanes, kReturned };

struct Fiber {
  void* registers[5];
  bool has_started;
  Extent index;
  int turn;  // its place in the order
  State state;
  Site site;
  unsigned mask;
  int source_lane;
  uint64_t offered, received;
  std::vector<Copy> started_copies, committed_copies;
};

Fiber host, threads[kMaxThreads];
Fiber* current = &host;
char stacks[kMaxThreads][kStackBytes];

const std::function<void()>* kernel_body;
std::vector<int> thread_of_turn;
uint64_t runnable_turns[kMaxThreads / 64];
unsigned waiting_lanes[kMaxThreads / kWarp];
int waiting_at_barrier;
std::string fault;

int thread_count() { return thread_of_turn.size(); }
int number_of(const Fiber& thread) { return &thread - threads; }
std::string describe(Site site) { return site.file + (":" + std::to_string(site.line)); }

bool operator!=(Site a, Site b) {
  return a.line != b.line || (a.file != b.file && std::strcmp(a.file, b.file) != 0);
}

std::vector<int> arrange(int count, Order order) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == Order::kDescending) std::reverse(numbers.begin(), numbers.end());
  // Seeded by the count and the block, so that a failure repeats when its test is run alone.
  std::minstd_rand random(count + block_index.x);
  if (order == Order::kShuffled) std::shuffle(numbers.begin(), numbers.end(), random);
  return numbers;
}

void wake(Fiber& thread) {
  thread.state = State::kRunnable;
  runnable_turns[thread.turn / 64] |= uint64_t{1} << thread.turn % 64;
}

Fiber& take_runnable() {
  for (uint64_t& turns : runnable_turns) {
    if (!turns) continue;
    const int turn = (&turns - runnable_turns) * 64 + __builtin_ctzll(turns);
    turns &= turns - 1;
    return threads[thread_of_turn[turn]];
  }
  return host;
}

void run_thread();

// swapcontext makes a system call each time, so a context serves only to reach a new stack.
[[gnu::noinline]] void enter(Fiber& fiber) {
  if (fiber.has_started) __builtin_longjmp(fiber.registers, 1);
  fiber.has_started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[number_of(fiber)], 0, kStackBytes};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

[[gnu::noinline]] void switch_to(Fiber& next) {
  Fiber& previous = *current;
  current = &next;
  thread_index = next.index;
  previous.has_started = true;
  if (!__builtin_setjmp(previous.registers)) enter(next);
}

void run_thread() {
  while (true) {
    (*kernel_body)();
    current->state = State::kReturned;
    switch_to(take_runnable());
  }
}

// From a fiber, which is never resumed.
void fail(const std::string& problem) {
  fault = "thread " + std::to_string(number_of(*current)) + " at " + describe(current->site) + ": ";
  fault += problem;
  switch_to(host);
}

void find_stuck_thread() {
  for (int number = 0; number < thread_count() && fault.empty(); ++number) {
    const Fiber& thread = threads[number];
    if (thread.state == State::kReturned) continue;
    fault = "thread " + std::to_string(number) + " at " + describe(thread.site) + ": ";
    fault += thread.state == State::kAtBarrier ? "divergent barrier: not every thread reaches it"
                                               : "wrong mask: it names a lane that never arrives";
  }
}

void run_block(int count, Order order) {
  thread_of_turn = arrange(count, order);
  std::fill(std::begin(runnable_turns), std::end(runnable_turns), 0);
  std::fill(std::begin(waiting_lanes), std::end(waiting_lanes), 0);
  waiting_at_barrier = 0;
  fault.clear();
  for (int turn = 0; turn < count; ++turn) {
    const unsigned number = thread_of_turn[turn];
    threads[number].index = {number % block_extent.x, number / block_extent.x};
    threads[number].turn = turn;
    threads[number].started_copies.clear();
    threads[number].committed_copies.clear();
    wake(threads[number]);
  }
  switch_to(take_runnable());
  find_stuck_thread();
  if (fault.empty()) return;
  for (Fiber& thread : threads) thread.has_started = false;
  throw std::runtime_error("emulated block " + std::to_string(block_index.x) + ", " + fault);
}

void release_block() {
  uint64_t any_vote = 0;
  for (int number = 0; number < thread_count(); ++number) {
    const Fiber& thread = threads[number];
    if (thread.site != current->site) fail("divergent barrier: met " + describe(thread.site));
    any_vote |= thread.offered;
  }
  for (int number = 0; number < thread_count(); ++number) {
    threads[number].received = any_vote;
    wake(threads[number]);
  }
  waiting_at_barrier = 0;
}

void release_lanes(Fiber* warp, unsigned mask) {
  for (unsigned lanes = mask; lanes; lanes &= lanes - 1) {
    Fiber& thread = warp[__builtin_ctz(lanes)];
    if (thread.mask != mask) fail("wrong mask: a lane that it names gives another mask");
    if (thread.site != current->site) fail("divergent lanes: met " + describe(thread.site));
    thread.received = warp[thread.source_lane].offered;
    wake(thread);
  }
}

Fiber& arrive(State state, uint64_t offered, Site site) {
  current->state = state;
  current->offered = offered;
  current->site = site;
  return *current;
}

}  // namespace

void run_grid(int blocks, Extent block, int shared_bytes, Order order,
              const std::function<void()>& kernel) {
  const uint64_t count = uint64_t{block.x} * block.y;
  if (blocks < 1 || count < 1 || count > kMaxThreads) {
    throw std::runtime_error("invalid launch: " + std::to_string(blocks) + " blocks of " +
                             std::to_string(count) + " threads");
  }
  kernel_body = &kernel;
  block_extent = block;
  block_index = {};
  std::vector<char> shared(shared_bytes);
  dynamic_shared = shared.data();
  for (const int number : arrange(blocks, order)) {
    block_index.x = number;
    std::fill(shared.begin(), shared.end(), '\xff');
    run_block(count, order);
  }
}

bool meet_block(bool vote, Site site) {
  Fiber& self = arrive(State::kAtBarrier, vote, site);
  if (++waiting_at_barrier == thread_count()) release_block();
  switch_to(take_runnable());
  return self.received;
}

uint64_t meet_lanes(unsigned mask, uint64_t value, int distance, Site site) {
  Fiber& self = arrive(State::kAtLanes, value, site);
  const int warp = number_of(self) / kWarp, lane = number_of(self) % kWarp;
  self.mask = mask;
  self.source_lane = lane ^ distance;
  if (!(mask >> lane & 1)) fail("wrong mask: it leaves out the caller's lane");
  if (self.source_lane >= kWarp || !(mask >> self.source_lane & 1)) {
    fail("wrong mask: it leaves out the lane that is read");
  }
  waiting_lanes[warp] |= 1u << lane;
  if ((waiting_lanes[warp] & mask) == mask) {
    waiting_lanes[warp] &= ~mask;
    release_lanes(&threads[warp * kWarp], mask);
  }
  switch_to(take_runnable());
  return self.received;
}

void start_copy(void* to, const void* from, int bytes, Site site) {
  current->site = site;
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes != 0) {
    fail("misaligned asynchronous copy");
  }
  current->started_copies.push_back({to, from, bytes});
}

void commit_copies() {
  std::vector<Copy>& started = current->started_copies;
  std::vector<Copy>& committed = current->committed_copies;
  committed.insert(committed.end(), started.begin(), started.end());
  started.clear();
}

bool take_committed_copy(Copy& copy) {
  if (current->committed_copies.empty()) return false;
  copy = current->committed_copies.back();
  current->committed_copies.pop_back();
  return true;
}

}  // namespace emulator
