# Planning for the kernels that every GPU vendor shares. It is plain C++, so it is built and tested everywhere.
target_sources(tilewright PRIVATE
  conv1d/host/route.cpp
  copy/host/plan.cpp
  gemm/direct/host/routes.cpp
  gemm/host/launch.cpp
  gemm/pingpong/host/route.cpp
  gemm/stream/host/config.cpp
  gemm/stream/host/cost_model.cpp
  gemm/stream/host/route.cpp
  group_norm/host/route.cpp
  group_norm/host/statistics.cpp
  quantize/host/route.cpp
  rows/host/routes.cpp
)
