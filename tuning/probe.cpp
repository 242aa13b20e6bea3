// The Hopper cost model behind a C interface, for model.py.
#include <utility>
#include <vector>

#include "cuda/gemm/sm90/host/cost_model.hpp"
#include "cuda/gemm/sm90/host/search.hpp"
#include "problems.hpp"

namespace tilewright::cuda::sm90 {
namespace {

std::vector<std::pair<ProblemKey, KernelConfig>> rows;

}  // namespace

/// Gives a line of "name guess" for each constant, in the order in which `estimate_rows` takes them.
extern "C" const char* list_constants() {
#define TW_LINE(name, guess) #name " " #guess "\n"
  return TW_FOR_EACH_COST_CONSTANT(TW_LINE);
#undef TW_LINE
}

/// Gives a line of "name nanoseconds" for each candidate.
extern "C" const char* list_candidates(const char* problem, double memory_bandwidth) {
  static std::string lines;
  lines.clear();
  const ProblemKey key = tuning::key_of_line(problem, tuning::hopper_facts(memory_bandwidth));
  for (const KernelConfig& config : candidates(key)) {
    lines += name_of(config) + " " + std::to_string(estimate(completed(config, key), key)) + "\n";
  }
  return lines.c_str();
}

extern "C" void add_row(const char* problem, double memory_bandwidth, const char* variant) {
  const ProblemKey key = tuning::key_of_line(problem, tuning::hopper_facts(memory_bandwidth));
  rows.emplace_back(key, completed(parse_config(variant), key));
}

extern "C" void estimate_rows(const double* values, double* times) {
  CostConstants constants{};
#define TW_ASSIGN(name, guess) constants.name = *values++;
  TW_FOR_EACH_COST_CONSTANT(TW_ASSIGN)
#undef TW_ASSIGN
  for (const auto& [key, config] : rows) *times++ = estimate(config, key, constants);
}

}  // namespace tilewright::cuda::sm90
