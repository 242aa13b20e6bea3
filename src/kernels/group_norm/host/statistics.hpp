// The step between the two passes: from the moments of parts of x to each channel's terms.
#pragma once

#include "core/backend.hpp"

namespace tilewright::moments {

/// The elements of the widest vector that both x and the output allow.
int vector_elements(const GroupNormProblem& problem);

/// The workspace holds the terms, then the parts, and then what each round of merging makes of them.
class Statistics {
 public:
  /// Each group of each image has this many parts.
  Statistics(const GroupNormProblem& problem, int64_t parts) : problem_(problem), parts_(parts) {}

  [[nodiscard]] size_t workspace_bytes() const;
  [[nodiscard]] ChannelTerms terms(const LaunchContext& context) const;
  [[nodiscard]] Moments* parts(const LaunchContext& context) const;

  /// The parts are merged in a fixed order, so every run gives the same bits.
  void launch(const LaunchContext& context) const;

 private:
  [[nodiscard]] int64_t groups() const { return problem_.batch * problem_.channels / problem_.group_channels; }
  [[nodiscard]] size_t terms_bytes() const;

  const GroupNormProblem& problem_;
  int64_t parts_;
};

/// All of `two_pass` after its first pass, for parts that something else has written.
void normalize(const GroupNormProblem& problem, const Statistics& statistics, const LaunchContext& context);

}  // namespace tilewright::moments
