# The GPU kernels' own source, run lane by lane on the host. Over a hundred kernels compile faster with -O1.
add_compile_options(-O1)

add_library(host_model STATIC backend.cpp checkpoint.cpp conv1d.cpp convolutions.cpp experts.cpp machine.cpp
                              operations.cpp rows.cpp streamed_products.cpp tensor.cpp)
tilewright_configure(host_model)
# Switching fibers is most of the models' running time.
set_source_files_properties(machine.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_include_directories(host_model PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(host_model PUBLIC tilewright GTest::gtest_main)

# Builds test_<name>.cpp and any further sources into the test model_<name>.
function(tilewright_add_model_test name label)
  add_executable(model_${name} test_${name}.cpp ${ARGN})
  tilewright_configure(model_${name})
  target_link_libraries(model_${name} PRIVATE host_model)
  add_test(NAME model_${name} COMMAND model_${name})
  set_tests_properties(model_${name} PROPERTIES LABELS "${label}")
endfunction()

# The program gets a list of back ends of its own, in which the model stands in for the vendor's.
function(tilewright_add_vendor_model name label)
  tilewright_add_model_test(${name} ${label} ${PROJECT_SOURCE_DIR}/src/core/backend.cpp ${ARGN})
  string(TOUPPER ${label} vendor)
  target_compile_definitions(model_${name} PRIVATE TILEWRIGHT_WITH_${vendor})
endfunction()

tilewright_add_model_test(copy "cuda;hip;metal")
tilewright_add_vendor_model(nvidia cuda)
tilewright_add_vendor_model(amd hip)
tilewright_add_vendor_model(rows hip)

# Some of CUDA's own kernels compile as C++ once cuda.hpp stands in for the headers that need nvcc.
foreach(header launch.hpp ptx/cp_async.cuh ptx/griddepcontrol.cuh ptx/mma_sync.cuh ptx/opaque.cuh ptx/predicated.cuh
               ptx/shared.cuh)
  file(CONFIGURE OUTPUT stand_ins/cuda/${header} CONTENT "#include \"model/cuda.hpp\"\n")
endforeach()

# The further arguments are the kernels' files in src/cuda, without their suffix.
function(tilewright_add_cuda_model name)
  foreach(kernel ${ARGN})
    file(CONFIGURE OUTPUT ${kernel}.cpp CONTENT "#include \"model/cuda.hpp\"\n#include \"cuda/${kernel}.cu\"\n")
    list(APPEND kernels ${CMAKE_CURRENT_BINARY_DIR}/${kernel}.cpp)
  endforeach()
  tilewright_add_vendor_model(${name} cuda ${kernels})
  target_include_directories(model_${name} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/stand_ins)
  target_compile_options(model_${name} PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas -Wno-unused-variable)
endfunction()

tilewright_add_cuda_model(conv1d conv1d/fwd_channel_first conv1d/fwd_channel_last conv1d/fwd_generic)
tilewright_add_cuda_model(indexed gemm/indexed/kernel)
file(GLOB indexed_host CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/gemm/indexed/host/*.cpp)
target_sources(model_indexed PRIVATE ${indexed_host})

# So does Hopper's im2col loader, over a model of its one instruction.
foreach(header gemm/pipeline.cuh ptx/tma.cuh)
  file(CONFIGURE OUTPUT tma_stand_ins/cuda/${header} CONTENT "#include \"model/tma.hpp\"\n")
endforeach()
tilewright_add_model_test(im2col cuda ${PROJECT_SOURCE_DIR}/src/cuda/gemm/host/tma_operand.cpp)
target_include_directories(model_im2col BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/tma_stand_ins)
