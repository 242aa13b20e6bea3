#include "frame.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "core/backend.hpp"
#include "core/errors.hpp"
#include "core/views.hpp"
#include "core/work.hpp"
#include "pytorch.hpp"

namespace tilewright::python {
namespace {

using dlpack::DeviceType;
using dlpack::TypeCode;

const dlpack::ExchangeApi* exchange_api(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api != nullptr && api->version.major != dlpack::kMajorVersion) api = api->previous;
  return api != nullptr && api->borrow != nullptr ? api : nullptr;
}

/// The GIL guards the table. Its references are never dropped, because it outlives the interpreter.
const Framework& framework_of(std::string_view name, nb::handle tensor) {
  static std::unordered_map<PyObject*, Framework> known;
  const nb::handle type = tensor.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  nb::object adapter =
      nb::module_::import_("tilewright._frameworks").attr("framework_of")(nb::str(name.data(), name.size()), tensor);
  Framework framework{.empty = nb::getattr(adapter, "empty").release(),
                      .exchange = exchange_api(adapter.attr("exchange_api")),
                      .stream_ordered = nb::cast<bool>(adapter.attr("stream_ordered")),
                      .is_mutable = nb::cast<bool>(adapter.attr("mutable")),
                      .has_fp8 = nb::cast<bool>(adapter.attr("has_fp8")),
                      .is_torch = nb::cast<bool>(adapter.attr("is_torch")),
                      .is_dry_run = nb::cast<bool>(adapter.attr("is_dry_run")),
                      .is_metadata = nb::cast<bool>(adapter.attr("is_metadata"))};
  framework.adapter = adapter.release();
  return known.emplace(type.inc_ref().ptr(), framework).first->second;
}

DType dtype_of(const dlpack::Tensor& tensor) {
  struct Entry {
    TypeCode code;
    int bits, lanes;
    DType dtype;
  };
  static constexpr auto kTypes = std::to_array<Entry>({
      {TypeCode::bfloat, 16, 1, DType::bf16},
      {TypeCode::ieee_float, 16, 1, DType::f16},
      {TypeCode::ieee_float, 32, 1, DType::f32},
      {TypeCode::ieee_float, 64, 1, DType::f64},
      {TypeCode::signed_integer, 8, 1, DType::i8},
      {TypeCode::signed_integer, 32, 1, DType::i32},
      {TypeCode::signed_integer, 64, 1, DType::i64},
      {TypeCode::unsigned_integer, 8, 1, DType::u8},
      {TypeCode::boolean, 8, 1, DType::boolean},
      {TypeCode::e4m3fn, 8, 1, DType::e4m3},
      {TypeCode::e4m3fnuz, 8, 1, DType::e4m3fnuz},
      {TypeCode::e5m2, 8, 1, DType::e5m2},
      {TypeCode::e8m0, 8, 1, DType::u8},  // Checkpoints hold these two as bytes.
      {TypeCode::e2m1, 4, 2, DType::u8},
  });
  for (const Entry& entry : kTypes) {
    if (entry.code == tensor.code && entry.bits == tensor.bits && entry.lanes == tensor.lanes) return entry.dtype;
  }
  return DType::other;
}

Device device_of(std::string_view name, const dlpack::Tensor& tensor) {
  switch (tensor.device_type) {
    case DeviceType::cpu:
    case DeviceType::cuda_host:
    case DeviceType::rocm_host: return {};
    case DeviceType::cuda:
    case DeviceType::cuda_managed: return {.kind = DeviceKind::cuda, .index = tensor.device_index};
    case DeviceType::rocm: return {.kind = DeviceKind::hip, .index = tensor.device_index};
    case DeviceType::metal: return {.kind = DeviceKind::metal, .index = tensor.device_index};
  }
  refuse(name, " is on a device of DLPack type ", static_cast<int64_t>(tensor.device_type),
         ", for which Tilewright has no back end");
}

/// CuPy divides a negative stride's bytes by the element's size as unsigned numbers, which gives a huge stride.
int64_t stride_of(const dlpack::Tensor& tensor, int axis) {
  const int bytes = std::max(tensor.bits * tensor.lanes / 8, 1);
  const auto wrapped = static_cast<int64_t>(static_cast<uint64_t>(tensor.strides[axis]) * bytes);
  return wrapped < 0 ? wrapped / bytes : tensor.strides[axis];
}

TensorView convert(std::string_view name, const dlpack::Tensor& tensor) {
  require(tensor.rank <= kMaxRank, name, " has ", tensor.rank, " axes but may have ", kMaxRank);
  TensorView view{.dtype = dtype_of(tensor), .device = device_of(name, tensor), .rank = tensor.rank};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    view.shape[axis] = tensor.shape[axis];
    if (tensor.strides != nullptr) view.strides[axis] = stride_of(tensor, axis);
  }
  if (tensor.strides == nullptr) view = dense_like(view, view.dtype);
  view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  return view;
}

