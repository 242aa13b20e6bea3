// The cost models of `hopper` and `stream` behind a C interface, for model.py. Hopper's variants have no prefix here.
#include <functional>
#include <vector>

#include "cuda/gemm/sm90/host/cost_model.hpp"
#include "cuda/gemm/sm90/host/search.hpp"
#include "kernels/gemm/stream/host/cost_model.hpp"
#include "problems.hpp"

namespace tilewright::cuda::sm90 {
namespace {

constexpr std::string_view kStream = "stream:";

std::vector<std::function<Analysis<kCostFeatures>(const CostConstants&, const gpu::StreamConstants&)>> rows;

}  // namespace

/// Gives a line of "name guess" for each constant, in the order in which `analyse_rows` takes them.
extern "C" const char* list_constants() {
#define TW_LINE(name, guess) #name " " #guess "\n"
#define TW_STREAM_LINE(name, guess) "stream:" TW_LINE(name, guess)
  return TW_FOR_EACH_COST_CONSTANT(TW_LINE) TW_FOR_EACH_STREAM_CONSTANT(TW_STREAM_LINE);
#undef TW_STREAM_LINE
#undef TW_LINE
}

/// Gives a line of "name nanoseconds" for each candidate.
extern "C" const char* list_candidates(const char* line, double memory_bandwidth) {
  static std::string lines;
  lines.clear();
  const DeviceFacts device = tuning::hopper_facts(memory_bandwidth);
  const GemmProblem problem = tuning::problem_of_line(line, device);
  const ProblemKey key = key_of(problem, device);
  for (const KernelConfig& config : candidates(key)) {
    lines += name_of(config) + " " + std::to_string(estimate(completed(config, key), key)) + "\n";
  }
  if (!stream_competes(problem, device) || problem.staged_bytes > 0 || std::string_view(line).starts_with("product"))
    return lines.c_str();
  const gpu::StreamKey stream_key(problem, device);
  for (const gpu::StreamConfig& config : gpu::candidates(stream_key)) {
    lines +=
        std::string(kStream) + name_of(config, stream_key) + " " + std::to_string(estimate(config, stream_key)) + "\n";
  }
  return lines.c_str();
}

extern "C" void add_row(const char* line, double memory_bandwidth, const char* variant) {
  const DeviceFacts device = tuning::hopper_facts(memory_bandwidth);
  const GemmProblem problem = tuning::problem_of_line(line, device);
  if (const std::string_view name = variant; name.starts_with(kStream)) {
    const gpu::StreamKey key(problem, device);
    const gpu::StreamConfig config = gpu::find_config(name.substr(kStream.size()), key);
    rows.emplace_back([=](const auto& /*hopper*/, const auto& stream) {
      return Analysis<kCostFeatures>{estimate(config, key, stream)};
    });
  } else {
    const ProblemKey key = key_of(problem, device);
    const KernelConfig config = completed(parse_config(name), key);
    rows.emplace_back([=](const auto& hopper, const auto& /*stream*/) { return analyse(config, key, hopper); });
  }
}

extern "C" int count_features() { return kCostFeatures; }

/// Gives each row's estimate before its correction, and its features. Those of `stream`, which has none, are zeros.
extern "C" void analyse_rows(const double* values, double* times, float* features) {
#define TW_NEXT(name, guess) .name = *values++,
  const CostConstants hopper{TW_FOR_EACH_COST_CONSTANT(TW_NEXT)};
  const gpu::StreamConstants stream{TW_FOR_EACH_STREAM_CONSTANT(TW_NEXT)};
#undef TW_NEXT
  for (const auto& row : rows) {
    const auto analysis = row(hopper, stream);
    *times++ = analysis.nanoseconds;
    features = std::ranges::copy(analysis.features, features).out;
  }
}

}  // namespace tilewright::cuda::sm90
