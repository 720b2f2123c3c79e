// Mock accelerators for a CPU build of torch. Their tensors live in host memory, and each op runs
// its CPU kernel on aliases of them. What is kept of a real device is its rules: which devices one
// op may mix, which ops make the host wait, and on MPS that there is no float64.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

namespace {

using at::Tensor;
using namespace c10;

DeviceType mock_type = kCUDA;
DeviceIndex device_count = 0;
thread_local DeviceIndex current_index = 0;
std::atomic<bool> forbids_waits = false;

Device current_device() { return {mock_type, current_index}; }

DispatchKey key_of(DeviceType type) {
  return type == kCPU ? DispatchKey::CPU : type == kMPS ? DispatchKey::MPS : DispatchKey::CUDA;
}

void wait_for_device(const std::string& op) {
  TORCH_CHECK(!forbids_waits, "called a synchronizing operation: ", op);
}

void check_dtype(ScalarType dtype) {
  TORCH_CHECK_TYPE(mock_type != kMPS || dtype != kDouble, "MPS does not support float64");
}

// Work is done by the time its op returns, so streams and events have nothing to do.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return mock_type; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { wait_for_device("synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device("synchronize"); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, DeviceIndex) const noexcept override {}
} guard;

struct HostMemory : Allocator {
  DataPtr allocate(size_t nbytes) override {
    void* data = alloc_cpu(nbytes);
    return {data, data, &free_cpu, current_device()};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    std::memcpy(to, from, nbytes);
  }
} allocator;

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Allocator* getPinnedMemoryAllocator() const override { return GetAllocator(kCPU); }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

// torch has made its hooks by the time Python can load this, and has no way to replace them.
template <class Interface>
void overwrite_hooks(const Interface& hooks) {
  static_assert(sizeof(Hooks<Interface>) == sizeof(Interface));
  new (const_cast<Interface*>(&hooks)) Hooks<Interface>;
}

// Returns the memory of `storage` as if it were on `device`. The result keeps it alive.
DataPtr borrow(const Storage& storage, Device device) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return {storage.mutable_data(), new Storage(storage), release, device};
}

Tensor alias_on(Device device, const Tensor& tensor) {
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(),
                  borrow(tensor.storage(), device),
                  device.is_cpu() ? GetAllocator(kCPU) : &allocator, /*resizable=*/true);
  Tensor alias = at::detail::make_tensor<TensorImpl>(
      std::move(storage), DispatchKeySet(key_of(device.type())), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  return alias;
}

// Replaces each tensor in an argument or result, which may be a list of them.
void map_tensors(IValue& value, const std::function<Tensor(const Tensor&)>& replace) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = replace(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    impl::GenericList items = value.toList().copy();
    for (size_t i = 0; i < items.size(); ++i) {
      IValue item = items.get(i);
      map_tensors(item, replace);
      items.set(i, item);
    }
    value = items;
  }
}

// One call of an op, between the mock device and the CPU kernel.
class Call {
 public:
  explicit Call(const OperatorHandle& op) : name_(op.schema().name()) {}

  void move_to_cpu(const Argument& formal, IValue& value) {
    if (value.isDevice()) {
      device_ = value.toDevice().has_index() ? value.toDevice() : current_device();
      value = Device(kCPU);
    }
    bool is_index = value.isOptionalTensorList();
    bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
    bool takes_scalar = !is_written && (value.isTensor() || name_.starts_with("aten::_foreach"));
    map_tensors(value, [&](const Tensor& tensor) {
      if (is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool)) wait_for_device(name_);
      if (!tensor.is_cpu()) return alias_of(tensor);
      has_cpu_tensor_ |= !is_index && !(takes_scalar && tensor.dim() == 0);
      return tensor;
    });
  }

  void check_one_device() const {
    TORCH_CHECK(!has_cpu_tensor_, "Expected all tensors to be on the same device, but ", name_,
                " found ", device_, " and cpu");
    for (const auto& [tensor, _] : aliases_) {
      TORCH_CHECK(tensor.device() == device_, "Expected all tensors to be on the same device, but ",
                  name_, " found ", device_, " and ", tensor.device());
    }
  }

  // The kernel may have resized an alias, as for an `out` argument.
  void follow_resizes() const {
    for (const auto& [tensor, alias] : aliases_) {
      if (alias.storage().nbytes() > tensor.storage().nbytes()) {
        tensor.storage().set_data_ptr_noswap(borrow(alias.storage(), tensor.device()));
        tensor.storage().set_nbytes(alias.storage().nbytes());
      }
      if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
      }
    }
  }

  void move_back(IValue& result) const {
    map_tensors(result, [&](const Tensor& returned) {
      for (const auto& [tensor, alias] : aliases_) {
        if (alias.is_same(returned)) return tensor;
      }
      if (has_cpu_tensor_) return returned;  // the destination of a copy to the host
      check_dtype(returned.scalar_type());
      return alias_on(device_, returned);
    });
  }

 private:
  Tensor alias_of(const Tensor& tensor) {
    for (const auto& [known, alias] : aliases_) {
      if (known.is_same(tensor)) return alias;
    }
    device_ = tensor.device();
    return aliases_.emplace_back(tensor, alias_on(kCPU, tensor)).second;
  }

  std::string name_;
  Device device_ = current_device();
  bool has_cpu_tensor_ = false;
  std::vector<std::pair<Tensor, Tensor>> aliases_;
};

