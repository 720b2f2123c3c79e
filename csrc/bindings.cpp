// The Python module. It links no libtorch: tensors arrive as addresses that Python has checked.
#include <pybind11/pybind11.h>

#include <cstdint>
#include <type_traits>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/kernels.h"

namespace py = pybind11;

namespace tsx {
namespace {

// What Python passes for a kernel's parameter: an address for a pointer, a number for an enum.
template <class T>
using FromPython = std::conditional_t<std::is_pointer_v<T>, uintptr_t,
                                      std::conditional_t<std::is_enum_v<T>, int, T>>;

// Adds one entry of the table as a method that runs without the GIL.
template <class Result, class... Args>
void bind(py::class_<cpu::Kernels>& table, const char* name,
          Result (*cpu::Kernels::*kernel)(Args...)) {
  table.def(
      name,
      [kernel](const cpu::Kernels& self, FromPython<Args>... args) {
        return (self.*kernel)((Args)args...);
      },
      py::call_guard<py::gil_scoped_release>());
}

// Asks for the whole 2 MB pages inside a fresh allocation to be faulted in as such: filling 64 MB
// in 4 KB pages takes 16,384 faults, several times as long as any kernel here.
void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t nbytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (address + kPage - 1) / kPage * kPage;
  const uintptr_t end = (address + nbytes) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void bind_cpu(py::module_& module) {
  using cpu::Encoding, cpu::Kernels, cpu::Panels, cpu::Slices;
  using namespace py::literals;
  using i64 = int64_t;

  py::class_<Encoding>(module, "Encoding")
      .def(py::init([](i64 rows, i64 cols, i64 group_size, int code_bits, int zero, int dtype) {
             return Encoding{rows, cols, group_size, code_bits, zero, Dtype{dtype}};
           }),
           "rows"_a, "cols"_a, "group_size"_a, "code_bits"_a, "zero_code"_a, "dtype"_a);
  py::class_<Slices>(module, "Slices")
      .def(py::init<Encoding, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64>(),
           "encoding"_a, "panels"_a, "panel_rows"_a, "tiles"_a, "tile_groups"_a, "edges"_a,
           "offsets"_a, "lengths"_a, "rows"_a, "scales"_a, "zero_points"_a, "columns"_a);
  py::class_<Panels>(module, "Panels")
      .def(py::init<Encoding, i64, i64, i64, i64, i64, i64, i64>(), "encoding"_a, "panels"_a,
           "groups"_a, "group_words"_a, "row_words"_a, "words"_a, "scales"_a, "zero_points"_a);

  py::class_<Kernels> table(module, "Kernels");
  bind(table, "topk_mask", &Kernels::topk_mask);
  bind(table, "apply_mask", &Kernels::apply_mask);
  bind(table, "fake_quantize", &Kernels::fake_quantize);
  bind(table, "quantize", &Kernels::quantize);
  bind(table, "plan_slices", &Kernels::plan_slices);
  bind(table, "fill_slices", &Kernels::fill_slices);
  bind(table, "slices_linear", &Kernels::slices_linear);
  bind(table, "slices_lookup", &Kernels::slices_lookup);
  bind(table, "fill_panels", &Kernels::fill_panels);
  bind(table, "panels_linear", &Kernels::panels_linear);
  bind(table, "panels_lookup", &Kernels::panels_lookup);

  module.def("supported_kernels", [] {
    py::dict builds;
    for (const auto& [name, kernels] : cpu::supported_kernels()) {
      builds[name.c_str()] = py::cast(kernels, py::return_value_policy::reference);
    }
    return builds;
  });
  module.def("advise_huge_pages", advise_huge_pages);
#ifdef _OPENMP
  module.attr("openmp") = true;
#else
  module.attr("openmp") = false;
#endif
}

}  // namespace
}  // namespace tsx

PYBIND11_MODULE(_C, module) { tsx::bind_cpu(module); }
