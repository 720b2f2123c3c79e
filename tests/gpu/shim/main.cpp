// Answers top-k requests from standard input with masks on standard output.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <vector>

#include "cuda/kernels.h"

namespace {

// Followed by the scores, and by the prefer bytes if there are any.
struct Request {
  int64_t dtype, rows, cols, k, absolute, has_prefer, multiprocessors;
  int64_t misalignment;  // of every array, in elements
};

// Ends where its allocation ends, so that one byte too far is caught, and starts out as garbage.
struct Array {
  std::vector<uint8_t> storage;
  uint8_t* data;
  size_t nbytes;

  Array(size_t nbytes, size_t offset)
      : storage(offset + nbytes, 0xA5), data(storage.data() + offset), nbytes(nbytes) {}

  void read() {
    if (nbytes && std::fread(data, nbytes, 1, stdin) != 1) std::abort();
  }
};

void answer(const Request& r) {
  const auto dtype = tsx::Dtype(r.dtype);
  const size_t count = r.rows * r.cols, itemsize = dtype == tsx::Dtype::kFloat32 ? 4 : 2;
  Array scores(count * itemsize, r.misalignment * itemsize), mask(count, r.misalignment);
  Array prefer(r.has_prefer ? count : 0, r.misalignment);
  Array workspace(tsx::cuda::topk_workspace_bytes(r.rows, r.cols, r.multiprocessors), 0);
  scores.read();
  prefer.read();
  char stream;
  tsx::cuda::topk_mask(scores.data, dtype, r.rows, r.cols, r.k, r.absolute,
                       r.has_prefer ? prefer.data : nullptr, mask.data, workspace.data,
                       r.multiprocessors, 0, &stream);
  if (count) std::fwrite(mask.data, count, 1, stdout);
}

}  // namespace

int main() try {
  tsx::cuda::check_device(0);
  for (Request request; std::fread(&request, sizeof(request), 1, stdin) == 1;) answer(request);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
