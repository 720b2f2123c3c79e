// Runs one build of the CPU kernels in a process of its own, so that it can be for another
// processor.
//
// Every number is an int64 and every block a size and then its bytes. A request on standard input
// is the kernel's name; a count of buffers, and those; a count of pointers inside them, each as its
// buffer, its offset and the buffer that it points to; and two numbers for each argument: a
// buffer's index (or -1) and a value. The answer is the result, and the buffers again.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>
#include <type_traits>

#include "../../csrc/cpu/kernels.h"

namespace tsx::cpu::TSX_ISA {
extern const Kernels kKernels;
}

namespace {

using Buffers = std::vector<std::string>;

int64_t read_number() {
  int64_t number;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::exit(0);
  return number;
}

std::string read_block() {
  std::string block(read_number(), 0);
  if (std::fread(block.data(), 1, block.size(), stdin) != block.size()) std::exit(1);
  return block;
}

template <class T>
constexpr bool kIsVector = false;
template <class T>
constexpr bool kIsVector<std::vector<T>> = true;

template <class T>
std::decay_t<T> read_argument(Buffers& buffers) {
  const int64_t index = read_number(), value = read_number();
  void* const address = index < 0 ? nullptr : buffers[index].data();
  if constexpr (kIsVector<std::decay_t<T>>) {
    const auto* const first = static_cast<typename std::decay_t<T>::pointer>(address);
    return std::decay_t<T>(first, first + buffers[index].size() / sizeof *first);
  } else if constexpr (std::is_reference_v<T>) {
    return *static_cast<std::remove_reference_t<T>*>(address);
  } else if constexpr (std::is_pointer_v<T>) {
    return static_cast<T>(address);
  } else {
    return T(value);
  }
}

template <class Result, class... Args>
int64_t call(Result (*kernel)(Args...), Buffers& buffers) {
  const std::tuple<std::decay_t<Args>...> arguments{read_argument<Args>(buffers)...};
  if constexpr (std::is_void_v<Result>) {
    return std::apply(kernel, arguments), 0;
  } else {
    return std::apply(kernel, arguments);
  }
}

}  // namespace

int main() {
  const tsx::cpu::Kernels& kernels = tsx::cpu::TSX_ISA::kKernels;
  for (;;) {
    const std::string wanted = read_block();
    Buffers buffers(read_number());
    for (std::string& buffer : buffers) buffer = read_block();
    for (int64_t pointers = read_number(); pointers > 0; --pointers) {
      const int64_t holder = read_number(), offset = read_number();
      const char* const address = buffers[read_number()].data();
      std::memcpy(buffers[holder].data() + offset, &address, sizeof address);
    }
    int64_t result = 0;
#define TSX_CALL_IF_WANTED(name) \
  if (wanted == #name) result = call(kernels.name, buffers);
    TSX_CPU_KERNELS(TSX_CALL_IF_WANTED)
    std::fwrite(&result, sizeof result, 1, stdout);
    for (const std::string& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    std::fflush(stdout);
  }
}
