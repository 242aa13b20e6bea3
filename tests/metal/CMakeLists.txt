# The Metal back end with no Mac: its real runtime and shaders over a model of Metal, and two checks by clang.
include(${PROJECT_SOURCE_DIR}/src/metal/sources.cmake)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(model_includes ${here}/model ${PROJECT_SOURCE_DIR}/tests ${CMAKE_CURRENT_BINARY_DIR})

# The bundle with no macros or comments, and with its two system headers left out.
set(preprocessed ${CMAKE_CURRENT_BINARY_DIR}/preprocessed.metal)
add_custom_command(
  OUTPUT ${preprocessed}
  COMMAND grep -v -i "^#include <metal" shaders.metal | ${CMAKE_CXX_COMPILER} -x c++ -E -P -D__METAL_VERSION__=400 - -o ${preprocessed}
  DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/shaders.metal
  VERBATIM)

add_library(metal_model OBJECT ${PROJECT_SOURCE_DIR}/src/core/backend.cpp
                               model/metal.cpp model/shaders.cpp model/simdgroup.cpp)
tilewright_configure(metal_model)
tilewright_add_metal(metal_model)
target_include_directories(metal_model PUBLIC ${model_includes})
target_compile_definitions(metal_model PRIVATE TILEWRIGHT_WITH_METAL)
target_compile_options(metal_model PUBLIC -O1)
target_link_libraries(metal_model PUBLIC host_model)
set_source_files_properties(model/simdgroup.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(model/shaders.cpp PROPERTIES COMPILE_OPTIONS "-std=c++17;-Wno-attributes")

tilewright_add_model_test(metal metal ${preprocessed})
target_link_libraries(model_metal PRIVATE metal_model)
target_compile_definitions(model_metal PRIVATE PREPROCESSED_SHADERS="${preprocessed}")
add_dependencies(model_metal metal_model)
# The tests that this leaves out run the same shaders on every chip.
add_test(NAME model_metal_simdgroup COMMAND model_metal --gtest_filter=-Metal.Stream*:Metal.Sliding*:Metal.Ro*:MetalSource.*)
set_tests_properties(model_metal_simdgroup PROPERTIES LABELS metal ENVIRONMENT TILEWRIGHT_METAL_TENSOR_OPS=0)

# The Python package once more, with the model in its binding.
if(TILEWRIGHT_PYTHON)
  set(site ${CMAKE_CURRENT_BINARY_DIR}/site)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
                  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  add_library(metal_binding MODULE $<TARGET_OBJECTS:_native> model/pytorch_mps.cpp)
  tilewright_configure(metal_binding)
  set_source_files_properties(model/pytorch_mps.cpp PROPERTIES COMPILE_OPTIONS -O0)
  target_include_directories(metal_binding SYSTEM PRIVATE ${torch}/include)
  target_link_libraries(metal_binding PRIVATE ${torch}/lib/libtorch_cpu.so ${torch}/lib/libc10.so)
  set_target_properties(metal_binding PROPERTIES PREFIX "" OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${site}/tilewright)
  target_link_libraries(metal_binding PRIVATE metal_model $<TARGET_NAME_IF_EXISTS:nanobind-static>
                                              $<TARGET_NAME_IF_EXISTS:nanobind-static-abi3>)
  target_link_options(metal_binding PRIVATE LINKER:--exclude-libs,ALL)
  add_custom_target(metal_package ALL DEPENDS metal_binding
                    COMMAND ${CMAKE_COMMAND} -E copy_directory ${PROJECT_SOURCE_DIR}/python/tilewright ${site}/tilewright)
  add_test(NAME metal_from_python COMMAND ${Python_EXECUTABLE} -m pytest --quiet ${here})
  set_tests_properties(metal_from_python PROPERTIES LABELS metal
                       ENVIRONMENT PYTHONPATH=${site}:${PROJECT_SOURCE_DIR}/tests/python)
endif()

find_program(TILEWRIGHT_CLANG NAMES clang++-22 clang++)

# A syntax check, which is reported as skipped unless clang and `needs` were found.
function(tilewright_add_clang_check name needs)
  if(TILEWRIGHT_CLANG AND needs)
    add_test(NAME ${name} COMMAND ${TILEWRIGHT_CLANG} -fsyntax-only -Werror ${ARGN})
  else()
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E false)
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 1)
  endif()
  set_tests_properties(${name} PROPERTIES LABELS metal)
endfunction()

list(TRANSFORM model_includes PREPEND -I)
tilewright_add_clang_check(metal_address_spaces ON -std=c++17 -Wno-unknown-attributes -DCHECK_ADDRESS_SPACES
                           ${model_includes} ${here}/model/shaders.cpp)

# metal-cpp includes system headers. On other systems than macOS, sdk.hpp stands in for them all.
foreach(header CoreFoundation/CoreFoundation.h CoreGraphics/CGColorSpace.h CoreGraphics/CGGeometry.h IOSurface/IOSurfaceRef.h
               TargetConditionals.h dispatch/dispatch.h mach/mach.h objc/message.h objc/runtime.h simd/simd.h)
  file(CONFIGURE OUTPUT sdk/${header} CONTENT "#include \"${here}/sdk.hpp\"\n")
endforeach()
tilewright_add_clang_check(metal_cpp_types "${TILEWRIGHT_METAL_CPP}" -std=c++20 -fblocks -isystem ${TILEWRIGHT_METAL_CPP}
                           -isystem ${CMAKE_CURRENT_BINARY_DIR}/sdk -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
                           ${PROJECT_SOURCE_DIR}/src/metal/gpu.cpp ${PROJECT_SOURCE_DIR}/src/metal/queue.cpp)
