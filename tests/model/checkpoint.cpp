#include "model/checkpoint.hpp"

#include <algorithm>
#include <cmath>

namespace tilewright::model {
namespace {

Checkpoint fp4_checkpoint(Device device, WeightFormat format, Extents size, Random& random) {
  constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  const bool mx = format == WeightFormat::mxfp4;
  const int group = mx ? 32 : 16;
  Checkpoint made{{device, DType::u8, {size.n, size.k / 2}},
                  {device, mx ? DType::u8 : DType::e4m3, {size.n, size.k / group}}};
  for (int64_t i = 0; i < size.n * size.k; ++i) {
    if (i % 2 == 0) made.data.set(i / 2, static_cast<double>(random.between(0, 255)));
    if (i % group == 0)
      made.scale.set(i / group, mx ? static_cast<double>(random.between(123, 125))
                                   : static_cast<double>(random.between(-3, 3)) / 16);
    const int code = static_cast<int>(made.data[i / 2]) >> (i % 2 * 4);
    const double scale = mx ? std::exp2(made.scale[i / group] - 127) : made.scale[i / group];
    made.weight.push_back(((code & 8) != 0 ? -scale : scale) * kMagnitudes[code & 7]);
  }
  return made;
}

Checkpoint int4_checkpoint(Device device, Extents size, int64_t groups, bool ordered, Random& random) {
  Checkpoint made{{device, DType::u8, {size.n, size.k / 2}},
                  powers_of_two(device, random.float_type(), {size.n, groups}, random)};
  Tensor& zeros = made.zero_point.emplace(device, DType::u8, Shape{size.n, groups});
  for (int64_t i = 0; i < size.n * groups; ++i) zeros.set(i, static_cast<double>(random.between(0, 15)));
  std::vector<int64_t> group_of(size.k);
  for (int64_t k = 0; k < size.k; ++k) group_of[k] = k * groups / size.k;
  if (ordered) {
    std::ranges::shuffle(group_of, random);
    Tensor& index = made.group_index.emplace(device, DType::i32, Shape{size.k});
    for (int64_t k = 0; k < size.k; ++k) index.set(k, static_cast<double>(group_of[k]));
  }
  for (int64_t i = 0; i < size.n * size.k; ++i) {
    if (i % 2 == 0) made.data.set(i / 2, static_cast<double>(random.between(0, 255)));
    const int code = (static_cast<int>(made.data[i / 2]) >> (i % 2 * 4)) & 15;
    const int64_t group = (i / size.k * groups) + group_of[i % size.k];
    made.weight.push_back((code - zeros[group]) * made.scale[group]);
  }
  return made;
}

}  // namespace

QuantizedWeight Checkpoint::source(WeightFormat format) const {
  QuantizedWeight tensors{format, data.view(), scale.view()};
  if (zero_point) tensors.zero_point = zero_point->view();
  if (group_index) tensors.group_index = group_index->view();
  return tensors;
}

Tensor powers_of_two(Device device, DType dtype, const Shape& shape, Random& random) {
  Tensor scales(device, dtype, shape);
  for (int64_t i = 0; i < scales.view().elements(); ++i)
    scales.set(i, std::ldexp(1, static_cast<int>(random.between(-3, -1))));
  return scales;
}

Checkpoint byte_checkpoint(Device device, WeightFormat format, Extents size, bool blocks, Random& random) {
  const int64_t across = ceil_div(size.k, 128);
  Checkpoint made{
      Tensor(device, format == WeightFormat::fp8 ? DType::e4m3 : DType::i8, {size.n, size.k}).fill(random, 4),
      powers_of_two(device, DType::f32, blocks ? Shape{ceil_div(size.n, 128), across} : Shape{size.n}, random)};
  for (int64_t i = 0; i < size.n * size.k; ++i) {
    const int64_t row = i / size.k;
    made.weight.push_back(made.data[i] * made.scale[blocks ? (row / 128 * across) + (i % size.k / 128) : row]);
  }
  return made;
}

Checkpoint random_checkpoint(Device device, WeightFormat format, Extents& size, unsigned seed, Random& random) {
  if (format == WeightFormat::int4) {
    constexpr std::array kSizes{32, 128, 2, 64, 96};  // 2 stands for one group of any even length.
    const int unit = kSizes[seed % kSizes.size()];
    size.k = round_up(size.k, unit);
    return int4_checkpoint(device, size, unit == 2 ? 1 : size.k / unit, seed % 2 == 1, random);
  }
  if (format != WeightFormat::nvfp4 && format != WeightFormat::mxfp4) {
    return byte_checkpoint(device, format, size, seed % 2 == 0 && size.k > 0, random);
  }
  size.k = round_up(size.k, format == WeightFormat::nvfp4 ? 16 : 32);
  return fp4_checkpoint(device, format, size, random);
}

}  // namespace tilewright::model
