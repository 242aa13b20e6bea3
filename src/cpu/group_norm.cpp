#include "cpu/group_norm.hpp"

#include <cmath>

#include "cpu/tasks.hpp"

namespace tilewright::cpu {
namespace {

/// A block of this size stays in L2, and has enough pixels to repay the work for each of its channels.
constexpr int64_t kBlockElements = 1 << 16;
constexpr int64_t kLeastPixels = 64;

/// With channels first, a channel's pixels are read in runs of at least this many.
constexpr int64_t kLeastRun = 4096;

}  // namespace

NormBlocks::NormBlocks(const GroupNormProblem& problem)
    : problem_(problem),
      groups_(problem.is_channels_last() ? problem.channels / problem.group_channels : 1),
      pixels_(greater(kBlockElements / (groups_ * problem.group_channels),
                      problem.is_channels_last() ? kLeastPixels : kLeastRun)),
      slabs_(problem.batch * problem.channels / (groups_ * problem.group_channels)),
      parts_(ceil_div(problem.pixels, pixels_)) {}

size_t NormBlocks::workspace_bytes() const {
  return slabs_ * groups_ * ((parts_ * sizeof(GroupSums)) + sizeof(GroupTerms));
}

NormBlock NormBlocks::block(int64_t slab, int64_t part) const {
  const int64_t per_image = slabs_ / problem_.batch;
  return {slab / per_image, part * pixels_, lesser(pixels_, problem_.pixels - (part * pixels_)), slab % per_image,
          groups_};
}

void NormBlocks::finish(const GroupSums* parts, GroupTerms* terms) const {
  for (int64_t group = 0; group < groups_; ++group) {
    GroupSums all;
    for (int64_t part = 0; part < parts_; ++part) all.add(parts[(part * groups_) + group]);
    const double excess = all.sum / all.count;
    const double scale = 1 / std::sqrt(greater((all.squares / all.count) - (excess * excess), 0.0) + problem_.eps);
    const auto mean = static_cast<float>(all.origin + excess);
    terms[group] = {mean, static_cast<float>(scale), static_cast<float>((mean - all.origin - excess) * scale)};
  }
}

void NormBlocks::run(const Kernels& kernels, std::byte* workspace) const {
  auto* const sums = reinterpret_cast<GroupSums*>(workspace);
  auto* const terms = reinterpret_cast<GroupTerms*>(sums + (slabs_ * parts_ * groups_));
  const auto sum = [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      kernels.group_norm_sums(problem_, block(i / parts_, i % parts_), sums + (i * groups_), scratch());
    }
  };
  const auto finish_slab = [&](int64_t slab) { finish(sums + (slab * parts_ * groups_), terms + (slab * groups_)); };
  const auto apply = [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      kernels.group_norm_apply(problem_, block(i / parts_, i % parts_), terms + (i / parts_ * groups_), scratch());
    }
  };
  const auto cycles = static_cast<double>((lesser(pixels_, problem_.pixels) + 8) * groups_ * problem_.group_channels);
  // With enough slabs for the threads, each is normalised while it is still in the cache.
  if (parts_ == 1 || slabs_ >= int64_t{4} * thread_limit()) {
    return run_ranges(slabs_, 2 * cycles * static_cast<double>(parts_), [&](int64_t first, int64_t last) {
      for (int64_t slab = first; slab < last; ++slab) {
        sum(slab * parts_, (slab + 1) * parts_);
        finish_slab(slab);
        apply(slab * parts_, (slab + 1) * parts_);
      }
    });
  }
  run_ranges(slabs_ * parts_, cycles, sum);
  for (int64_t slab = 0; slab < slabs_; ++slab) finish_slab(slab);
  run_ranges(slabs_ * parts_, cycles, apply);
}

}  // namespace tilewright::cpu
