#include "pytorch.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "core/views.hpp"

namespace tilewright::python {
namespace {

constexpr size_t kTypes = static_cast<size_t>(DType::other);

nb::handle keep(nb::handle owner, const char* name) { return nb::getattr(owner, name).release(); }
nb::handle keep_if_present(nb::handle owner, const char* name) {
  return nb::getattr(owner, name, nb::none()).release();
}
nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// Its references are never dropped, because it outlives the interpreter. Private functions may be None.
struct Torch {
  explicit Torch(nb::handle torch)
      : tensor(keep(torch, "Tensor")),
        parameter(keep(torch.attr("nn"), "Parameter")),
        forward_ad(keep(torch.attr("autograd"), "forward_ad")),
        is_neg(keep(tensor, "is_neg")),
        is_grad_enabled(keep(torch, "is_grad_enabled")),
        increment_version(keep(torch.attr("autograd").attr("graph"), "increment_version")),
        storage(keep(tensor, "untyped_storage")),
        storage_address(keep(torch.attr("UntypedStorage"), "data_ptr")),
        storage_bytes(keep(torch.attr("UntypedStorage"), "nbytes")) {
    const nb::object state = nb::getattr(torch, "_C", nb::none());
    is_autocasting = keep_if_present(state, "_is_any_autocast_enabled");
    recorders = {keep_if_present(state, "_len_torch_dispatch_stack"),
                 keep_if_present(state, "_are_functorch_transforms_active"), keep_if_present(state, "_is_tracing")};
    const nb::object guards = nb::getattr(nb::getattr(state, "_dynamo", nb::none()), "guards", nb::none());
    empty_cpu = keep_if_present(guards, "_empty_strided_cpu");
    empty_cuda = keep_if_present(guards, "_empty_strided_cuda");
    current_device = keep_if_present(state, "_cuda_getDevice");
    for (size_t code = 0; code < kTypes; ++code) {
      dtypes[code] = keep_if_present(torch, text(static_cast<DType>(code)).c_str());
    }
  }

  nb::handle tensor, parameter, forward_ad, is_neg, is_grad_enabled, increment_version;
  nb::handle storage, storage_address, storage_bytes;
  nb::handle is_autocasting, empty_cpu, empty_cuda, current_device;
  nb::handle dual_level = interned("_current_level");
  nb::handle is_meta = interned("is_meta");
  nb::handle requires_grad = interned("requires_grad");
  std::array<nb::handle, 3> recorders;
  std::array<nb::handle, kTypes> dtypes;
};

/// The GIL guards it. A static's own guard could deadlock, as an import may hand the GIL over.
const Torch& torch() {
  static std::optional<Torch> found;
  if (!found) found = Torch(nb::module_::import_("torch"));
  return *found;
}

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// An eager call makes a dozen of these, and nanobind's general way would cost as much again as each callee.
template <class... Handles>
nb::object call(nb::handle function, const Handles&... arguments) {
  const std::array<PyObject*, sizeof...(Handles)> pointers{arguments.ptr()...};
  return checked(PyObject_Vectorcall(function.ptr(), pointers.data(), pointers.size(), nullptr));
}

int64_t integer(const nb::object& value) { return to_integer("PyTorch's answer", value); }

bool is_true(const nb::object& value) { return value.is(Py_True) || (!value.is(Py_False) && nb::bool_(value)); }

/// A missing function counts as true, because the way through `torch.ops` is always right.
bool may_be_true(nb::handle probe) { return probe.is_none() || is_true(call(probe)); }

bool may_have_tangents(const Torch& state) {
  const nb::object level = nb::getattr(state.forward_ad, state.dual_level, nb::none());
  return level.is_none() || integer(level) >= 0;
}

}  // namespace

bool torch_is_recording() { return std::ranges::any_of(torch().recorders, may_be_true); }

bool torch_must_see(const nb::tuple& arguments) {
  const Torch& state = torch();
  const auto is_plain = [&](nb::handle value) {
    return value.type().is(state.tensor) || value.type().is(state.parameter);
  };
  const nb::handle first = arguments[0];
  if (!is_plain(first)) return nb::isinstance(first, state.tensor);
  if (may_be_true(state.is_autocasting) || torch_is_recording() || may_have_tangents(state)) return true;
  if (is_true(nb::getattr(first, state.is_meta))) return true;
  const bool wants_gradients = is_true(call(state.is_grad_enabled));
  const auto needs_torch = [&](nb::handle value) {
    if (!is_plain(value)) return !value.is_none() && nb::isinstance(value, state.tensor);
    return wants_gradients && is_true(nb::getattr(value, state.requires_grad));
  };
  for (Py_ssize_t i = 0, count = PyTuple_Size(arguments.ptr()); i < count; ++i) {
    if (needs_torch(PyTuple_GetItem(arguments.ptr(), i))) return true;
  }
  return false;
}

bool torch_is_negated(nb::handle tensor) { return is_true(call(torch().is_neg, tensor)); }

bool torch_records_writes(nb::handle tensor) {
  const Torch& state = torch();
  return is_true(nb::getattr(tensor, state.requires_grad)) && is_true(call(state.is_grad_enabled));
}

bool torch_storage_holds(nb::handle tensor, const TensorView& view) {
  // Asking PyTorch would slow a small call by a sixth. Resizing a storage moves it, so a tensor that is still at the
  // addresses where it passed is not asked about again. An emptied storage never has such addresses. One that
  // was only shrunk could be given the addresses of an earlier one, and then goes unnoticed, as it does in PyTorch.
  // The GIL guards this table.
  struct Passed {
    const PyObject* tensor;
    ByteRange range;
  };
  static std::array<Passed, 4093> table{};
  if (view.elements() == 0) return true;
  const ByteRange range = byte_range(view);
  Passed& passed = table[(reinterpret_cast<uintptr_t>(tensor.ptr()) + range.first) % table.size()];
  if (passed.tensor == tensor.ptr() && passed.range == range) return true;

  const Torch& state = torch();
  const nb::object storage = call(state.storage, tensor);
  const int64_t start = integer(call(state.storage_address, storage));
  if (start == 0 || range.first < start || range.last - start >= integer(call(state.storage_bytes, storage)))
    return false;
  passed = {.tensor = tensor.ptr(), .range = range};
  return true;
}

void torch_mark_written(nb::handle tensor) { call(torch().increment_version, tensor); }

nb::object torch_empty(nb::handle shape, nb::handle strides, DType dtype, Device device) {
  const Torch& state = torch();
  const nb::handle empty = device.kind == DeviceKind::cpu ? state.empty_cpu : state.empty_cuda;
  if (empty.is_none()) return {};
  if (device.kind != DeviceKind::cpu) {
    if (device.kind != DeviceKind::cuda || state.current_device.is_none()) return {};
    if (integer(call(state.current_device)) != device.index) return {};
  }
  return call(empty, shape, strides, state.dtypes.at(static_cast<size_t>(dtype)));
}

}  // namespace tilewright::python
