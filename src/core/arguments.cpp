#include "core/arguments.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/backend.hpp"

namespace tilewright {
namespace {

bool same_view(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || !same_shape(a, b)) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace

void require_type(std::string_view name, DType dtype, TypeSet allowed) {
  if (allowed.has(dtype)) return;
  std::string choices;
  for (uint32_t left = allowed.mask; left != 0; left &= left - 1) {
    if (!choices.empty()) choices += std::has_single_bit(left) ? " or " : ", ";
    choices += text(static_cast<DType>(std::countr_zero(left)));
  }
  refuse<TypeError>(name, " is ", dtype, " but must be ", choices,
                    dtype == DType::e4m3fnuz ? " (FNUZ bytes stand for other values, so convert the tensor)" : "");
}

void require_ungated(Activation activation) {
  require(is_kind(activation, ActivationKind::cheap) || is_kind(activation, ActivationKind::expensive),
          "activation is ", activation, " but must be one with no gate");
}

void require_eps(float eps) { require(std::isfinite(eps), "eps must be finite"); }

void require_rank(std::string_view name, const TensorView& view, int rank, std::string_view axes) {
  require(view.rank == rank, name, " has shape ", view, " but must be ", axes);
}

void require_shape(std::string_view name, const TensorView& view, std::initializer_list<int64_t> shape) {
  if (std::equal(shape.begin(), shape.end(), view.shape.begin(), view.shape.begin() + view.rank)) return;
  refuse(name, " has shape ", view, " but must be ", TensorView::dense(nullptr, view.dtype, shape));
}

std::optional<int64_t> vector_stride(const TensorView& view, int64_t count) {
  if (view.elements() == 1) return 0;
  if (view.elements() != count || view.rank > 2) return std::nullopt;
  if (view.rank == 2 && view.shape[0] != 1 && view.shape[1] != 1) return std::nullopt;
  return collapse(view, 0, view.rank);
}

void Arguments::read(std::string_view name, const TensorView& view, TypeSet allowed) {
  require_type(name, view.dtype, allowed);
  require_size(name, view);
  if (count_ > 0) {
    const Entry& first = entries_[0];
    require(view.device == first.view->device, name, " is on device ", view.device, " but ", first.name, " is on ",
            first.view->device);
  }
  if (view.elements() > 0) {
    require(view.data != nullptr, name, " has shape ", view, " but no memory");
    require(reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) == 0, name, " must be aligned to its ",
            size_of(view.dtype), "-byte elements: copy it");
  }
  entries_.at(count_++) = {.name = name, .view = &view};
}

void Arguments::read(std::string_view name, const OptionalView& view, TypeSet allowed) {
  if (view) read(name, *view, allowed);
}

VectorRef Arguments::read_vector(std::string_view name, const OptionalView& view, int64_t count) {
  if (!view) return {};
  read(name, *view, kFloats);
  require_shape(name, *view, {count});
  return {.data = view->data, .stride = view->strides[0], .dtype = view->dtype};
}

void Arguments::write(std::string_view name, const TensorView& view, TypeSet allowed, const TensorView* alias) {
  read(name, view, allowed);
  require(!overlaps_itself(view), name, " is written, so its strides must give every element memory of its own");
  for (int i = 0; i + 1 < count_; ++i) {
    const Entry& other = entries_[i];
    if (other.view == alias && same_view(view, *alias)) continue;
    require(!overlap(view, *other.view), name, " is written, so it must not overlap ", other.name);
  }
}

TensorView Arguments::result(std::string_view name, const Output& out, const TensorView& layout,
                             const TensorView* alias) {
  require_size(name, layout);
  const auto* given = std::get_if<TensorView>(&out);
  if (given != nullptr) write(name, *given, {layout.dtype}, alias);
  const TensorView view = given != nullptr ? *given : std::get<Allocator>(out)(layout);
  require(same_shape(view, layout), name, " has shape ", view, " but must be ", layout);
  require(view.dtype == layout.dtype && view.device == layout.device, name, " was allocated as ", view.dtype, " on ",
          view.device, " but must be ", layout.dtype, " on ", layout.device);
  if (given == nullptr && view.strides == layout.strides) {
    backend_for(view.device.kind).advise_new_output(view.data, view.elements() * size_of(view.dtype));
  }
  return view;
}

DType result_type(const Output& out, std::optional<DType> asked, DType otherwise) {
  const auto* given = std::get_if<TensorView>(&out);
  const DType dtype = asked.value_or(given != nullptr ? given->dtype : otherwise);
  require_type(asked ? "out_dtype" : "out", dtype, kFloats);
  return dtype;
}

}  // namespace tilewright
