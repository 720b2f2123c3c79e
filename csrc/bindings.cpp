// The Python module. It links no libtorch: tensors arrive as addresses that Python has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>
#include <type_traits>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cuda/kernels.h"

namespace py = pybind11;

namespace tsx {
namespace {

// What Python passes for a kernel's parameter: an address for a pointer, a number for an enum.
template <class T>
using FromPython = std::conditional_t<std::is_pointer_v<T>, uintptr_t,
                                      std::conditional_t<std::is_enum_v<T>, int, T>>;

// Wraps a kernel in a function that takes Python's arguments, and runs without the GIL.
template <class Result, class... Args>
py::cpp_function wrap(Result (*kernel)(Args...)) {
  const auto call = [kernel](FromPython<Args>... args) { return kernel((Args)args...); };
  return py::cpp_function(call, py::call_guard<py::gil_scoped_release>());
}

// Binds a struct that the kernels take. `bytes()` of it lets tests send it to another process.
template <class T>
py::class_<T> bind_struct(py::module_& module, const char* name) {
  return py::class_<T>(module, name).def("__bytes__", [](const T& self) {
    return py::bytes(reinterpret_cast<const char*>(&self), sizeof self);
  });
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

// The next two let a fused block see whether it has changed, which in Python takes as long as a
// small block does. A table is a dict, or a class.
PyObject* dict_of(const py::handle table) {
  PyObject* const dict =
      PyType_Check(table.ptr()) ? ((PyTypeObject*)table.ptr())->tp_dict : table.ptr();
  if (!dict || !PyDict_Check(dict)) throw py::type_error("a table must be a dict or a class");
  return dict;
}

// Whether the tables' values, in order, are the very objects in `expected`.
bool holds_same_objects(const py::list& tables, const py::list& expected) {
  Py_ssize_t next = 0;
  for (const py::handle table : tables) {
    PyObject *const dict = dict_of(table), *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, nullptr, &value); ++next) {
      if (next == PyList_GET_SIZE(expected.ptr())) return false;
      if (value != PyList_GET_ITEM(expected.ptr(), next)) return false;
    }
  }
  return next == PyList_GET_SIZE(expected.ptr());
}

// A number that changes with any of these tables (PEP 509), and with the class of any other object.
// None where Python keeps no such count. Its reads do not wait for each other, which matters after
// the weights have pushed all of these out of the caches.
std::optional<uint64_t> version_of([[maybe_unused]] const py::dict& first,
                                   [[maybe_unused]] const py::list& others) {
#if PY_VERSION_HEX < 0x030c0000
  uint64_t version = ((PyDictObject*)first.ptr())->ma_version_tag;
  for (const py::handle own : others) {
    const bool is_table = PyDict_Check(own.ptr()) || PyType_Check(own.ptr());
    version =
        version * 0x9e3779b97f4a7c15 +
        (is_table ? ((PyDictObject*)dict_of(own))->ma_version_tag : uintptr_t(Py_TYPE(own.ptr())));
  }
  return version;
#else
  return std::nullopt;
#endif
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using namespace cpu;
  using namespace py::literals;
  using i64 = int64_t;

  bind_struct<Encoding>(module, "Encoding")
      .def(py::init([](i64 rows, i64 cols, i64 group, int bits, int stored, int zero, int dtype) {
             return Encoding{rows, cols, group, bits, stored, zero, Dtype{dtype}};
           }),
           "rows"_a, "cols"_a, "group_size"_a, "bits"_a, "code_bits"_a, "zero_code"_a, "dtype"_a);
  bind_struct<Slices>(module, "Slices")
      .def(py::init<Encoding, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64>(),
           "encoding"_a, "bands"_a, "band_rows"_a, "tiles"_a, "tile_groups"_a, "block_height"_a,
           "length_unit"_a, "edges"_a, "offsets"_a, "lengths"_a, "rows"_a, "scales"_a,
           "zero_points"_a, "columns"_a);
  bind_struct<Panels>(module, "Panels")
      .def(py::init<Encoding, i64, i64, i64, i64, i64, i64, i64, i64>(), "encoding"_a, "panels"_a,
           "groups"_a, "group_words"_a, "row_words"_a, "narrow_bits"_a, "words"_a, "scales"_a,
           "zero_points"_a);
  bind_struct<GridParams>(module, "GridParams")
      .def(py::init<int, bool, float, int>(), "bits"_a, "symmetric"_a, "scale"_a, "zero_point"_a);

  bind_struct<Vector>(module, "Vector").def(py::init([](uintptr_t address, int dtype) {
    return Vector{reinterpret_cast<const void*>(address), Dtype{dtype}};
  }));
  bind_struct<Norm>(module, "Norm")
      .def(py::init<Vector, Vector, float, float, bool>(), "gain"_a, "shift"_a, "epsilon"_a,
           "gain_offset"_a, "subtracts_mean"_a);
  bind_struct<Layer>(module, "Layer")
      .def(py::init([](const Layer::Layout& layout, uintptr_t data, i64 first_row, i64 rows,
                       GridParams input_grid, Vector bias, Vector scales) {
             const auto* const bytes = reinterpret_cast<const uint8_t*>(data);
             return Layer{layout, bytes, first_row, rows, input_grid, bias, scales};
           }),
           "layout"_a, "data"_a, "first_row"_a, "rows"_a, "input_grid"_a, "bias"_a, "scales"_a);
  py::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("quick_gelu", Activation::kQuickGelu)
      .value("silu", Activation::kSilu);
  using MaybeNorm = std::optional<Norm>;
  bind_struct<Attention>(module, "Attention")
      .def(py::init<Norm, Layer, Layer, Layer, Layer, i64, float, MaybeNorm, MaybeNorm, MaybeNorm,
                    float>(),
           "norm"_a, "query"_a, "key"_a, "value"_a, "output"_a, "head_size"_a, "scale"_a,
           "query_norm"_a, "key_norm"_a, "output_norm"_a, "soft_cap"_a);
  bind_struct<FeedForward>(module, "FeedForward")
      .def(py::init<Norm, Layer, std::optional<Layer>, Layer, Activation, MaybeNorm>(), "norm"_a,
           "up"_a, "multiplier"_a, "down"_a, "activation"_a, "output_norm"_a);
  bind_struct<DecoderInputs>(module, "DecoderInputs")
      .def(py::init([](uintptr_t keys, uintptr_t values, i64 capacity, i64 held, uintptr_t cos,
                       uintptr_t sin, i64 rotary_size, i64 rotary_stride, uintptr_t spans,
                       bool averages) {
        return DecoderInputs{(void*)keys,     (void*)values, capacity,    held,
                             (void*)cos,      (void*)sin,    rotary_size, rotary_stride,
                             (int32_t*)spans, averages};
      }));
  bind_struct<Block>(module, "Block")
      .def(py::init<Attention, FeedForward, bool>(), "attention"_a, "feed_forward"_a,
           "norms_first"_a);
  bind_struct<BatchNorm>(module, "BatchNorm")
      .def(py::init<Vector, Vector, Vector, Vector, float>(), "mean"_a, "variance"_a, "gain"_a,
           "shift"_a, "epsilon"_a);
  bind_struct<Axis>(module, "Axis")
      .def(py::init<i64, i64, i64, i64, i64, i64>(), "input"_a, "output"_a, "kernel"_a, "stride"_a,
           "padding"_a, "dilation"_a);
  bind_struct<Convolution>(module, "Convolution")
      .def(py::init<Layer, i64, std::array<Axis, 3>, BatchNorm, Activation>(), "layer"_a,
           "groups"_a, "axes"_a, "norm"_a, "activation"_a);
  bind_struct<Sequences>(module, "Sequences")
      .def(py::init<i64, i64, bool>(), "count"_a, "length"_a, "is_causal"_a);

  // Returns {name: a namespace of that build's kernels}, slowest first.
  module.def("supported_kernels", [] {
    py::dict builds;
    for (const auto& [name, kernels] : cpu::supported_kernels()) {
      const py::object table = py::module_::import("types").attr("SimpleNamespace")();
#define TSX_BIND(kernel) table.attr(#kernel) = wrap(kernels.kernel);
      TSX_CPU_KERNELS(TSX_BIND)
      builds[name.c_str()] = table;
    }
    return builds;
  });
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("holds_same_objects", holds_same_objects);
  module.def("version_of", version_of);
  // os.getenv takes a microsecond to find that a name is unset. A str's view ends in a null byte.
  module.def("getenv", [](std::string_view name) -> const char* { return getenv(name.data()); });
  module.attr("openmp") = GOMP_parallel != nullptr;
#ifdef TSX_CUDA  // the submodule exists only in a build with nvcc
  py::module_ on_gpu = module.def_submodule("cuda");
  on_gpu.attr("check_device") = wrap(cuda::check_device);
  on_gpu.attr("topk_workspace_bytes") = wrap(cuda::topk_workspace_bytes);
  on_gpu.attr("topk_mask") = wrap(cuda::topk_mask);
#endif
}

}  // namespace tsx
