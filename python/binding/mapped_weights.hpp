// Packed weights in host memory that stay mapped for Apple's GPU from one call to the next.
#pragma once

#include "values.hpp"

namespace tilewright::python {

/// If `algo` asks for Metal, keeps the bytes of `view` mapped for as long as `storage`, the tensor that has them, lives
/// and stays in place.
void keep_mapped_for_metal(nb::handle storage, const TensorView& view, std::string_view algo);

}  // namespace tilewright::python
