# The kernels are dealt out to several translation units, which build in parallel.
set(parts 7)
foreach(part RANGE 1 ${parts})
  math(EXPR index "${part} - 1")
  tilewright_add_objects(tilewright_sm90_${index} instances.cu)
  set_target_properties(tilewright_sm90_${index} PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_compile_definitions(tilewright_sm90_${index} PRIVATE TILEWRIGHT_SM90_PART=${index} TILEWRIGHT_SM90_PARTS=${parts})
endforeach()
set_source_files_properties(host/route.cpp TARGET_DIRECTORY tilewright
                            PROPERTIES COMPILE_DEFINITIONS TILEWRIGHT_SM90_PARTS=${parts})

target_sources(tilewright PRIVATE
  ../host/tensor_map.cpp
  ../host/tma_operand.cpp
  host/can_implement.cpp
  host/cost_model.cpp
  host/kernel_config.cpp
  host/launch.cpp
  host/make_params.cpp
  host/problem_key.cpp
  host/route.cpp
  host/search.cpp
)
