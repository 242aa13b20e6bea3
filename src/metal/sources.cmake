# Adds the Metal runtime and its embedded shaders to a target: the library, or a test that models Metal.
function(tilewright_add_metal target)
  set(root ${PROJECT_SOURCE_DIR})
  set(folder ${CMAKE_CURRENT_BINARY_DIR})
  file(GLOB_RECURSE shaders ${root}/src/kernels/*.hpp ${root}/src/metal/shaders/*)
  add_custom_command(
    OUTPUT ${folder}/shaders.metal ${folder}/shader_source.cpp
    COMMAND ${CMAKE_COMMAND} -DROOT=${root} -DOUTPUT=${folder} -P ${root}/src/metal/bundle.cmake
    DEPENDS ${shaders} ${root}/include/tilewright/types.hpp ${root}/src/metal/bundle.cmake)
  set(sources backend.cpp gpu.cpp host_routes.cpp loan.cpp mma_op.cpp queue.cpp weight_routes.cpp)
  list(TRANSFORM sources PREPEND ${root}/src/metal/)
  target_sources(${target} PRIVATE ${sources} ${folder}/shader_source.cpp)
endfunction()
