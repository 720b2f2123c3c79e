// A native routine that runs linear, ReLU, linear through csrc/cpu/products.h, with its own
// threads, scratch memory and layout of activations.
//
// test_products.py writes a request to standard input as blocks, each an int64 size and its bytes.
// The answer on standard output is y, token-major. A broken promise ends the program with a
// message.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "../../csrc/cpu/products.h"
#include "../../csrc/cpu/scratch.h"
#include "../../csrc/cpu/simd.h"

using namespace tsx::cpu;
using namespace tsx::cpu::TSX_ISA;

thread_local int64_t allocations = 0;

void* operator new(size_t size) { return ++allocations, std::malloc(size); }
void* operator new(size_t size, std::align_val_t alignment) {
  return ++allocations, std::aligned_alloc(size_t(alignment), round_up(size, size_t(alignment)));
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }

namespace {

constexpr uint8_t kPoison = 0xff;  // four of these are a NaN
constexpr int64_t kGuardBytes = 256;

void require(bool condition, const char* failure) {
  if (condition) return;
  std::fputs(failure, stderr);
  std::_Exit(1);
}

std::string read_block() {
  int64_t size;
  require(std::fread(&size, sizeof size, 1, stdin) == 1, "the request is cut short");
  std::string block(size, 0);
  require(std::fread(block.data(), 1, size, stdin) == size_t(size), "the request is cut short");
  return block;
}

template <class T>
const T* as(const std::string& block) {
  return reinterpret_cast<const T*>(block.data());
}

struct ReadLayer {
  const std::string kind = read_block(), layout = read_block(), grid = read_block();
  const std::string data = read_block();

  Product product(int64_t tokens) const {
    if (kind == "slices") return slices_product(*as<Slices>(layout), as<uint8_t>(data), tokens);
    if (kind == "panels") return panels_product(*as<Panels>(layout), as<uint8_t>(data), tokens);
    if (kind == "pairs") {
      return integer_product(*as<Slices>(layout), *as<GridParams>(grid), as<uint8_t>(data), tokens);
    }
    return integer_product(*as<Panels>(layout), *as<GridParams>(grid), as<uint8_t>(data), tokens);
  }
};

// Poisoned memory with a guard behind it. Several are alive in one thread, so Scratch must nest.
struct Memory {
  const int64_t nbytes;
  const Scratch scratch{nbytes + kGuardBytes};

  explicit Memory(int64_t size) : nbytes(size) {
    std::memset(scratch.data(), kPoison, nbytes + kGuardBytes);
  }
  ~Memory() {
    const uint8_t* const guard = scratch.data<uint8_t>() + nbytes;
    require(std::count(guard, guard + kGuardBytes, kPoison) == kGuardBytes, "a guard was written");
  }
};

struct Style {
  int64_t is_feature_major, spare;  // the stride is `spare` elements more than it must be
};

// One batch of activations.
struct Batch {
  const int64_t stride;
  const Memory memory;
  const Activations view;

  Batch(Style style, int64_t tokens, int64_t features)
      : stride((style.is_feature_major ? round_up(tokens, kLanes) : features) + style.spare),
        memory((style.is_feature_major ? features : tokens) * stride * sizeof(float)),
        view{memory.scratch.data(), stride, bool(style.is_feature_major)} {}

  float& at(int64_t token, int64_t feature) const {
    return *static_cast<float*>(view.from(token, feature).data);
  }
};

// Computes rows [first, end) in pieces that fit no kernel's blocks, loading the input only once.
void multiply_rows(const Product& product, Operands operands, int64_t first, int64_t end) {
  constexpr int64_t kPiece = 37;
  const Memory memory(product.scratch_bytes);
  const Activations y = operands.y;
  const int64_t allocations_before = allocations;
  operands.scratch = memory.scratch.data();
  for (int64_t row = first; row < end; row += kPiece, operands.reuses_input = true) {
    operands.y = y.from(0, row);
    product.run(operands, row, std::min(end, row + kPiece));
  }
  require(allocations == allocations_before, "a product allocated memory");
}

void multiply_on_two_threads(const Product& product, const Operands& operands) {
  const int64_t rows = product.encoding->rows;
  std::thread other(multiply_rows, product, operands, rows / 3, rows);
  multiply_rows(product, operands, 0, rows / 3);
  other.join();
}

}  // namespace

int main() {
  const ReadLayer first, second;
  const std::string bias = read_block(), styles = read_block(), input = read_block();
  const int64_t cols = as<Encoding>(first.layout)->cols, tokens = input.size() / 4 / cols;
  const Product up = first.product(tokens), down = second.product(tokens);
  const int64_t features = up.encoding->rows, rows = down.encoding->rows;
  const int64_t most = std::min(up.max_tokens, down.max_tokens);

  for (int64_t start = 0; start < tokens; start += most) {
    const int64_t count = std::min(most, tokens - start);
    const Style* const style = as<Style>(styles);
    const Batch x(style[0], count, cols), hidden(style[1], count, features);
    const Batch y(style[2], count, rows);
    const auto for_each = [&](int64_t size, const auto& body) {
      for (int64_t i = 0; i < count * size; ++i) body(i / size, i % size);
    };
    for_each(cols, [&](auto t, auto f) { x.at(t, f) = as<float>(input)[(start + t) * cols + f]; });
    multiply_on_two_threads(up, {x.view, hidden.view, {{bias.data()}}, count});
    for_each(features, [&](auto t, auto f) { hidden.at(t, f) = std::max(hidden.at(t, f), 0.0f); });
    multiply_on_two_threads(down, {hidden.view, y.view, {}, count});
    for_each(rows, [&](auto t, auto f) { std::fwrite(&y.at(t, f), sizeof(float), 1, stdout); });
  }
}
