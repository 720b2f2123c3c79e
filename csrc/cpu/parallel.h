// Threads. The OpenMP runtime is the one that torch has loaded, so kernels and torch ops share one
// thread pool and neither waits for the other's threads to stop spinning.
//
// It is called through GNU's interface, which LLVM's and Intel's runtimes offer too. A pragma would
// make Clang bring a second runtime, whose threads would fight torch's for the cores.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <mutex>

// Weak, so that they are null in a process with no runtime.
extern "C" {
__attribute__((weak, visibility("default"))) void GOMP_parallel(void (*body)(void*), void* context,
                                                                unsigned threads, unsigned flags);
__attribute__((weak, visibility("default"))) int omp_get_max_threads();
__attribute__((weak, visibility("default"))) int omp_get_num_threads();
__attribute__((weak, visibility("default"))) int omp_get_thread_num();
}

namespace tsx::cpu::TSX_ISA {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Limits `threads` to as many as `elements` of work justify: waking one costs a few microseconds.
inline int threads_for(int64_t elements, int threads) {
  constexpr int64_t kGrain = 1 << 14;
  return int(std::clamp<int64_t>(elements / kGrain, 1, threads));
}

// The body of parallel_for. It is not a template, so that each kernel's body is compiled once.
__attribute__((noinline)) inline void share_out(int64_t count, int threads, const void* context,
                                                void (*body)(const void* context, int64_t begin,
                                                             int64_t end)) {
  // One thread never enters the runtime, whose pool does not survive a fork.
  if (threads <= 1 || count <= 1 || !GOMP_parallel) {
    if (count > 0) body(context, 0, count);
    return;
  }
  std::exception_ptr failure;
  std::mutex failing;
  auto take_share = [&] {
    const int64_t shares = std::min<int64_t>({count, threads, omp_get_num_threads()});
    const int64_t share = omp_get_thread_num();
    try {
      if (share < shares) body(context, count * share / shares, count * (share + 1) / shares);
    } catch (...) {
      const std::lock_guard lock(failing);
      failure = std::current_exception();
    }
  };
  // The team keeps its full size even when some threads get no share: libgomp ends the threads that
  // a smaller team leaves out, and torch's next op would have to start them again.
  GOMP_parallel([](void* own) { (*static_cast<decltype(take_share)*>(own))(); }, &take_share,
                std::max(threads, omp_get_max_threads()), 0);
  if (failure) std::rethrow_exception(failure);
}

// Calls body(begin, end) once in each thread, on even shares of [0, count).
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  share_out(count, threads, &body, [](const void* context, int64_t begin, int64_t end) {
    const Body own = *static_cast<const Body*>(context);  // no store can alias a local's captures
    own(begin, end);
  });
}

}  // namespace tsx::cpu::TSX_ISA
