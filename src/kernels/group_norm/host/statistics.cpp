#include "kernels/group_norm/host/statistics.hpp"

namespace tilewright::moments {

size_t Statistics::terms_bytes() const {
  return round_up(sizeof(float) * ChannelTerms::kRows * problem_.batch * problem_.channels, kWorkspaceAlignment);
}

size_t Statistics::workspace_bytes() const {
  int64_t all = parts_;
  for (int64_t parts = parts_; parts > FinishChannels::kMostParts; all += parts) {
    parts = ceil_div(parts, MergeParts::kFanIn);
  }
  return terms_bytes() + round_up(sizeof(Moments) * groups() * all, kWorkspaceAlignment);
}

ChannelTerms Statistics::terms(const LaunchContext& context) const {
  return {.data = reinterpret_cast<float*>(context.workspace), .channels = problem_.channels};
}

Moments* Statistics::parts(const LaunchContext& context) const {
  return reinterpret_cast<Moments*>(context.workspace + terms_bytes());
}

void Statistics::launch(const LaunchContext& context) const {
  const Backend& backend = backend_for(context.device.kind);
  Moments* source = parts(context);
  int64_t count = parts_;
  while (count > FinishChannels::kMostParts) {
    const MergeParts job{source, source + (groups() * count), groups(), count, ceil_div(count, MergeParts::kFanIn)};
    backend.for_each(job, context);
    source = job.target;
    count = job.merged;
  }
  backend.for_each(FinishChannels{problem_, source, static_cast<int32_t>(count), terms(context)}, context);
}

}  // namespace tilewright::moments
