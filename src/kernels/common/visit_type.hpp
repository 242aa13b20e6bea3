// Picks the kernel of an element type that is known only at run time. This is for host code.
#pragma once

#include <stdexcept>
#include <type_traits>

#include <tilewright/types.hpp>

namespace tilewright {

/// Returns `pick(type)`, where the argument's `value` is `dtype` as a constant. `dtype` must be one of those listed.
template <DType First, DType... Others, class Pick>
auto visit_type(DType dtype, Pick pick) {
  if (dtype == First) return pick(std::integral_constant<DType, First>{});
  if constexpr (sizeof...(Others) > 0) {
    return visit_type<Others...>(dtype, pick);
  } else {
    throw std::logic_error("a route was given a type that it has no kernel for");
  }
}

template <class Pick>
auto visit_float_type(DType dtype, Pick pick) {
  return visit_type<DType::bf16, DType::f16, DType::f32>(dtype, pick);
}

}  // namespace tilewright
