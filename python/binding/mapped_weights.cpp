#include "mapped_weights.hpp"

#include <algorithm>
#include <unordered_map>

#include "core/backend.hpp"

namespace tilewright::python {

void keep_mapped_for_metal(nb::handle storage, const TensorView& view, std::string_view algo) {
  if (!algo.starts_with("metal") || view.device.kind != DeviceKind::cpu) return;
  const auto metal = std::ranges::find(backends(), DeviceKind::metal, &Backend::kind);
  if (metal == backends().end()) return;  // Planning will refuse the algo.
  struct Mapped {
    nb::object watcher;
    const void* data = nullptr;
    std::shared_ptr<void> mapping;
  };
  // The GIL guards the table. It is never destroyed, because it outlives the interpreter.
  static auto* const table = new std::unordered_map<const PyObject*, Mapped>;
  const PyObject* const key = storage.ptr();
  if (!table->contains(key)) {
    const nb::object forget = nb::cpp_function([key](nb::handle /*watcher*/) { table->erase(key); });
    nb::object watcher = nb::steal(PyWeakref_NewRef(storage.ptr(), forget.ptr()));
    if (!watcher.is_valid()) return PyErr_Clear();  // Nothing would tell of its end, so each call maps it anew.
    (*table)[key].watcher = std::move(watcher);
  }
  Mapped& mapped = table->at(key);
  if (mapped.data == view.data) return;
  mapped.mapping = (*metal)->keep_mapped({static_cast<std::byte*>(view.data), static_cast<size_t>(view.elements())});
  mapped.data = view.data;
}

}  // namespace tilewright::python
