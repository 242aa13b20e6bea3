# The kernels are compiled to code objects and embedded, and the runtime is loaded on first use. So the build needs only
# a clang for AMD GPUs and its linker, and the library loads on a machine that has no ROCm.
find_program(TILEWRIGHT_HIP_COMPILER NAMES amdclang++ clang++-22 clang++-21 clang++-20 clang++
             HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin REQUIRED)
# Version 5 of the code object format is the newest that ROCm 6.0 loads.
set(compile ${TILEWRIGHT_HIP_COMPILER} -x hip --cuda-device-only --no-gpu-bundle-output -nogpuinc -nogpulib
            -mcode-object-version=5)

# The compilers of ROCm 6.3 and earlier do not know gfx950.
set(architectures "")
foreach(architecture 942 950)
  execute_process(COMMAND ${compile} --offload-arch=gfx${architecture} -fsyntax-only /dev/null
                  RESULT_VARIABLE failed ERROR_VARIABLE reason)
  if(failed)
    message(WARNING "There will be no HIP kernels for gfx${architecture}: ${reason}")
  else()
    list(APPEND architectures ${architecture})
  endif()
endforeach()
if(NOT architectures)
  message(FATAL_ERROR "${TILEWRIGHT_HIP_COMPILER} compiles for neither gfx942 nor gfx950: set TILEWRIGHT_HIP_COMPILER, "
                      "or TILEWRIGHT_HIP=OFF")
endif()

foreach(architecture IN LISTS architectures)
  foreach(name general pingpong stream)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}-gfx${architecture}.hsaco)
    set(input --offload-arch=gfx${architecture} -include stdlib.h -std=c++20 -I${PROJECT_SOURCE_DIR}/include
              -I${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR}/${name}.hip)
    # Tests read the assembly that -save-temps leaves beside each code object. Only a pass for the host lists headers.
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${compile} --cuda-host-only ${input} -w -M -MT ${object} -MF ${object}.d
      COMMAND ${compile} ${input} -O3 -Wall -Wextra -Wno-missing-field-initializers
              $<$<BOOL:${TILEWRIGHT_TESTS}>:-save-temps=obj> -c -o ${object}
      DEPENDS ${name}.hip
      DEPFILE ${object}.d
      COMMAND_EXPAND_LISTS)
    list(APPEND objects ${object})
    string(APPEND embeddings "TW_EMBED(${name}_${architecture}, \"${object}\")\n")
    string(APPEND entries "{\"${name}\", ${architecture}, tilewright_hip_${name}_${architecture}}, ")
  endforeach()
endforeach()

configure_file(code_objects.cpp.in code_objects.cpp @ONLY)
set(embedding ${CMAKE_CURRENT_BINARY_DIR}/code_objects.cpp)
set_source_files_properties(${embedding} PROPERTIES OBJECT_DEPENDS "${objects}")
tilewright_add_objects(tilewright_hip api.cpp backend.cpp launch.cpp ${embedding})
target_compile_definitions(tilewright PRIVATE TILEWRIGHT_WITH_HIP)
target_link_libraries(tilewright PRIVATE ${CMAKE_DL_LIBS})
