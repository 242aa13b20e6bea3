# Compilers, and the settings that every target of the project shares.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ${PROJECT_IS_TOP_LEVEL})

find_package(Threads REQUIRED)
find_program(TILEWRIGHT_CCACHE ccache)
if(TILEWRIGHT_CCACHE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${TILEWRIGHT_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${TILEWRIGHT_CCACHE})
endif()

if(TILEWRIGHT_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES ${TILEWRIGHT_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.4 REQUIRED)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # which does not know that nvcc has C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE tilewright_known_cards)
endif()

# Assembles the PTX that the sources have for an architecture for later cards too. nvcc then parses them no more often.
function(tilewright_assemble_for_later_cards architecture)
  foreach(card IN LISTS TILEWRIGHT_CUDA_LATER_CARDS)
    if(tilewright_known_cards MATCHES "sm_${card}\n")
      set_property(SOURCE ${ARGN} TARGET_DIRECTORY tilewright DIRECTORY . APPEND
                   PROPERTY COMPILE_OPTIONS -gencode=arch=compute_${architecture},code=sm_${card})
    endif()
  endforeach()
endfunction()

# A switch that lacks an enumerator is an error, which makes the visitors of formats and activations exhaustive.
set(tilewright_warnings -Wall -Wextra -Werror=switch -Wno-missing-field-initializers)

function(tilewright_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${tilewright_warnings}>"
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr $<$<BOOL:${TILEWRIGHT_KERNEL_REPORT}>:-Xptxas=-v>>)
  target_link_libraries(${target} PRIVATE Threads::Threads $<$<BOOL:${TILEWRIGHT_CUDA}>:CUDA::cudart_static>)
endfunction()

# Sources that need settings of their own, such as another architecture. Their objects join the library.
function(tilewright_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  tilewright_configure(${name})
  target_sources(tilewright PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()
