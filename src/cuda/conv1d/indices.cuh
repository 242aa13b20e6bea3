// Loads offsets, slots and flags, whatever their types.
#pragma once

#include "kernels/common/numeric.hpp"
#include "kernels/conv1d/params.hpp"

namespace tilewright::conv1d {

/// One of the caller's index arrays, in the form that is cheapest to load.
struct IndexColumn {
  const char* data;
  int bytes;  ///< This is the size of an element, or 0 if the array is absent.
  int64_t step;

  explicit IndexColumn(const IndexRef& indices)
      : data(static_cast<const char*>(indices.data)),
        bytes(data == nullptr ? 0 : size_of(indices.dtype)),
        step(indices.stride * bytes) {}

  [[nodiscard]] TW_DEVICE const char* at(uint32_t index) const { return data + (index * step); }
};

/// An index whose load may be in flight. Each size has registers of its own, or one load would wait for another.
class PendingIndex {
 public:
  TW_DEVICE void request(const IndexColumn& column, uint32_t at) {
    const char* const address = column.at(at);
    if (column.bytes == 1) byte_ = *reinterpret_cast<const uint8_t*>(address);
    if (column.bytes >= 4) low_ = reinterpret_cast<const int32_t*>(address)[0];
    if (column.bytes == 8) high_ = reinterpret_cast<const int32_t*>(address)[1];
  }

  [[nodiscard]] TW_DEVICE int64_t number_or(const IndexColumn& column, int64_t absent) const {
    if (column.bytes == 0) return absent;
    return bit_cast<int64_t>(int2{low_, column.bytes == 8 ? high_ : low_ >> 31});
  }

  [[nodiscard]] TW_DEVICE bool flag_or(const IndexColumn& column, bool absent) const {
    return column.bytes == 0 ? absent : (byte_ | low_ | high_) != 0;
  }

 private:
  int32_t byte_ = 0, low_ = 0, high_ = 0;
};

}  // namespace tilewright::conv1d
