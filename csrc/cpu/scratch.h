// Temporary memory for kernels: `Scratch` owns some, and `Arena` divides some into arrays.
#pragma once

#include <utility>
#include <vector>

#include "parallel.h"

namespace tsx::cpu::TSX_ISA {

// Uninitialized, cache-line-aligned memory that stays valid until this object is destroyed.
//
// Each thread keeps a stack of free buffers, because faulting in fresh pages costs more than a
// small product. A Scratch takes the top one and puts it back, so nested ones never share memory.
class Scratch {
 public:
  explicit Scratch(int64_t nbytes) {
    if (!free_.empty()) {
      own_ = std::move(free_.back());
      free_.pop_back();
    }
#ifdef __SANITIZE_ADDRESS__
    own_ = {};  // or the room left by a larger request would hide an overrun
#endif
    const size_t lines = ceil_div(nbytes, sizeof(Line));
    if (lines > own_.size()) own_ = std::vector<Line>(lines);
  }
  ~Scratch() { free_.push_back(std::move(own_)); }

  template <class T = void>
  T* data() const {
    return (T*)own_.data();
  }

 private:
  struct alignas(64) Line {
    Line() {}  // leaves the bytes uninitialized
    char bytes[64];
  };

  static inline thread_local std::vector<std::vector<Line>> free_;
  std::vector<Line> own_;
};

// Hands out consecutive arrays from the address `next` on, each starting on a cache line. To find
// the bytes that some arrays need, take them from an arena that starts at 0 and then read `next`.
struct Arena {
  uintptr_t next;

  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(std::exchange(next, next + round_up(count * sizeof(T), 64)));
  }
};

}  // namespace tsx::cpu::TSX_ISA
