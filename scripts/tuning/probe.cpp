// The Hopper cost model behind a C interface, for model.py.
#include <string>
#include <utility>
#include <vector>

#include "cuda/gemm/sm90/host/cost_model.hpp"
#include "cuda/gemm/sm90/host/search.hpp"

namespace tilewright::hopper {
namespace {

enum class Kind : uint8_t { bf16, int8, fp8, fp8_weights, nvfp4_weights, conv };
enum class Finish : uint8_t { none, gelu, swiglu, residual };

struct Problem {
  int64_t kind, finish, m, n, tap_k, taps, memory_bandwidth;
};

/// For contiguous operands, on a chip like the H100 SXM and the H200.
ProblemKey shape_for(const Problem& problem) {
  const auto kind = static_cast<Kind>(problem.kind);
  const auto finish = static_cast<Finish>(problem.finish);
  ProblemKey shape{.m = problem.m, .n = problem.n, .taps = problem.taps, .tap_k = problem.tap_k};
  if (kind == Kind::int8 || kind == Kind::fp8) shape.type = kind == Kind::int8 ? DType::i8 : DType::e4m3;
  if (kind == Kind::nvfp4_weights) shape.format = WeightFormat::nvfp4;
  shape.packed = kind == Kind::fp8_weights || kind == Kind::nvfp4_weights;
  shape.conv = kind == Kind::conv;
  shape.promotes = kind == Kind::fp8;
  const int64_t pitch = shape.tap_k * size_of(shape.type);
  shape.a_straddles = pitch % 16 == 0 && pitch % kRowBytes != 0;  // other pitches are copied
  shape.w_straddles = shape.a_straddles && !shape.packed;
  shape.gated = shape.long_activation = finish == Finish::swiglu;
  shape.activates = shape.gated || finish == Finish::gelu;
  shape.adds_residual = finish == Finish::residual;
  shape.tma_output = shape.n % 8 == 0;
  shape.processors = 132;
  shape.shared_bytes = 232448;
  shape.clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15};
  shape.memory_bandwidth = static_cast<double>(problem.memory_bandwidth);
  return shape;
}

std::vector<std::pair<ProblemKey, KernelConfig>> rows;

}  // namespace

/// A line of "name nanoseconds" for each.
extern "C" const char* list_candidates(const Problem* problem) {
  static std::string lines;
  lines.clear();
  const ProblemKey shape = shape_for(*problem);
  for (const KernelConfig& choice : candidates(shape))
    lines += name_of(choice) + " " + std::to_string(estimate(completed(choice, shape), shape)) + "\n";
  return lines.c_str();
}

extern "C" void add_row(const Problem* problem, const char* variant) {
  const ProblemKey shape = shape_for(*problem);
  rows.emplace_back(shape, completed(parse_choice(variant), shape));
}

extern "C" void estimate_rows(const Rates* rates, double* times) {
  for (const auto& [shape, choice] : rows) *times++ = estimate(choice, shape, *rates);
}

}  // namespace tilewright::hopper
