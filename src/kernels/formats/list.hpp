// The list of weight formats. All code that depends on a format reaches its definition through `visit` or `info_of`.
#pragma once

#include "kernels/formats/fp4.hpp"
#include "kernels/formats/fp8.hpp"
#include "kernels/formats/int4.hpp"
#include "kernels/formats/int8.hpp"

#define TW_FOR_EACH_FORMAT(X) X(fp8, Fp8) X(int8, Int8) X(nvfp4, Nvfp4) X(mxfp4, Mxfp4) X(int4, Int4)

namespace tilewright {

/// Returns `visitor(definition, arguments...)`. An enumerator that the list lacks does not compile, and validation
/// refuses a value that is no enumerator.
template <class Visitor, class... Arguments>
TW_FN constexpr auto visit(WeightFormat format, const TW_THREAD Visitor& visitor, Arguments... arguments)
    -> decltype(visitor(formats::Fp8{}, arguments...)) {
  switch (format) {
#define TW_CASE(name, Definition) \
  case WeightFormat::name: return visitor(formats::Definition{}, arguments...);
    TW_FOR_EACH_FORMAT(TW_CASE)
#undef TW_CASE
  }
  return decltype(visitor(formats::Fp8{}, arguments...))();
}

struct GetFormatInfo {
  template <class Format>
  TW_FN constexpr FormatInfo operator()(Format /*definition*/) const {
    return Format::info();
  }
};

TW_FN constexpr FormatInfo info_of(WeightFormat format) { return visit(format, GetFormatInfo{}); }

}  // namespace tilewright