bool reads_values_back(const OperatorHandle& op, const torch::jit::Stack& stack) {
  const std::string& name = op.schema().name();
  if (name == "aten::index") return false;  // unless an index is a mask, which `Call` sees
  if (name == "aten::repeat_interleave") return stack.back().isNone();  // no output_size
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

bool is_blocking_copy(const torch::jit::Stack& stack) {
  auto arguments = torch::jit::last(stack, 3);  // destination, source, non_blocking
  bool crosses = arguments[0].toTensor().is_cpu() || arguments[1].toTensor().is_cpu();
  return crosses && !arguments[2].toBool();
}

void run_on_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& formals = op.schema().arguments();
  size_t first = stack->size() - formals.size();
  bool is_copy = op.schema().name() == "aten::copy_";
  if (is_copy ? is_blocking_copy(*stack) : reads_values_back(op, *stack)) {
    wait_for_device(op.schema().name());
  }
  Call call(op);
  for (size_t i = 0; i < formals.size(); ++i) call.move_to_cpu(formals[i], (*stack)[first + i]);
  if (!is_copy) call.check_one_device();
  {
    impl::ExcludeDispatchKeyGuard only_kernels(autograd_dispatch_keyset_with_ADInplaceOrView |
                                               autocast_dispatch_keyset | python_ks);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  call.follow_resizes();
  for (size_t i = first; i < stack->size(); ++i) call.move_back((*stack)[i]);
}

// The CPU kernels of views only change sizes and strides, so they serve any device as they are.
void run_view(const OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CPU, *stack);
}

template <class Make>
Tensor allocate_on(std::optional<Device> device, std::optional<ScalarType> dtype, Make make) {
  check_dtype(dtype_or_default(dtype));
  Device before = guard.exchangeDevice(device.value_or(current_device()));
  Tensor tensor = make(DispatchKeySet(key_of(mock_type)), dtype_or_default(dtype));
  guard.uncheckedSetDevice(before);
  return tensor;
}

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
             std::optional<Device> device, std::optional<bool>,
             std::optional<MemoryFormat> format) {
  return allocate_on(device, dtype, [&](DispatchKeySet keys, ScalarType type) {
    return at::detail::empty_generic(sizes, &allocator, keys, type, format);
  });
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                     std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  return allocate_on(device, dtype, [&](DispatchKeySet keys, ScalarType type) {
    return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, type);
  });
}

torch::Library* kernels = nullptr;  // never freed, as that would unregister them

}  // namespace

extern "C" {

void install(bool is_mps, int count) {
  mock_type = is_mps ? kMPS : kCUDA;
  device_count = count;
  impl::DeviceGuardImplRegistrar(mock_type, &guard);
  SetAllocator(mock_type, &allocator);
  is_mps ? overwrite_hooks(at::detail::getMPSHooks()) : overwrite_hooks(at::detail::getCUDAHooks());
  kernels = new torch::Library(torch::Library::IMPL, "aten", key_of(mock_type), __FILE__, __LINE__);
  kernels->impl("empty.memory_format", empty);
  kernels->impl("empty_strided", empty_strided);
}

void add_kernel(const char* op, bool is_view) {
  kernels->impl(op, is_view ? torch::CppFunction::makeFromBoxedFunction<&run_view>()
                            : torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

bool forbid_waits(bool forbids) { return forbids_waits.exchange(forbids); }
}
