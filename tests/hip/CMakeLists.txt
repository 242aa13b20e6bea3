set(rocm ${CMAKE_CURRENT_BINARY_DIR}/rocm)
add_library(hip_runtime_model MODULE runtime_model.cpp)
tilewright_configure(hip_runtime_model)
set_target_properties(hip_runtime_model PROPERTIES OUTPUT_NAME amdhip64 LIBRARY_OUTPUT_DIRECTORY ${rocm}/lib)
find_library(TILEWRIGHT_OLD_HIP_RUNTIME libamdhip64.so.5)

foreach(name hip_build hip_runtime)
  tilewright_add_test(${name})
  set_tests_properties(${name} PROPERTIES LABELS hip)
endforeach()
target_compile_definitions(test_hip_build PRIVATE ASSEMBLY_DIR="${PROJECT_BINARY_DIR}/src/hip")
target_compile_definitions(test_hip_runtime PRIVATE ROCM_MODEL="${rocm}" RUNTIME_MODEL="$<TARGET_FILE:hip_runtime_model>"
                                                    OLD_RUNTIME="${TILEWRIGHT_OLD_HIP_RUNTIME}")
add_dependencies(test_hip_runtime hip_runtime_model)
