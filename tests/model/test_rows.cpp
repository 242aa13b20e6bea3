// The kernels of the norms, rotary_embedding and softmax_top_k, which every GPU shares, and conv1d's rollback.
#include <gtest/gtest.h>

#include "kernels/common/visit_type.hpp"
#include "kernels/conv1d/host/route.hpp"
#include "kernels/rows/host/routes.hpp"
#include "model/backend.hpp"
#include "model/conv1d.hpp"
#include "model/machine.hpp"
#include "model/rows.hpp"

namespace tilewright {
namespace model {
namespace {

constexpr Device kDevice{DeviceKind::hip, 0};

template <class Params, class Scratch>
void run_teams(void (*body)(const Params&, ThreadId, Scratch*), const Params& params) {
  run({params.teams.blocks(), rows::kThreads, 64, sizeof(Scratch)},
      [&](ThreadId id, void* shared) { body(params, id, static_cast<Scratch*>(shared)); });
}

void normalize(const rows::NormParams& params, const LaunchContext& /*context*/) {
  const auto kernel_of = [](auto type) { return &rows::rms_norm<Gpu, type.value, rows::kHeld, rows::kInFlightOnAmd>; };
  run_teams(visit_float_type(params.x.dtype, kernel_of), params);
}

void rotate(const rows::RotaryParams& params, const LaunchContext& /*context*/) {
  const DType dtype = params.problem.q.in.dtype;
  run_teams(visit_float_type(dtype, [](auto type) { return &rows::rotary<Gpu, type.value>; }), params);
}

void select(const rows::TopKParams& params, const LaunchContext& /*context*/) { run_teams(&rows::top_k<Gpu>, params); }

RouteTable list_routes() {
  static const gpu::RowRoutes row_routes({normalize, rotate, select});
  RouteTable routes;
  row_routes.add_to(routes);
  routes.add(gpu::sliding_conv1d_route());
  return routes;
}

TEST(Rows, RmsNormMatchesTheReference) {
  for (unsigned seed = 0; seed < 96; ++seed) EXPECT_EQ(check_rms_norm({kDevice, ""}, seed), 5) << seed;
}

TEST(Rows, GroupNormMatchesTheReference) {
  for (unsigned seed = 0; seed < 60; ++seed) EXPECT_EQ(check_group_norm({kDevice, ""}, seed), 6) << seed;
}

TEST(Rows, RotaryMatchesTheReference) {
  for (unsigned seed = 0; seed < 48; ++seed) EXPECT_EQ(check_rotary({kDevice, ""}, seed), 2) << seed;
}

TEST(Rows, TopKMatchesTheReference) {
  for (unsigned seed = 0; seed < 48; ++seed) EXPECT_EQ(check_top_k({kDevice, ""}, seed), 2) << seed;
}

TEST(Conv1d, RollbackMatchesTheReference) {
  RouteCounts runs = check_rollback({kDevice, ""}, 400);
  EXPECT_EQ(runs["simple"], 400);
  EXPECT_GT(runs["sliding"], 400);
}

}  // namespace
}  // namespace model

const Backend& hip::backend() {
  static const model::ModelBackend instance({{.kind = DeviceKind::hip, .name = "model"}}, model::list_routes(),
                                            WeightLayout::rows);
  return instance;
}

}  // namespace tilewright
