#include "cuda/gemm/sm90/host/can_implement.hpp"

#include <algorithm>

#include "core/alignment.hpp"
#include "cuda/gemm/host/tensor_map.hpp"
#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/gemm/split_layout.hpp"

namespace tilewright::cuda::sm90 {
namespace {

/// Coordinates are 32-bit, and tiles overhang the edge.
constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 1024;

/// A tensor map's strides are positive, and below 2^40 bytes.
bool is_tma_stride(int64_t stride, int64_t extent) {
  return extent == 1 || (stride > 0 && stride < (int64_t{1} << 38));
}

/// wgmma transposes 16-bit operands only, but an operand that is split passes through registers.
bool is_loadable(const GemmProblem& problem, const MatrixRef& matrix, int64_t rows) {
  return tma_addresses(matrix, problem.weight_batch(), rows) ||
         ((size_of(matrix.dtype) == 2 || splits_f32(problem)) && !problem.is_packed &&
          tma_addresses(transposed(matrix), problem.weight_batch(), problem.k));
}

/// The axes share 16 bits for each corner of the map, and 16 for a tap's offsets.
bool fits_im2col(const ConvGeometry& conv) {
  const int64_t values = conv.is_3d() ? 32 : 256;
  const auto fits = [&](int64_t extent, int64_t out_extent, int64_t pad, int64_t stride, int64_t taps,
                        int64_t dilation) {
    const int64_t upper = upper_corner(extent, out_extent, pad, stride);
    return pad <= values / 2 && upper >= -values / 2 && upper < values / 2 && stride <= 8 &&
           (taps - 1) * dilation < values - 1;
  };
  return fits(conv.width, conv.out_width, conv.pad_left, conv.stride_w, conv.filter_width, conv.dilation_w) &&
         fits(conv.height, conv.out_height, conv.pad_top, conv.stride_h, conv.filter_height, conv.dilation_h) &&
         fits(conv.depth, conv.out_depth, conv.pad_front, conv.stride_d, conv.filter_depth, conv.dilation_d);
}

std::string_view why_no_convolution(const GemmProblem& problem) {
  const ConvGeometry& conv = problem.conv;
  if (problem.batches_lines && problem.batch * problem.m > kMaxExtent) return "its coordinates are 32-bit";
  if (!fits_im2col(conv)) {
    return "the padding, stride or dilation is beyond TMA's im2col mode";
  }
  if (problem.conv_groups() > 1 && conv.channels * size_of(problem.a.dtype) % kSwizzleBytes != 0) {
    return "a group's channels must fill whole rows of 128 bytes";
  }
  const bool strides_fit =
      is_tma_stride(conv.pixel_stride, conv.width) && is_tma_stride(conv.row_stride, conv.height) &&
      is_tma_stride(conv.frame_stride, conv.depth) && is_tma_stride(conv.image_stride, conv.images);
  if (!strides_fit || !has_vector_pixels(problem) || !tma_addresses(problem.w, problem.batch, problem.n)) {
    return "pixels and filter taps must be aligned to 16 bytes";
  }
  return {};
}

std::string_view why_no_mainloop(const GemmProblem& problem) {
  if (problem.a.dtype == DType::f32 && problem.is_packed) return "packed weights take bf16 or fp16 inputs";
  if (splits_f32(problem) && problem.k < split::kLeastK) return split::kTooShort;
  if (problem.is_conv && size_of(problem.a.dtype) == 1) return "convolutions take 16-bit or 32-bit floats";
  if (problem.output_moments != nullptr && (!problem.is_conv || size_of(problem.a.dtype) != 2))
    return "it writes the moments of 16-bit convolutions only";
  for (const auto& [scales, rows] :
       {std::pair{problem.a_block_scales, problem.m}, {problem.w_block_scales, ceil_div(problem.n, kScaleBlock)}}) {
    if (scales.data != nullptr && std::abs(scales.row_stride) > kMaxExtent / rows)
      return "its offsets of block scales are 32-bit";
  }
  if (!problem.is_packed) return {};
  if (problem.packed.layout != WeightLayout::fragments) return "the weight is not packed in fragments";
  if (problem.packed.gated && !problem.gated()) return "the weight was packed for a gated activation";
  if (problem.epilogue.row_scale.data != nullptr) return "packed weights take no row scales";
  return {};
}

std::string_view why_no_groups(const GemmProblem& problem) {
  if (size_of(problem.a.dtype) != 2) return "it takes groups of bf16 or fp16 rows";
  if (problem.gated() && !joins_gates(problem))
    return "with groups, the gate and up rows must be aligned, or packed as gated";
  if (!tma_addresses(problem.a, 1, problem.a_rows())) return "rows must be dense and aligned to 16 bytes";
  // The gathering loader copies whole chunks, and counts them in 32 bits.
  constexpr int64_t kPerChunk = kChunkBytes / 2;
  const bool gathers_chunks = problem.k % kPerChunk == 0 && problem.k < kMaxExtent / 2 &&
                              problem.a.row_stride / kPerChunk <= UINT32_MAX / problem.a_rows();
  return problem.groups.sources == nullptr || gathers_chunks ? "" : "it gathers rows of whole chunks, within 64 GiB";
}

}  // namespace

bool splits_f32(const GemmProblem& problem) {
  return problem.a.dtype == DType::f32 && problem.precision == Precision::full;
}

bool joins_gates(const GemmProblem& problem) {
  if (problem.is_packed) return problem.packed.gated;
  const MatrixRef& w = problem.w;
  const int64_t batch = problem.weight_batch();
  if (problem.n % gating::kPair != 0 || !tma_addresses(w, batch, problem.n)) return false;
  const int64_t run = gating::kRows * w.row_stride;
  return batch == 1 || (w.batch_stride % run == 0 && w.batch_stride / run < kMaxExtent / batch);
}

bool tma_addresses(const MatrixRef& matrix, int64_t batch, int64_t rows) {
  return has_vector_rows(matrix, batch, rows) && is_tma_stride(matrix.row_stride, rows) &&
         (matrix.batch_stride == 0 || is_tma_stride(matrix.batch_stride, batch));
}

std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) {
  if (device.architecture != 90) return "it needs a Hopper GPU";
  if (problem.k == 0) return "there is nothing to multiply";
  const double tiles = static_cast<double>(problem.batch) *
                       static_cast<double>(ceil_div(problem.m, 16) + problem.groups.count + 1) *
                       static_cast<double>(ceil_div(problem.n, 64) + 1);
  if (std::max({problem.m, problem.n, problem.k}) > kMaxExtent || tiles > kMaxExtent / 2.0) {
    return "its coordinates are 32-bit";
  }
  if (const std::string_view reason = why_no_mainloop(problem); !reason.empty()) return reason;
  const EpilogueParams& epilogue = problem.epilogue;
  if (epilogue.out.col_stride != 1 || (epilogue.residual.data != nullptr && epilogue.residual.col_stride != 1)) {
    return "rows of the output and the residual must be dense";
  }
  if (problem.is_conv) return why_no_convolution(problem);
  if (const std::string_view reason = problem.is_grouped() ? why_no_groups(problem) : ""; !reason.empty())
    return reason;
  if (!is_loadable(problem, problem.a, problem.a_rows()) ||
      (!problem.is_packed && !is_loadable(problem, problem.w, problem.n))) {
    return "rows must be dense and aligned to 16 bytes";
  }
  return {};
}

}  // namespace tilewright::cuda::sm90
