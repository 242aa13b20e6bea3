// A planned launch of an sm_90 kernel: one of the library's, or one that its user has compiled.
#pragma once

#include <memory>

#include "cuda/gemm/sm90/host/compiled_kernel.hpp"
#include "cuda/gemm/sm90/host/kernel_config.hpp"
#include "cuda/gemm/sm90/host/rounded_input.hpp"

namespace tilewright::cuda::sm90 {

/// It may be run any number of times, from any thread. Only the first run encodes tensor maps, and a later one whose
/// workspace has moved.
class Launch {
 public:
  Launch(const CompiledKernel& kernel, const ProblemKey& key, const KernelConfig& config);

  /// The settings that the cost model or the user left open are still open in this.
  [[nodiscard]] const KernelConfig& config() const { return chosen_; }
  [[nodiscard]] size_t workspace_bytes() const;

  void run(const GemmProblem& problem, const LaunchContext& context) const;

 private:
  struct Cache;

  [[nodiscard]] RoundedInput rounded_input() const;
  [[nodiscard]] RoundedInput rounded_sources() const;
  void multiply(const GemmProblem& problem, const LaunchContext& context) const;

  CompiledKernel kernel_;
  ProblemKey key_;
  KernelConfig chosen_, completed_;
  DerivedSizes sizes_;
  std::shared_ptr<Cache> cache_;
};

/// Plans a problem for a kernel of the user's own, whose tile must be one of kTiles. The cost model chooses the width
/// and the cluster. Operands are not copied, and the call needs no workspace, so this throws std::invalid_argument
/// with the reason if the kernel cannot take them as they are.
Call plan_custom(const CompiledKernel& kernel, const GemmProblem& problem, Device device);

}  // namespace tilewright::cuda::sm90
