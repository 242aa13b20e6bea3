// Error messages, built only when they are thrown.
#pragma once

#include <string>
#include <string_view>

#include <tilewright/tensor.hpp>

namespace tilewright {

inline std::string text(std::string_view words) { return std::string(words); }
std::string text(int64_t number);
std::string text(DType dtype);
std::string text(WeightFormat format);
std::string text(Activation activation);
std::string text(DeviceKind kind);
std::string text(Device device);
std::string text(const TensorView& view);  ///< This describes the view's shape.

template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  std::string message;
  ((message += text(parts)), ...);
  throw Error(message);
}

template <class Error = std::invalid_argument, class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) refuse<Error>(parts...);
}

}  // namespace tilewright
