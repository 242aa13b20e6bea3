# A project of its own, which finds an installed Tilewright.
cmake_minimum_required(VERSION 3.25)
project(tilewright_examples LANGUAGES CXX)
find_package(tilewright 0.1 REQUIRED)
enable_testing()

add_executable(linear linear.cpp)
target_link_libraries(linear PRIVATE tilewright::tilewright)
add_test(NAME linear COMMAND linear)

if(tilewright_HOPPER)
  set(CMAKE_CUDA_ARCHITECTURES 90a-real)
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # which does not know that nvcc has C++20
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  add_executable(custom_epilogue custom_epilogue.cu)
  set_target_properties(custom_epilogue PROPERTIES CUDA_STANDARD 20)
  target_compile_options(custom_epilogue PRIVATE --expt-relaxed-constexpr)
  target_link_libraries(custom_epilogue PRIVATE tilewright::kernels)
  add_test(NAME custom_epilogue COMMAND custom_epilogue)
  set_tests_properties(custom_epilogue PROPERTIES SKIP_RETURN_CODE 77)
endif()
