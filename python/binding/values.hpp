// Python arguments that are not tensors. Each error names its argument.
#pragma once

#include <nanobind/nanobind.h>

#include <tilewright/tilewright.hpp>

namespace tilewright::python {

namespace nb = nanobind;

int64_t to_integer(std::string_view name, nb::handle value);
float to_float(std::string_view name, nb::handle value);

/// None is the empty string. The view lives as long as `value`.
std::string_view to_string(std::string_view name, nb::handle value);

/// From a type's name, such as "bfloat16".
DType to_dtype(std::string_view name, nb::handle value);

Activation to_activation(nb::handle value);
WeightFormat to_format(nb::handle value);

/// From (out_dtype, algo, precision, batch_invariant), which quantize_input may follow.
Options to_options(const nb::tuple& values);

/// From (stride_h, stride_w, top, bottom, left, right, dilation_h, dilation_w, groups).
Conv2dGeometry to_geometry(const nb::tuple& values);

/// From the same with three axes, which begin with the depth.
Conv3dGeometry to_geometry_3d(const nb::tuple& values);

}  // namespace tilewright::python
