// The route "two_pass", which is made of jobs. A variant is the number of vectors that a thread sums.
#include <algorithm>
#include <numeric>

#include "core/counted_route.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/group_norm/host/statistics.hpp"

namespace tilewright {
namespace moments {
namespace {

constexpr std::array kSteps = {8, 16, 32, 64, 128};

/// Runs grow longer while there are this many threads, which is about what a large GPU holds at once.
constexpr int64_t kEnoughThreads = 1 << 16;

/// The second pass has no sums to merge, so its runs need only be long enough to repay loading their terms.
constexpr int kMostNormalizedSteps = 16;

constexpr int kWarpLanes = 32;

Walk walk_of(const GroupNormProblem& problem, int steps) {
  Walk walk{.steps = steps, .vector_pixels = 1, .vector_channels = 1, .channels_last = problem.is_channels_last()};
  (walk.channels_last ? walk.vector_channels : walk.vector_pixels) = vector_elements(problem);
  walk.vectors = problem.pixels / walk.vector_pixels;
  walk.columns = problem.channels / walk.vector_channels;
  while (walk.lanes() < lesser<int64_t>(ceil_div(walk.vectors, steps), kWarpLanes)) ++walk.lane_bits;
  const int64_t span = int64_t{walk.lanes()} * steps;
  walk.runs = (walk.vectors / span * walk.lanes()) + lesser<int64_t>(walk.vectors % span, walk.lanes());
  return walk;
}

int part_channels(const GroupNormProblem& problem, const Walk& walk) {
  return static_cast<int>(std::gcd(problem.group_channels, int64_t{walk.vector_channels}));
}

Statistics statistics_of(const GroupNormProblem& problem, const Walk& walk) {
  return {problem, problem.group_channels / part_channels(problem, walk) * walk.runs};
}

template <template <class> class Pass, class... Members>
void launch_pass(const GroupNormProblem& problem, const LaunchContext& context, const Members&... members) {
  const auto of_chunks = [&](auto type) -> Job { return Pass<ChunkOf<decltype(type)::value>>{problem, members...}; };
  const Job job = vector_elements(problem) > 1 ? visit_float_type(problem.x.dtype, of_chunks)
                                               : Job(Pass<Element>{problem, members...});
  backend_for(context.device.kind).for_each(job, context);
}

int usual_steps(const GroupNormProblem& problem) {
  const int64_t vectors = problem.batch * problem.pixels * problem.channels / vector_elements(problem);
  int steps = kSteps.back();
  while (steps > kSteps.front() && vectors / steps < kEnoughThreads) steps /= 2;
  return steps;
}

void normalize(const GroupNormProblem& problem, const Statistics& statistics, int steps, const LaunchContext& context) {
  statistics.launch(context);
  launch_pass<NormalizeRuns>(problem, context, walk_of(problem, lesser(steps / 2, kMostNormalizedSteps)),
                             statistics.terms(context));
}

class TwoPassRoute final : public CountedRoute<GroupNormProblem> {
 public:
  TwoPassRoute() : CountedRoute(kSteps) {}

  [[nodiscard]] std::string_view name() const override { return "two_pass"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override { return {}; }

  void launch(const GroupNormProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    const Walk walk = walk_of(problem, plan.settings<int>());
    const Statistics statistics = statistics_of(problem, walk);
    launch_pass<SumRuns>(problem, context, walk, statistics.parts(context), part_channels(problem, walk));
    normalize(problem, statistics, walk.steps, context);
  }

 private:
  [[nodiscard]] int usual_count(const GroupNormProblem& problem) const override { return usual_steps(problem); }

  [[nodiscard]] size_t workspace_bytes(const GroupNormProblem& problem, int steps) const override {
    return statistics_of(problem, walk_of(problem, steps)).workspace_bytes();
  }
};

}  // namespace

void normalize(const GroupNormProblem& problem, const Statistics& statistics, const LaunchContext& context) {
  normalize(problem, statistics, usual_steps(problem), context);
}

}  // namespace moments

const Route<GroupNormProblem>& two_pass_group_norm_route() {
  static const moments::TwoPassRoute route;
  return route;
}

}  // namespace tilewright
