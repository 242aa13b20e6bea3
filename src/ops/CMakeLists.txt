target_sources(tilewright PRIVATE
  conv1d.cpp
  conv2d.cpp
  gemm.cpp
  gemm_work.cpp
  grouped.cpp
  linear.cpp
  moe.cpp
  moe_routes.cpp
  moe_unsorted.cpp
  pack_weight.cpp
  quantize.cpp
  rows.cpp
  weights.cpp
)
