#include "kernels/group_norm/host/statistics.hpp"

#include "core/alignment.hpp"

namespace tilewright::moments {

int vector_elements(const GroupNormProblem& problem) {
  const bool channels_last = problem.is_channels_last();
  const int count = kChunkBytes / size_of(problem.x.dtype);
  const auto has_chunks = [&](MatrixRef matrix) {
    if (!channels_last) std::swap(matrix.row_stride, matrix.col_stride);
    return has_vector_rows(matrix, problem.batch, channels_last ? problem.pixels : problem.channels);
  };
  const bool is_whole = (channels_last ? problem.channels : problem.pixels) % count == 0;
  return is_whole && has_chunks(problem.x) && has_chunks(problem.out) ? count : 1;
}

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
