// The cost model of `indexed` behind the same C interface as ../probe.cpp. A problem is a "product" line of
// ../problems.hpp, or this:
//
//   convolution TYPE IMAGES CHANNELS DEPTH SIZE FILTERS TAPS STRIDE GROUPS UPSAMPLE first|last
//
// TYPE may also be tf32. A DEPTH of 0 means conv2d, and the last word says where the channels come.
#include <functional>
#include <optional>
#include <vector>

#include "../problems.hpp"
#include "cuda/gemm/indexed/host/cost_model.hpp"
#include "cuda/gemm/indexed/host/describe.hpp"
#include "cuda/gemm/indexed/host/fitted_constants.hpp"

namespace tilewright::cuda::indexed {
namespace {

constexpr std::string_view kOther = "other";

std::vector<std::function<Analysis<kCostFeatures>(const CostConstants&)>> rows;

Convolution convolution(std::istream& words, DType dtype, Precision precision) {
  int64_t images = 0, channels = 0, depth = 0, size = 0, filters = 0, taps = 0, stride = 0, groups = 0, upsample = 0;
  std::string layout;
  words >> images >> channels >> depth >> size >> filters >> taps >> stride >> groups >> upsample >> layout;
  const auto view = [&](int64_t first, int64_t second, int64_t frames, int64_t side) {
    if (depth == 0) frames = 1;
    if (layout == "first") return TensorView::dense(tuning::any_address(), dtype, {first, second, frames, side, side});
    return TensorView::dense(tuning::any_address(), dtype, {first, frames, side, side, second})
        .permuted({0, 4, 1, 2, 3});
  };
  const Convolution::Axis axis{stride, taps / 2};
  return {.image = view(images, channels, depth, size),
          .weight = view(filters, channels / groups, taps, taps),
          .out = view(images, filters, ceil_div(depth, stride), ceil_div(upsample * size, stride)),
          .axes = {depth > 0 ? axis : Convolution::Axis{}, axis, axis},
          .problem = {.batch = groups, .n = filters / groups, .precision = precision},
          .upsamples = upsample == 2};
}

/// It is empty if the kernel cannot run the problem.
std::optional<Key> key_of(const char* line, double memory_bandwidth) {
  std::istringstream words(line);
  std::string kind, type;
  words >> kind >> type;
  const DType dtype = tuning::type_named(type);
  const auto key = [&](const auto& problem) -> std::optional<Key> {
    if (!why_beyond_limits(problem).empty()) return std::nullopt;
    return Key(problem, tuning::hopper_facts(memory_bandwidth));
  };
  if (kind == "product") return key(tuning::strided_product(words, dtype));
  return key(convolution(words, dtype, type == "tf32" ? Precision::fast : Precision::full));
}

}  // namespace

extern "C" const char* list_constants() {
#define TW_LINE(name, guess) #name " " #guess "\n"
  return TW_FOR_EACH_INDEXED_CONSTANT(TW_LINE);
#undef TW_LINE
}

extern "C" const char* list_candidates(const char* line, double memory_bandwidth) {
  static std::string lines;
  const std::optional<Key> key = key_of(line, memory_bandwidth);
  if (!key) return "";
  lines = std::string(kOther) + " " + std::to_string(estimate(std::nullopt, *key)) + "\n";
  for (const Config& config : candidates(*key))
    lines += name_of(config) + " " + std::to_string(estimate(config, *key)) + "\n";
  return lines.c_str();
}

extern "C" void add_row(const char* line, double memory_bandwidth, const char* variant) {
  const std::optional<Key> found = key_of(line, memory_bandwidth);
  if (!found) refuse("indexed cannot run ", line);
  const auto config = variant == kOther ? std::nullopt : std::optional(find_config(variant, *found));
  rows.emplace_back([config, key = *found](const auto& constants) { return analyse(config, key, constants); });
}

extern "C" int count_features() { return kCostFeatures; }

extern "C" void analyse_rows(const double* values, double* times, float* features) {
#define TW_NEXT(name, guess) .name = *values++,
  const CostConstants constants{TW_FOR_EACH_INDEXED_CONSTANT(TW_NEXT)};
#undef TW_NEXT
  for (const auto& row : rows) {
    const auto analysis = row(constants);
    *times++ = analysis.nanoseconds;
    features = std::ranges::copy(analysis.features, features).out;
  }
}

}  // namespace tilewright::cuda::indexed
