#include "cuda/gemm/sm90/host/problem_key.hpp"

#include <algorithm>

#include "cuda/gemm/sm90/host/can_implement.hpp"

namespace tilewright::cuda::sm90 {
namespace {

bool straddles(int64_t pitch, DType dtype) { return pitch * size_of(dtype) % kSwizzleBytes != 0; }
bool straddles(const MatrixRef& matrix) {
  return straddles(std::max(matrix.row_stride, matrix.col_stride), matrix.dtype);
}

}  // namespace

size_t ProblemKey::Hash::operator()(const ProblemKey& key) const {
  uint64_t hash = 0;
  for (const int64_t term : {key.batch, key.m, key.n, key.tap_k * key.taps}) {
    hash = (hash + static_cast<uint64_t>(term)) * 0x9E3779B97F4A7C15U;
  }
  return hash;
}

ProblemKey key_of(const GemmProblem& problem, const DeviceFacts& device) {
  const EpilogueParams& epilogue = problem.epilogue;
  ProblemKey key{.batch = problem.batch, .m = problem.m, .n = problem.n, .tap_k = problem.k, .type = problem.a.dtype};
  if (problem.is_grouped()) {
    key.experts = problem.groups.count;
    key.grouped_rows = problem.m;
    key.source_rows = problem.groups.sources != nullptr ? problem.groups.source_rows : 0;
    key.batch = likely_groups(problem.m, problem.groups.count);
    key.m = ceil_div(problem.m, key.batch);
  }
  key.packed = problem.is_packed;
  key.conv = problem.is_conv;
  key.shares_weight = problem.batch > 1 && problem.w.batch_stride == 0;
  key.shares_input = problem.batch > 1 && problem.a.batch_stride == 0;
  key.bf16x6 = splits_f32(problem);
  key.gated = problem.gated();
  if (problem.is_conv) {
    key.tap_k = problem.conv.channels;
    key.taps = problem.k / key.tap_k;
    key.x_straddles = straddles(problem.conv.pixel_stride, key.type);
  } else {
    key.x_transposed = !tma_addresses(problem.a, problem.batch, problem.a_rows());
    key.x_straddles = straddles(problem.a);
  }
  if (problem.is_packed) {
    key.format = problem.packed.format;
    key.block_scaled = problem.packed.block_scales != nullptr;
    key.group_span = problem.packed.group_words != nullptr ? problem.packed.group_span : 0;
    key.scales_have_type = key.group_span > 0 && problem.packed.scale_type == key.type;
    key.may_round_input = problem.may_quantize_input;
    key.allows_workspace = !problem.packed.gated;
  } else {
    key.block_scaled = problem.a_block_scales.data != nullptr;
    key.promotes = key.type == DType::e4m3 && (problem.precision == Precision::full || key.block_scaled);
    key.w_transposed = !tma_addresses(problem.w, problem.weight_batch(), problem.n);
    key.w_straddles = straddles(problem.w);
  }
  key.needs_workspace = key.gated && !joins_gates(problem);
  key.activates = epilogue.activation != Activation::none;
  key.looped_activation = key.activates && !is_kind(epilogue.activation, ActivationKind::cheap);
  key.adds_residual = epilogue.residual.data != nullptr;
  key.writes_moments = problem.output_moments != nullptr;
  key.out_bytes = size_of(epilogue.out.dtype);
  // TMA clips a store only at multiples of 16 bytes, so other row lengths take plain stores.
  key.tma_output =
      key.out_bytes == 2 && problem.out_cols() % 8 == 0 && tma_addresses(epilogue.out, problem.batch, problem.m);
  key.batch_invariant = problem.batch_invariant;
  key.processors = device.processors;
  key.shared_bytes = device.shared_bytes;
  key.clusters = device.clusters;
  key.memory_bandwidth = device.memory_bandwidth;
  return key;
}

}  // namespace tilewright::cuda::sm90
