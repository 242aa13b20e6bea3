// Seeded checkpoints in every weight format, with values that are exact in bf16 and fp16.
#pragma once

#include <optional>

#include "kernels/formats/list.hpp"
#include "model/operations.hpp"
#include "model/tensor.hpp"

namespace tilewright::model {

#define TW_FORMAT(name, Definition) WeightFormat::name,
inline constexpr std::array kFormats{TW_FOR_EACH_FORMAT(TW_FORMAT)};
#undef TW_FORMAT

/// A checkpoint's tensors, and the weight that they stand for.
struct Checkpoint {
  Tensor data, scale;
  std::vector<double> weight;
  std::optional<Tensor> zero_point, group_index;

  [[nodiscard]] QuantizedWeight source(WeightFormat format) const;
};

Tensor powers_of_two(Device device, DType dtype, const Shape& shape, Random& random);

/// E4M3 or int8 codes, with a scale for each row or for each 128 x 128 block.
Checkpoint byte_checkpoint(Device device, WeightFormat format, Extents size, bool blocks, Random& random);

/// The seed picks the kind of scales, and `size.k` is rounded up to whole groups of that kind.
Checkpoint random_checkpoint(Device device, WeightFormat format, Extents& size, unsigned seed, Random& random);

}  // namespace tilewright::model
