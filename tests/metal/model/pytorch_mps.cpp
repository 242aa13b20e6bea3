// Gives PyTorch for Linux an `mps` device over the model of Metal, so that its real DLPack export and its real
// torch::mps functions are what the binding meets.
//
// As on a Mac, a storage's pointer is its MTLBuffer, an encoder stays open between kernels, nothing runs until somebody
// waits, and there is no float64 and no FP8 kernel. Views and copies are native, and other operators run on the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dispatch/dispatch.h>
#include <torch/library.h>

#include <Metal/Metal.hpp>

// NOLINTBEGIN(bugprone-throwing-static-initialization): PyTorch's registries are filled so
namespace at {
namespace {

class Stream {
 public:
  static Stream& instance() {
    static auto* const stream = new Stream;
    return *stream;
  }

  MTL::CommandBuffer* commands() {
    if (!open_) open_ = NS::TransferPtr(new MTL::CommandBuffer);
    return open_.get();
  }

  void enqueue(std::function<void()> work) {
    if (encoder_ == nullptr) encoder_ = commands()->computeCommandEncoder();
    encoder_->work.push_back(std::move(work));
  }

  void commit() {
    if (encoder_ != nullptr) std::exchange(encoder_, nullptr)->endEncoding();
    commands()->commit();
    committed_.push_back(std::exchange(open_, nullptr));
  }

  void synchronize() {
    commit();
    for (const auto& commands : std::exchange(committed_, {})) commands->waitUntilCompleted();
  }

  dispatch_queue_s queue;

 private:
  NS::SharedPtr<MTL::CommandBuffer> open_;
  MTL::ComputeCommandEncoder* encoder_ = nullptr;
  std::vector<NS::SharedPtr<MTL::CommandBuffer>> committed_;
};

struct BufferAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    auto* const buffer = bytes > 0 ? new MTL::Buffer(nullptr, bytes) : nullptr;
    if (buffer != nullptr) std::memset(buffer->contents(), 0xFF, bytes);
    return {buffer, buffer, [](void* owned) { static_cast<MTL::Buffer*>(owned)->release(); }, Device(kMPS, 0)};
  }
  void copy_data(void* /*target*/, const void* /*source*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the model does not copy storages");
  }
};
BufferAllocator allocator;

struct DeviceGuard final : c10::impl::NoOpDeviceGuardImpl<kMPS> {
  [[nodiscard]] Device getDevice() const override { return {kMPS, 0}; }
};

/// A CPU tensor over the same memory. It keeps the buffer, but not the tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto* const buffer = static_cast<MTL::Buffer*>(tensor.storage().mutable_data());
  void* const data = static_cast<char*>(buffer->contents()) + (tensor.storage_offset() * tensor.itemsize());
  return from_blob(
      data, tensor.sizes(), tensor.strides(), [kept = NS::RetainPtr(buffer)](void* /*data*/) {},
      TensorOptions(tensor.scalar_type()));
}

ScalarType supported(std::optional<ScalarType> dtype) {
  TORCH_CHECK_TYPE(dtype != kDouble, "the MPS framework doesn't support float64");
  return c10::dtype_or_default(dtype);
}

Tensor new_dense(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout> /*layout*/,
                 std::optional<Device> /*device*/, std::optional<bool> /*pinned*/, std::optional<MemoryFormat> format) {
  return detail::empty_generic(size, &allocator, DispatchKeySet(DispatchKey::MPS), supported(dtype), format);
}

Tensor new_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                   std::optional<Layout> /*layout*/, std::optional<Device> /*device*/, std::optional<bool> /*pinned*/) {
  return detail::empty_strided_generic(size, stride, &allocator, DispatchKeySet(DispatchKey::MPS), supported(dtype));
}

/// Only new and empty tensors grow here, so no values are kept.
const Tensor& resize(const Tensor& self, IntArrayRef size, std::optional<MemoryFormat> /*format*/) {
  if (self.sizes() != size) {
    const Tensor fresh = new_dense(size, self.scalar_type(), {}, {}, {}, {});
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    self.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(), 0);
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's schema demands it
}

Tensor& enqueue_copy(Tensor& target, const Tensor& source, bool /*non_blocking*/) {
  TORCH_CHECK_TYPE(!isFloat8Type(target.scalar_type()) && !isFloat8Type(source.scalar_type()),
                   "the MPS backend does not have support for FP8");
  if (target.numel() == 0) return target;
  Stream::instance().enqueue([to = on_host(target), from = source.is_cpu() ? source.clone() : on_host(source)] {
    const c10::InferenceMode unrecorded;
    to.copy_(from);
  });
  if (target.is_cpu()) Stream::instance().synchronize();
  return target;
}

Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  Tensor resized = resize(target, source.sizes(), {});
  return enqueue_copy(resized, source, false);
}

void run_on_cpu(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  native::cpu_fallback(operation, stack, /*error_on_views=*/true);
}

struct MPSHooks final : MPSHooksInterface {
  explicit MPSHooks(MPSHooksArgs /*unused*/) {}
  void init() const override {}
  [[nodiscard]] bool hasMPS() const override { return true; }
  [[nodiscard]] bool isOnMacOSorNewer(unsigned /*major*/, unsigned /*minor*/) const override { return true; }
  [[nodiscard]] Allocator* getMPSDeviceAllocator() const override { return &allocator; }
  [[nodiscard]] void* getDispatchQueue() const override { return &Stream::instance().queue; }
  void deviceSynchronize() const override { Stream::instance().synchronize(); }
  void commitStream() const override { on_queue().commit(); }
  [[nodiscard]] void* getCommandBuffer() const override { return on_queue().commands(); }

  static Stream& on_queue() {
    TORCH_CHECK(Stream::instance().queue.is_current, "the stream was used outside its dispatch queue");
    return Stream::instance();
  }
};

}  // namespace

REGISTER_MPS_HOOKS(MPSHooks);
C10_REGISTER_GUARD_IMPL(MPS, DeviceGuard)

TORCH_LIBRARY_IMPL(aten, MPS, library) {
  library.impl("empty.memory_format", new_dense);
  library.impl("empty_strided", new_strided);
  library.impl("resize_", resize);
  library.impl("copy_", enqueue_copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, MPS, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>()); }

}  // namespace at
// NOLINTEND(bugprone-throwing-static-initialization)
