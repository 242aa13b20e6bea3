// How group_norm is cut into tasks. The cuts do not depend on the threads, so neither do the result's bits.
#pragma once

#include "cpu/kernels.hpp"

namespace tilewright::cpu {

/// A block has all the groups if channels come last, and otherwise one.
class NormBlocks {
 public:
  explicit NormBlocks(const GroupNormProblem& problem);

  [[nodiscard]] size_t workspace_bytes() const;
  void run(const Kernels& kernels, std::byte* workspace) const;

 private:
  [[nodiscard]] NormBlock block(int64_t slab, int64_t part) const;
  void finish(const GroupSums* parts, GroupTerms* terms) const;

  const GroupNormProblem& problem_;
  int64_t groups_, pixels_;  ///< A block has this many.
  int64_t slabs_, parts_;    ///< A slab is the blocks that have the same groups of one image, and is cut into parts.
};

}  // namespace tilewright::cpu
