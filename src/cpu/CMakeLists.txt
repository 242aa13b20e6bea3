target_sources(tilewright PRIVATE
  backend.cpp
  conv_routes.cpp
  copy.cpp
  direct.cpp
  filter_blocks.cpp
  group_norm.cpp
  line_routes.cpp
  loops.cpp
  pages.cpp
  planar.cpp
  product_routes.cpp
  small_planes.cpp
  targets.cpp
  tasks.cpp
  tiling.cpp
)
target_link_libraries(tilewright PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(loops.cpp TARGET_DIRECTORY tilewright PROPERTIES COMPILE_OPTIONS -fopenmp-simd)

function(tilewright_add_simd_target target vector_bytes instructions)
  tilewright_add_objects(tilewright_${target} simd/kernels.cpp)
  target_compile_definitions(tilewright_${target} PRIVATE TILEWRIGHT_TARGET=${target} TILEWRIGHT_VECTOR_BYTES=${vector_bytes})
  if(instructions)
    target_compile_definitions(tilewright_${target} PRIVATE TILEWRIGHT_INSTRUCTIONS="${instructions}")
  endif()
  # Vectors cross no boundary between files, so GCC's notes on their calling convention do not apply.
  target_compile_options(tilewright_${target} PRIVATE -Wno-psabi)
  # Only the multiply-adds that the source spells are fused. Its loops are already unrolled where that pays.
  target_compile_options(tilewright_${target} PRIVATE -ffp-contract=off $<$<CONFIG:Release>:-O2> $<$<CONFIG:None>:-Og>)
endfunction()

if(NOT TILEWRIGHT_SIMD)
  return()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(family X86)
  target_sources(tilewright PRIVATE amx_support.cpp)
  tilewright_add_simd_target(avx2 32 "avx2,bmi2,f16c,fma")
  tilewright_add_simd_target(avx512 64 "avx2,bmi2,f16c,fma,avx512f,avx512vl,avx512dq,avx512bw")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(family NEON)
  tilewright_add_simd_target(neon 16 "")
else()
  message(FATAL_ERROR "Tilewright has no SIMD kernels for ${CMAKE_SYSTEM_PROCESSOR}. "
                      "To build its plain loops, which are several times slower, set CMAKE_ARGS=-DTILEWRIGHT_SIMD=OFF.")
endif()
set_source_files_properties(targets.cpp TARGET_DIRECTORY tilewright
                            PROPERTIES COMPILE_DEFINITIONS TILEWRIGHT_SIMD_${family})
