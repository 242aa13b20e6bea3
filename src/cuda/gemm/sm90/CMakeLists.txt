set(parts 7)
foreach(part RANGE 1 ${parts})
  math(EXPR index "${part} - 1")
  tilewright_add_objects(tilewright_hopper_${index} instances.cu)
  set_target_properties(tilewright_hopper_${index} PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_compile_definitions(tilewright_hopper_${index} PRIVATE TILEWRIGHT_HOPPER_PART=${index})
endforeach()

target_sources(tilewright PRIVATE
  ../host/tensor_map.cpp
  host/can_implement.cpp
  host/cost_model.cpp
  host/kernel_config.cpp
  host/make_params.cpp
  host/route.cpp
  host/search.cpp
)
