// The steps of an eager PyTorch call that would cost more in Python than all the rest. PyTorch must have been imported.
#pragma once

#include "values.hpp"

namespace tilewright::python {

/// Whether a tracer, a dispatch mode or a function transform is active. It is true if PyTorch has no way to tell.
bool torch_is_recording();

/// Whether PyTorch must see a call on these arguments, for tracing, autograd, autocast or a tensor subclass.
bool torch_must_see(const nb::tuple& arguments);

/// Whether the tensor's values are the negatives of those in its memory. DLPack cannot say so.
bool torch_is_negated(nb::handle tensor);

/// Whether autograd would have to record a write to the tensor.
bool torch_records_writes(nb::handle tensor);

/// Whether all of `view` lies in the tensor's storage. A fake tensor has none, and a storage can be shrunk under its
/// tensors.
bool torch_storage_holds(nb::handle tensor, const TensorView& view);

/// Lets autograd notice that a tensor which it saved has changed.
void torch_mark_written(nb::handle tensor);

/// A tensor from PyTorch's own allocator, by the way that its compiler takes. It is null where there is no such way.
nb::object torch_empty(nb::handle shape, nb::handle strides, DType dtype, Device device);

}  // namespace tilewright::python
