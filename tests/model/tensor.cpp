#include "model/tensor.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "kernels/common/registers.hpp"

namespace tilewright::model {
namespace {

double load(const TensorView& view, int64_t offset) {
  switch (view.dtype) {
    case DType::i8: return static_cast<const int8_t*>(view.data)[offset];
    case DType::e4m3: return from_e4m3(static_cast<const uint8_t*>(view.data)[offset]);
    default: return load_float(view.data, view.dtype, offset);
  }
}

double half_ulp(DType dtype) {
  if (dtype == DType::bf16) return 0x1p-8;
  return dtype == DType::f16 ? 0x1p-11 : 0x1p-24;
}

}  // namespace

Tensor::Tensor(Device device, DType dtype, const Shape& shape, Layout layout)
    : view_{.dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())} {
  std::ranges::copy(shape, view_.shape.begin());
  std::vector<int> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (layout == Layout::transposed && order.size() > 1) std::swap(order[0], order[1]);
  int64_t step = 1;
  for (const int axis : order) {
    view_.strides[axis] = step;
    step *= std::max<int64_t>(shape[axis], 1);
    if (axis == order[0] && layout == Layout::pitched) step = round_up(step + 1, kChunkBytes / size_of(dtype));
    if (axis == order[0] && layout == Layout::misaligned) ++step;
  }
  values_.resize(view_.elements());
  const int64_t reach = values_.empty() ? 0 : offset_of(view_.elements() - 1) + 1;
  const int alignment = layout == Layout::misaligned ? size_of(dtype) : kChunkBytes;
  memory_ = std::make_shared<Guarded>(reach * size_of(dtype), alignment, /*at_end=*/true);
  view_.data = memory_->data();
}

int64_t Tensor::offset_of(int64_t index) const {
  int64_t offset = 0;
  for (int axis = view_.rank - 1; axis >= 0; index /= view_.shape[axis--])
    offset += index % view_.shape[axis] * view_.strides[axis];
  return offset;
}

void Tensor::set(int64_t index, double value) {
  values_[index] = value;
  const int64_t offset = offset_of(index);
  switch (view_.dtype) {
    case DType::i32: static_cast<int32_t*>(view_.data)[offset] = static_cast<int32_t>(value); break;
    case DType::i8:
    case DType::u8: memory_->data()[offset] = static_cast<uint8_t>(static_cast<int>(value)); break;
    case DType::e4m3: memory_->data()[offset] = to_e4m3(static_cast<float>(value)); break;
    default: store_float(view_.data, view_.dtype, offset, static_cast<float>(value));
  }
}

Tensor& Tensor::fill(std::mt19937& random, int limit, double unit) {
  for (int64_t i = 0; i < std::ssize(values_); ++i)
    set(i, (static_cast<int>(random() % (2 * limit + 1)) - limit) * unit);
  return *this;
}

void Tensor::expect(const std::vector<double>& expected, double tolerance) const {
  ASSERT_EQ(expected.size(), values_.size());
  std::vector<uint8_t> rest(memory_->bytes().begin(), memory_->bytes().end());
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    const int64_t offset = offset_of(i);
    const double got = load(view_, offset);
    std::fill_n(rest.begin() + (offset * size_of(view_.dtype)), size_of(view_.dtype), 0xFF);
    if (std::isnan(expected[i]) && std::isnan(got)) continue;
    ASSERT_NEAR(got, expected[i], tolerance + (std::abs(expected[i]) * (tolerance + half_ulp(view_.dtype))))
        << "element " << i;
  }
  ASSERT_EQ(std::ranges::count(rest, 0xFF), std::ssize(rest)) << "bytes outside the view were written";
}

}  // namespace tilewright::model
