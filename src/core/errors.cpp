#include "core/errors.hpp"

#include "kernels/epilogue/activations.hpp"
#include "kernels/formats/list.hpp"

namespace tilewright {

std::string text(int64_t number) { return std::to_string(number); }

std::string text(DType dtype) {
  constexpr std::array kNames = {
      "float32", "float16",         "bfloat16",    "float8_e4m3fn",      "int8", "uint8", "int32", "int64", "bool",
      "float64", "float8_e4m3fnuz", "float8_e5m2", "an unsupported type"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string text(WeightFormat format) {
#define TW_NAME(name, Definition) \
  if (format == WeightFormat::name) return #name;
  TW_FOR_EACH_FORMAT(TW_NAME)
#undef TW_NAME
  refuse("the weight format is ", static_cast<int64_t>(format), ", which is no enumerator of WeightFormat");
}

std::string text(Activation activation) {
#define TW_NAME(name) \
  if (activation == Activation::name) return #name;
  TW_FOR_EACH_ACTIVATION(TW_NAME)
#undef TW_NAME
  refuse("activation is ", static_cast<int64_t>(activation), ", which is no enumerator of Activation");
}

std::string text(DeviceKind kind) {
  constexpr std::array kNames = {"cpu", "cuda", "hip", "metal"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string text(Device device) {
  return device.kind == DeviceKind::cpu ? text(device.kind) : text(device.kind) + ":" + text(device.index);
}

std::string text(const TensorView& view) {
  std::string words = "(";
  for (int axis = 0; axis < view.rank; ++axis) words += (axis > 0 ? ", " : "") + text(view.shape[axis]);
  return words + ")";
}

}  // namespace tilewright
