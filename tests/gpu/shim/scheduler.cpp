// Runs a block's threads as fibers, in a seeded random order, each until it has to wait.
//
// This file is compiled without instrumentation, and tells the sanitizers only what CUDA promises:
// a barrier orders a block's accesses, while a switch between fibers or a shuffle orders nothing.
// So ThreadSanitizer reports any race within a block, whatever order the fibers happened to take.
//
//   SHIM_SKIP_BARRIER=block.cuh:33    runs as if that line's barrier were deleted
//   SHIM_FAIL_CALL=2                  makes the third runtime call fail
#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

// Each is null unless its sanitizer is linked in.
#pragma weak __tsan_acquire
#pragma weak __tsan_release
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace shim {
namespace {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class State { kReady, kAtBarrier, kAtShuffle, kDone };

struct Fiber {
  void* jump[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void* tsan = nullptr;
  State state = State::kDone;
  int line = 0;  // of the barrier that it waits at
  unsigned barriers = 0;
  int distance = 0;
  uint64_t offered = 0, received = 0;
};

Fiber host, fibers[kMaxThreads];
Fiber* current = &host;
unsigned block;
const std::function<void()>* body;
std::mt19937 generator(0);
// Addresses that stand for events. Barriers alternate between two, or a thread that ran on to the
// next would publish its later writes to those still leaving this one.
char block_start, block_end, barrier[2];

[[noreturn]] void fail(const char* what) {
  std::fprintf(stderr, "shim: %s\n", what);
  std::_Exit(1);
}

void release(void* event) {
  if (__tsan_release) __tsan_release(event);
}

void acquire(void* event) {
  if (__tsan_acquire) __tsan_acquire(event);
}

void before_switch(Fiber& target) {
  current = &target;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(nullptr, target.stack, target.stack_bytes);
  }
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(target.tsan, __tsan_switch_to_fiber_no_sync);
}

void after_switch() {
  if (!__sanitizer_finish_switch_fiber) return;
  const bool from_host = current != &host;
  __sanitizer_finish_switch_fiber(nullptr, from_host ? &host.stack : nullptr,
                                  from_host ? &host.stack_bytes : nullptr);
}

[[gnu::noinline]] void jump_to(Fiber& target) { __builtin_longjmp(target.jump, 1); }

// The compiler's own jumps: swapcontext makes a system call, and the sanitizers intercept longjmp.
[[gnu::noinline]] void switch_to(Fiber& target) {
  if (__builtin_setjmp(current->jump) == 0) {
    before_switch(target);
    jump_to(target);
  }
  after_switch();
}

void wait_in(State state) {
  current->state = state;
  switch_to(host);
}

void fiber_main() {
  after_switch();
  while (true) {
    wait_in(State::kDone);
    acquire(&block_start);
    (*body)();
    release(&block_end);
  }
}

[[gnu::noinline]] void create(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  fiber.stack = context.uc_stack.ss_sp = std::malloc(kStackBytes);
  fiber.stack_bytes = context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (__tsan_create_fiber) {
    host.tsan = __tsan_get_current_fiber();
    fiber.tsan = __tsan_create_fiber(0);
  }
  if (__builtin_setjmp(host.jump) == 0) {
    before_switch(fiber);
    setcontext(&context);
  }
  after_switch();
}

bool all_in(State state, const Fiber* first, unsigned count) {
  return std::all_of(first, first + count, [&](const Fiber& f) { return f.state == state; });
}

// Wakes each warp that has met at a shuffle; failing that, the block if it has met at a barrier.
void wake(unsigned threads) {
  bool woke = false;
  for (Fiber* warp = fibers; warp < fibers + threads; warp += kWarpSize) {
    if (!all_in(State::kAtShuffle, warp, kWarpSize)) continue;
    for (int lane = 0; lane < int(kWarpSize); ++lane) {
      const int source = lane - warp[lane].distance;
      warp[lane].received = warp[source < 0 ? lane : source].offered;
      warp[lane].state = State::kReady;
    }
    woke = true;
  }
  if (woke) return;
  for (unsigned i = 0; i < threads; ++i) {
    if (fibers[i].state != State::kAtBarrier || fibers[i].line != fibers[0].line) {
      fail("threads diverged at a barrier or a shuffle");
    }
    fibers[i].state = State::kReady;
  }
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

void run_block(unsigned threads) {
  for (unsigned i = 0; i < threads; ++i) {
    if (!fibers[i].stack) create(fibers[i]);
    fibers[i].state = State::kReady;
    fibers[i].barriers = 0;
  }
  release(&block_start);
  while (true) {
    for (unsigned i : shuffled(threads)) {
      if (fibers[i].state == State::kReady) switch_to(fibers[i]);
    }
    if (all_in(State::kDone, fibers, threads)) break;
    wake(threads);
  }
  acquire(&block_end);
}

const char* const kSkippedBarrier = std::getenv("SHIM_SKIP_BARRIER");
const char* const kFailingCall = std::getenv("SHIM_FAIL_CALL");

bool is_skipped(const char* file, int line) {
  if (!kSkippedBarrier) return false;
  char place[256];
  std::snprintf(place, sizeof(place), "%s:%d", std::strrchr(file, '/') + 1, line);
  return std::strcmp(place, kSkippedBarrier) == 0;
}

}  // namespace

dim3 thread_index() { return dim3(unsigned(current - fibers)); }
dim3 block_index() { return dim3(block); }

void sync_block(const char* file, int line) {
  if (is_skipped(file, line)) return;
  void* event = &barrier[current->barriers++ % 2];
  current->line = line;
  release(event);
  wait_in(State::kAtBarrier);
  acquire(event);
}

uint64_t shuffle_up(uint64_t value, int distance) {
  current->offered = value;
  current->distance = distance;
  wait_in(State::kAtShuffle);
  return current->received;
}

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (threads > kMaxThreads || threads % kWarpSize) fail("a block must be up to 32 whole warps");
  body = &kernel;
  for (unsigned next : shuffled(blocks)) {
    block = next;
    run_block(threads);
  }
}

bool call_fails() {
  static int calls = 0;
  return kFailingCall && std::atoi(kFailingCall) == calls++;
}

}  // namespace shim
