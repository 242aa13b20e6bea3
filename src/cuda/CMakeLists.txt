target_compile_definitions(tilewright PRIVATE TILEWRIGHT_WITH_CUDA)
set(kernels
  conv1d/decode.cu
  conv1d/fwd_channel_first.cu
  conv1d/fwd_channel_last.cu
  conv1d/fwd_generic.cu
  conv2d/depthwise.cu
  conv2d/few_channels.cu
  conv2d/few_filters.cu
  conv2d/strided.cu
  copy.cu
  experts/gather_rounded.cu
  experts/sort.cu
  experts/token_tiles.cu
  for_each.cu
  gemm/direct.cu
  gemm/gemv.cu
  gemm/indexed/kernel.cu
  gemm/pingpong.cu
  gemm/split_k_reduce.cu
  gemm/split_operand.cu
  gemm/stream.cu
  group_norm/slabs.cu
  quantize_one_pass.cu
  quantize_rows.cu
  rows.cu
)
target_sources(tilewright PRIVATE backend.cpp context.cpp launch.cpp ${kernels})
target_sources(tilewright PRIVATE
  gemm/indexed/host/config.cpp
  gemm/indexed/host/cost_model.cpp
  gemm/indexed/host/describe.cpp
  gemm/indexed/host/route.cpp
)
if("90" IN_LIST TILEWRIGHT_CUDA_ARCHITECTURES)
  tilewright_assemble_for_later_cards(90 ${kernels})
endif()

tilewright_add_objects(tilewright_fp8 gemm/pingpong_fp8.cu)
set_target_properties(tilewright_fp8 PROPERTIES CUDA_ARCHITECTURES 89)
list(REMOVE_ITEM TILEWRIGHT_CUDA_LATER_CARDS 100) # It lacks the instruction, so the planner never picks these there.
tilewright_assemble_for_later_cards(89 gemm/pingpong_fp8.cu)

if(TILEWRIGHT_HOPPER)
  target_compile_definitions(tilewright PRIVATE TILEWRIGHT_WITH_HOPPER)
  add_subdirectory(gemm/sm90)
endif()
