// What a weight format states about itself. Beside `info()`, each format has:
//
//   value(code, scale)     The reference decoding of a code with its group's scale, without row or block scales.
//   scatter, gather        For 4-bit codes: where the `fragments` layout puts a code's bits in a 16-bit word.
//   choose_scale, encode   For formats with groups: how `quantize_weight` rounds one.
//   choose_word            It takes the place of `choose_scale` where groups have zero points.
#pragma once

#include "kernels/common/numeric.hpp"

namespace tilewright {

enum class Scaling : unsigned char {
  rows_or_blocks,  ///< Floats scale whole rows, or blocks of kScaleBlock x kScaleBlock.
  group_bytes,     ///< One byte scales each `group_size` consecutive k of a row.
  affine_groups,   ///< Each group has a float scale and a zero point, in a group word. Each weight has its own group
                   ///< size.
};

TW_CONSTANT int kScaleBlock = 128;

struct FormatInfo {
  int bits = 8;
  DType code_type = DType::u8;  ///< This is the type of a checkpoint's tensor of codes.
  Scaling scaling = Scaling::rows_or_blocks;
  int group_size = 1;            ///< K must be a multiple of it.
  DType scale_type = DType::u8;  ///< This is the type of a checkpoint's tensor of scale bytes.
  uint32_t scale_sign_bit = 0;   ///< It is 0 unless a scale byte can be negative.
  float global_range = 0.0F;     ///< If it is not 0, quantising chooses a global scale that maps the maximum here.
  bool fits_f16 = true;          ///< Every result of `value` lies within fp16's range, or may be rounded to fp16.
};

}  // namespace tilewright
