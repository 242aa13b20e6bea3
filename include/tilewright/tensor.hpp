// Non-owning strided views.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <variant>

#include <tilewright/types.hpp>

namespace tilewright {

/// Bad input throws std::invalid_argument before anything is launched; a wrong element type throws this kind of it.
class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

inline constexpr int kMaxRank = 8;

/// The most elements of an argument or a result, where an empty axis counts as one element.
inline constexpr int64_t kMaxElements = int64_t{1} << 40;

/// The greatest distance, in elements, between two elements of a view. With these two limits no size can overflow.
inline constexpr int64_t kMaxSpan = int64_t{1} << 48;

/// Strides count elements, and may be zero or negative.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  /// A row-major view with no gaps.
  static TensorView dense(const void* data, DType dtype, std::initializer_list<int64_t> shape, Device device = {});

  /// Axis i of the result is axis `order[i]` of this view.
  [[nodiscard]] TensorView permuted(std::initializer_list<int> order) const;

  [[nodiscard]] int64_t elements() const;
};

using OptionalView = std::optional<TensorView>;

/// Receives a result's type, shape and best strides, which leave no gaps. Returns a view of that type and shape.
using Allocator = std::function<TensorView(const TensorView& layout)>;

/// Where a result goes: into a view, or into memory that is asked for once the inputs have been validated.
using Output = std::variant<TensorView, Allocator>;

}  // namespace tilewright