const dlpack::Tensor& tensor_in(std::string_view name, nb::handle capsule, bool writes) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") == 0) {
    const auto* tensor = static_cast<const dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    if (tensor == nullptr) throw nb::python_error();
    return *tensor;
  }
  const auto* versioned =
      static_cast<const dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  require<TypeError>(versioned->version.major == dlpack::kMajorVersion, name, " came as DLPack version ",
                     int64_t{versioned->version.major}, " but must be version ", int64_t{dlpack::kMajorVersion});
  require(!writes || (versioned->flags & dlpack::kReadOnly) == 0, name, " is read-only but must be writable");
  require(!writes || (versioned->flags & dlpack::kIsCopied) == 0, name,
          " is written, but its library exported a copy of it");
  return versioned->tensor;
}

[[noreturn]] void refuse_export(std::string_view name, nb::handle tensor, const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw nb::python_error(error);
  require(!nb::getattr(tensor, "is_meta", nb::none()).is(Py_True), name, " is on device meta, so it has no memory");
  const std::string reason = nb::str(error.value()).c_str();
  refuse<TypeError>(name, " cannot be read through DLPack: ", reason.substr(0, reason.find('\n')));
}

nb::object tuple_of(const std::array<int64_t, kMaxRank>& values, int count) {
  nb::object tuple = nb::steal(PyTuple_New(count));
  for (int i = 0; i < count; ++i) PyTuple_SetItem(tuple.ptr(), i, PyLong_FromLongLong(values[i]));
  return tuple;
}

}  // namespace

Frame::Frame(std::string_view name, nb::handle first) : first_(first), framework_(&framework_of(name, first)) {
  if (framework_->is_dry_run) {
    dry_run_ = first;
    first_ = kept_.emplace_back(first.attr("tensor"));
    framework_ = &framework_of(name, first_);
  }
  waits_ = !framework_->stream_ordered;
  if (framework_->exchange == nullptr) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    stream_ = reinterpret_cast<void*>(nb::cast<uintptr_t>(framework_->adapter.attr("stream")(first_)));
  }
  first_view_ = read(name, first_);
  const Device device = first_view_.device;
  if (framework_->exchange != nullptr && (device.kind == DeviceKind::cuda || device.kind == DeviceKind::hip)) {
    const DeviceType type = device.kind == DeviceKind::cuda ? DeviceType::cuda : DeviceType::rocm;
    if (framework_->exchange->current_stream(type, device.index, &stream_) != 0) throw nb::python_error();
  }
}

