find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS binding/frame.cpp binding/module.cpp
                    binding/mapped_weights.cpp binding/pytorch.cpp binding/shutdown.cpp binding/values.cpp)
tilewright_configure(_native)
target_link_libraries(_native PRIVATE tilewright)
if(LINUX) # the static CUDA runtime must not meet PyTorch's
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION tilewright COMPONENT python)
else() # <build>/package is importable
  set(package ${PROJECT_BINARY_DIR}/package/tilewright)
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  add_custom_target(package_folder ALL COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/tilewright
                                               ${package} DEPENDS _native)
endif()
