// Turns a line of problems.txt into what the Hopper planner sees, by the library's own staging and key_of.
//
// A line is "KIND M N K [EXTRA]" or "conv IMAGES CHANNELS SIZE FILTERS TAPS STRIDE [tf32]". KIND is bf16, fp32, int8,
// fp8 or fp8_scaled (with block scales), or a weight format's name followed by _weights or _blocks. EXTRA is gelu,
// swiglu, residual, rounded (quantize_input), or g32 or g64 (int4 in such groups, not the largest). After those,
// "experts=E" deals the M rows out to E experts at random, or "fp16" gives a packed weight that type of x. Operands are
// contiguous, and images channels-last.
//
// For other layouts it is "product TYPE BATCH M N K LAYOUT LAYOUT [shared]". TYPE is bf16, fp16 or fp32. A LAYOUT, of x
// and then of the weight, is "rows" if k is dense and otherwise "columns"; with "sliced" in it the pitch is 8 longer. A
// shared x is the same for the whole batch.
#pragma once

#include <numeric>
#include <sstream>
#include <string>

#include "core/errors.hpp"
#include "core/staging.hpp"
#include "cuda/gemm/sm90/host/can_implement.hpp"
#include "cuda/gemm/sm90/host/problem_key.hpp"

namespace tilewright::tuning {

/// The H100 SXM and the H200 differ only in their memory.
inline DeviceFacts hopper_facts(double memory_bandwidth = 3.35e12) {
  return {.kind = DeviceKind::cuda,
          .architecture = 90,
          .processors = 132,
          .shared_bytes = 232448,
          .memory_bandwidth = memory_bandwidth,
          .clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};
}

/// Planning looks only at the alignment of an address.
inline float* any_address() {
  alignas(256) static float memory[1];
  return memory;
}

inline Operand matrix(DType dtype, int64_t rows, int64_t cols) {
  return {.view = TensorView::dense(any_address(), dtype, {rows, cols}), .first_col = 1};
}

inline GemmCall convolution(std::istream& words) {
  int images = 0, channels = 0, size = 0, filters = 0, taps = 0, stride = 0;
  std::string type;
  words >> images >> channels >> size >> filters >> taps >> stride >> type;
  const DType dtype = type == "tf32" ? DType::f32 : DType::bf16;
  const int out = ((size + (taps / 2 * 2) - taps) / stride) + 1;
  GemmCall call{.problem = {.m = int64_t{images} * out * out, .n = filters, .k = int64_t{channels} * taps * taps}};
  GemmProblem& problem = call.problem;
  problem.precision = Precision::fast;
  call.operands = {matrix(dtype, problem.m, problem.k), matrix(dtype, problem.n, problem.k),
                   matrix(dtype, problem.m, problem.n)};
  if (taps == 1 && stride == 1) return call;
  problem.is_conv = true;
  problem.conv = {0, 0, 0, images, size, size, channels, taps, taps, out, out, taps / 2, taps / 2, stride, stride};
  call.operands[kA] = Operand{.view = TensorView::dense(any_address(), dtype, {images, 1, size, size, channels})};
  return call;
}

inline GemmCall product(const std::string& kind, std::istream& words) {
  GemmCall call;
  GemmProblem& problem = call.problem;
  std::string extra;
  DType out_type = kind == "fp32" ? DType::f32 : DType::bf16;
  words >> problem.m >> problem.n >> problem.k;
  for (std::string word; words >> word;) {
    if (word.starts_with("experts=")) {
      problem.groups = {.offsets = reinterpret_cast<const int32_t*>(any_address()),
                        .count = std::stoi(word.substr(word.find('=') + 1))};
    } else if (word == "fp16") {
      out_type = DType::f16;
    } else {
      extra = word;
    }
  }
  if (extra == "gelu") problem.epilogue.activation = Activation::gelu_tanh;
  if (extra == "swiglu") problem.epilogue.activation = Activation::swiglu;
#define TW_MATCH(name, Definition)                                                                        \
  if (kind == #name "_weights" || kind == #name "_blocks") {                                              \
    problem.is_packed = true;                                                                             \
    problem.packed = {                                                                                    \
        .n = problem.n, .k = problem.k, .format = WeightFormat::name, .layout = WeightLayout::fragments}; \
  }
  TW_FOR_EACH_FORMAT(TW_MATCH)
#undef TW_MATCH
  problem.packed.gated = problem.is_packed && problem.gated();
  if (kind.ends_with("_blocks")) problem.packed.block_scales = any_address();
  if (problem.is_packed && info_of(problem.packed.format).scaling == Scaling::affine_groups) {
    problem.packed.group_words = reinterpret_cast<const uint32_t*>(any_address());
    problem.packed.scale_type = out_type;
    problem.packed.group_span =
        std::gcd(static_cast<int>(problem.k), extra == "g32" ? 32 : (extra == "g64" ? 64 : 128));
  }
  problem.may_quantize_input = extra == "rounded";
  if (kind == "fp8_scaled") problem.a_block_scales = problem.w_block_scales = {.data = any_address()};
  const bool e4m3 = kind == "fp8" || kind == "fp8_scaled";
  require(problem.is_packed || e4m3 || kind == "bf16" || kind == "int8" || kind == "fp32", "there is no kind ", kind);
  const DType dtype = kind == "int8" ? DType::i8 : (e4m3 ? DType::e4m3 : out_type);
  call.operands[kA] = matrix(dtype, problem.m, problem.k);
  if (!problem.is_packed) call.operands[kWeight] = matrix(dtype, problem.n, problem.k);
  if (!problem.is_packed && problem.is_grouped()) {
    call.operands[kWeight] =
        Operand{.view = TensorView::dense(any_address(), dtype, {problem.groups.count, problem.n, problem.k}),
                .first_row = 1,
                .first_col = 2};
  }
  call.operands[kOut] = matrix(out_type, problem.m, problem.out_cols());
  if (extra == "residual") call.operands[kResidual] = call.operands[kOut];
  return call;
}

inline DType type_named(const std::string& name) {
  return name.ends_with("32") ? DType::f32 : (name == "bf16" ? DType::bf16 : DType::f16);
}

inline GemmProblem strided_product(std::istream& words, DType dtype) {
  const auto laid_out = [&](const std::string& layout, int64_t rows, int64_t cols) -> MatrixRef {
    const int64_t padding = layout.starts_with("sliced") ? 8 : 0;
    if (layout.ends_with("columns")) return {any_address(), cols * (rows + padding), 1, rows + padding, dtype};
    return {any_address(), rows * (cols + padding), cols + padding, 1, dtype};
  };
  GemmProblem problem;
  std::string x_layout, w_layout, shared;
  words >> problem.batch >> problem.m >> problem.n >> problem.k >> x_layout >> w_layout >> shared;
  problem.a = laid_out(x_layout, problem.m, problem.k);
  if (!shared.empty()) problem.a.batch_stride = 0;
  problem.w = laid_out(w_layout, problem.n, problem.k);
  problem.epilogue.out = laid_out("rows", problem.m, problem.n);
  return problem;
}

inline GemmProblem problem_of_line(const std::string& line, const DeviceFacts& device) {
  std::istringstream words(line);
  std::string kind;
  words >> kind;
  if (std::string type; kind == "product" && words >> type) return strided_product(words, type_named(type));
  const GemmCall call = kind == "conv" ? convolution(words) : product(kind, words);
  for (const Staging staging : useful_stagings(call)) {
    const GemmProblem problem = lower(call, staging);
    if (cuda::sm90::why_unsupported(problem, device).empty()) return problem;
  }
  refuse("the Hopper kernel cannot run ", line);
}

inline cuda::sm90::ProblemKey key_of_line(const std::string& line, const DeviceFacts& device) {
  return cuda::sm90::key_of(problem_of_line(line, device), device);
}

}  // namespace tilewright::tuning