/// On Metal, `data` is an MTLBuffer, to which no offset may be added.
TensorView Frame::in_buffer(std::string_view name, const dlpack::Tensor& tensor, const Framework& framework) {
  TensorView view = convert(name, tensor);
  if (buffers_ == nullptr) {
    const Backend& backend = *Target::of(view.device).backend;
    const nb::object functions = framework_->adapter.attr("metal_queue")();
    if (!functions.is_none()) producer_ = std::bit_cast<ProducerQueue>(nb::cast<std::array<uintptr_t, 4>>(functions));
    buffers_ = backend.open_stream(functions.is_none() ? nullptr : &producer_);
  }
  // Another library would reuse its buffer, or read it, with no regard for the first one's queue.
  if (producer_.commit == nullptr || !framework.adapter.is(framework_->adapter)) waits_ = true;
  require_size(name, view);
  view.data = nullptr;
  if (view.elements() == 0) return view;
  require(tensor.data != nullptr, name, " has shape ", view, " but no Metal buffer: its storage may have been resized");
  const std::span<std::byte> bytes = buffers_->bytes_of(tensor.data);
  const auto start = std::bit_cast<int64_t>(bytes.data());
  view.data = bytes.data() + lesser<uint64_t>(tensor.byte_offset, bytes.size());
  const ByteRange range = byte_range(view);
  require(range.first >= start && range.last - start < std::ssize(bytes), name, " has shape ", view,
          " but reaches outside its Metal buffer of ", std::ssize(bytes), " bytes");
  return view;
}

TensorView Frame::exported(std::string_view name, nb::handle tensor, const Framework& framework, bool writes) {
  const bool ordered = framework.adapter.is(framework_->adapter) && framework.stream_ordered;
  const nb::object stream = ordered ? nb::none() : nb::object(nb::int_(reinterpret_cast<uintptr_t>(stream_)));
  const nb::object answer = framework.adapter.attr("export")(tensor, stream, writes);
  const dlpack::Tensor& found = tensor_in(name, kept_.emplace_back(answer[0]), writes);
  TensorView view = found.device_type == DeviceType::metal ? in_buffer(name, found, framework) : convert(name, found);
  if (const nb::object dtype = answer[1]; !dtype.is_none()) view.dtype = to_dtype(name, dtype);
  return view;
}

TensorView Frame::view_of(std::string_view name, nb::handle tensor, const Framework& framework, bool writes) {
  if (framework.exchange == nullptr || !framework.adapter.is(framework_->adapter)) {
    return exported(name, tensor, framework, writes);
  }
  dlpack::Tensor borrowed{.device_type = DeviceType::cpu};
  if (framework.exchange->borrow(tensor.ptr(), &borrowed) != 0) throw nb::python_error();
  // PyTorch's borrowed tensor adds the offset to the MTLBuffer's own address. Its owning export keeps them apart.
  if (borrowed.device_type == DeviceType::metal) return exported(name, tensor, framework, writes);
  return convert(name, borrowed);
}

/// Each tensor gets an address of its own, far from the others, so that none seems to overlap another.
TensorView Frame::described(std::string_view name, nb::handle metadata) {
  const auto shape = nb::cast<std::vector<int64_t>>(metadata.attr("shape"));
  const auto strides = nb::cast<std::vector<int64_t>>(metadata.attr("strides"));
  TensorView view = convert(name, {.device_type = DeviceType::cpu,
                                   .rank = static_cast<int32_t>(shape.size()),
                                   .shape = shape.data(),
                                   .strides = strides.data()});
  view.data = reinterpret_cast<void*>(++described_ * 16 * kMaxSpan);  // NOLINT(performance-no-int-to-ptr)
  view.dtype = to_dtype(name, metadata.attr("dtype"));
  return view;
}

/// Checks what PyTorch knows of a tensor and DLPack does not carry.
TensorView Frame::torch_argument(std::string_view name, nb::handle tensor, const Framework& framework, bool writes) {
  const TensorView view = view_of(name, tensor, framework, writes);
  require_size(name, view);
  require(view.device.kind == DeviceKind::metal || torch_storage_holds(tensor, view), name, " has shape ", view,
          " but no memory for it: it is a fake tensor, or its storage was resized");
  require(!writes || dry_run_.is_valid() || !torch_records_writes(tensor), name,
          " requires a gradient, but no operand does, so autograd would not see it written: detach it");
  if (writes) written_.push_back(tensor);
  if (!torch_is_negated(tensor)) return view;
  require(!writes, name, " is written, so it must not be a negative view: call resolve_neg() on it");
  const nb::object resolved = kept_.emplace_back(tensor.attr("resolve_neg")());
  return view_of(name, resolved, framework, false);
}

