#include "values.hpp"

#include <nanobind/stl/string_view.h>

#include <span>

#include "core/errors.hpp"
#include "kernels/epilogue/activations.hpp"
#include "kernels/formats/list.hpp"

namespace tilewright::python {
namespace {

std::string shown(nb::handle value) { return nb::repr(value).c_str(); }

template <class Choices>
auto choose(std::string_view name, nb::handle value, const Choices& choices) {
  std::string_view word;
  const bool is_string = nb::try_cast(value, word);
  for (const auto& [key, choice] : choices) {
    if (is_string && key == word) return choice;
  }
  std::string keys;
  for (const auto& choice : choices) keys += (keys.empty() ? "" : ", ") + text(choice.first);
  refuse(name, " is ", shown(value), " but must be one of ", keys);
}

template <class Value>
constexpr std::pair<std::string_view, Value> named(std::string_view name, Value value) {
  return {name, value};
}

template <class Geometry>
Geometry geometry_of(const nb::tuple& values) {
  Geometry geometry;
  const size_t count = (4 * geometry.stride.size()) + 1;
  require(values.size() == count, "geometry is ", shown(values), " but must hold ", static_cast<int64_t>(count),
          " integers");
  size_t place = 0;
  for (int64_t& value : geometry.stride) value = to_integer("stride", values[place++]);
  for (int64_t& value : geometry.padding) value = to_integer("padding", values[place++]);
  for (int64_t& value : geometry.dilation) value = to_integer("dilation", values[place++]);
  geometry.groups = to_integer("groups", values[place]);
  return geometry;
}

}  // namespace

int64_t to_integer(std::string_view name, nb::handle value) {
  const int64_t number = PyLong_AsLongLong(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    refuse<TypeError>(name, " is ", shown(value), " but must be a 64-bit integer");
  }
  return number;
}

float to_float(std::string_view name, nb::handle value) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    refuse<TypeError>(name, " is ", shown(value), " but must be a number");
  }
  return static_cast<float>(number);
}

std::string_view to_string(std::string_view name, nb::handle value) {
  std::string_view word;
  if (!value.is_none() && !nb::try_cast(value, word)) {
    refuse<TypeError>(name, " is ", shown(value), " but must be a string");
  }
  return word;
}

DType to_dtype(std::string_view name, nb::handle value) {
  const std::string_view word = to_string(name, value);
  for (int code = 0; code < static_cast<int>(DType::other); ++code) {
    if (text(static_cast<DType>(code)) == word) return static_cast<DType>(code);
  }
  refuse<TypeError>(name, " is ", shown(value), ", which is no element type that Tilewright has");
}

Activation to_activation(nb::handle value) {
#define TW_CHOICE(name) named(#name, Activation::name),
  static constexpr std::array kChoices = {TW_FOR_EACH_ACTIVATION(TW_CHOICE) named("swish", Activation::silu)};
#undef TW_CHOICE
  static_assert(kChoices[0].second == Activation::none, "Python spells this one None");
  return value.is_none() ? Activation::none : choose("activation", value, std::span(kChoices).subspan(1));
}

WeightFormat to_format(nb::handle value) {
#define TW_CHOICE(name, Definition) named(#name, WeightFormat::name),
  static constexpr std::array kChoices = {TW_FOR_EACH_FORMAT(TW_CHOICE)};
#undef TW_CHOICE
  return choose("format", value, kChoices);
}

Options to_options(const nb::tuple& values) {
  static constexpr std::array kPrecisions = {named("full", Precision::full), named("fast", Precision::fast)};
  Options options{.algo = to_string("algo", values[1]),
                  .precision = choose("precision", values[2], kPrecisions),
                  .batch_invariant = static_cast<bool>(nb::bool_(nb::handle(values[3])))};
  if (!values[0].is_none()) options.out_dtype = to_dtype("out_dtype", values[0]);
  static constexpr std::array kInputTypes = {named("fp8", DType::e4m3)};
  if (values.size() > 4 && !values[4].is_none())
    options.quantize_input = choose("quantize_input", values[4], kInputTypes);
  return options;
}

Conv2dGeometry to_geometry(const nb::tuple& values) { return geometry_of<Conv2dGeometry>(values); }
Conv3dGeometry to_geometry_3d(const nb::tuple& values) { return geometry_of<Conv3dGeometry>(values); }

}  // namespace tilewright::python
