target_sources(tilewright PRIVATE
  conv1d.cpp
  conv2d.cpp
  gemm.cpp
  linear.cpp
  quantize.cpp
  weights.cpp
)