TensorView Frame::argument(std::string_view name, nb::handle tensor, bool writes) {
  const Framework& framework = tensor.type().is(first_.type()) ? *framework_ : framework_of(name, tensor);
  require<TypeError>(!writes || framework.is_mutable, name, " is written, but arrays of its framework are immutable");
  if (framework.is_metadata && !has_memory()) return described(name, tensor);
  try {
    if (framework.is_torch) return torch_argument(name, tensor, framework, writes);
    return view_of(name, tensor, framework, writes);
  } catch (const nb::python_error& error) {
    refuse_export(name, tensor, error);
  }
}

TensorView Frame::read(std::string_view name, nb::handle tensor) { return argument(name, tensor, false); }

OptionalView Frame::read_optional(std::string_view name, nb::handle tensor) {
  return tensor.is_none() ? OptionalView() : read(name, tensor);
}

TensorView Frame::write(std::string_view name, nb::handle tensor) { return argument(name, tensor, true); }

TensorView Frame::typed(TensorView view, DType dtype) const {
  if (!framework_->has_fp8 && dtype == DType::e4m3 && view.dtype == DType::u8) view.dtype = dtype;
  return view;
}

TensorView Frame::allocate(nb::object& result, const TensorView& layout) {
  constexpr std::string_view kName = "the result";
  const nb::object shape = tuple_of(layout.shape, layout.rank);
  const nb::object strides = tuple_of(layout.strides, layout.rank);
  result = framework_->is_torch ? torch_empty(shape, strides, layout.dtype, first_view_.device) : nb::object();
  if (!result.is_valid()) result = framework_->empty(first_, shape, strides, text(layout.dtype).c_str());
  try {
    const Framework& framework = result.type().is(first_.type()) ? *framework_ : framework_of(kName, result);
    // JAX may mark even a new array as read-only.
    return typed(view_of(kName, result, framework, framework.is_mutable), layout.dtype);
  } catch (const nb::python_error& error) {
    refuse_export(kName, result, error);
  }
}

Output Frame::output(nb::object& result, nb::handle given) {
  result = nb::borrow(given);
  if (!given.is_none()) return write("out", given);
  return Allocator([this, &result](const TensorView& layout) { return allocate(result, layout); });
}

void Frame::run(const Call& call) {
  if (dry_run_.is_valid()) {
    const Explanation plan = call.explain();
    dry_run_.attr("plan") = nb::make_tuple(plan.algo, plan.algos, plan.staged, plan.workspace_bytes);
    return;
  }
  const Device device = first_view_.device;
  nb::object scratch;
  std::span<std::byte> workspace;
  if (const size_t bytes = call.workspace_bytes(); bytes > 0) {
    const bool is_aligned =
        device.kind == DeviceKind::cuda || device.kind == DeviceKind::hip;  // Their allocators promise it.
    size_t space = bytes + (is_aligned ? 0 : kWorkspaceAlignment);
    void* start = allocate(scratch, TensorView::dense(nullptr, DType::u8, {static_cast<int64_t>(space)})).data;
    std::align(kWorkspaceAlignment, bytes, start, space);
    workspace = {static_cast<std::byte*>(start), bytes};
  }
  {
    const nb::gil_scoped_release released;
    void* const stream = device.kind == DeviceKind::metal ? buffers_->handle() : stream_;
    call.run(stream, workspace);
    if (waits_) synchronize(device, stream);
  }
  for (const nb::handle tensor : written_) torch_mark_written(tensor);
}

}  // namespace tilewright::python
