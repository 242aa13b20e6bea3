// The CUDA kernels for conv1d's prefill.
#include <gtest/gtest.h>

#include <tilewright/tilewright.hpp>

#include "cuda/routes.hpp"
#include "model/backend.hpp"
#include "model/conv1d.hpp"
#include "model/cuda.hpp"

namespace tilewright {
namespace model {
namespace {

constexpr Device kGpu{DeviceKind::cuda, 0};

TEST(NvidiaConv1d, PrefillMatchesTheReference) {
  RouteCounts runs = check_prefill({kGpu, ""}, 400, [](bool coin) { blocks_reversed = coin; });
  for (const char* route : {"vectors", "rows", "tiled"}) EXPECT_GT(runs[route], 20) << route;
}

TEST(NvidiaConv1d, WrongOffsetsTouchNothingOutside) { run_with_wrong_offsets(kGpu, 150); }

}  // namespace
}  // namespace model

const Backend& cuda::backend() {
  RouteTable routes;
  routes.add(vectors_conv1d_route(), rows_conv1d_route(), tiled_conv1d_route());
  static const model::ModelBackend instance({{DeviceKind::cuda, 0, 90, 1, 227 * 1024, "Hopper"}}, routes,
                                            WeightLayout::fragments);
  return instance;
}

}  // namespace tilewright
