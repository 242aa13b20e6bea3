# Installs the library, and builds and runs the examples against that copy.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix} --component Unspecified)
add_test(NAME examples COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/examples ${CMAKE_CURRENT_BINARY_DIR}/examples
  --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
  --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
  --test-command ${CMAKE_CTEST_COMMAND} --output-on-failure)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(examples PROPERTIES FIXTURES_REQUIRED installed)

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/googletest)
  if(TILEWRIGHT_GTEST_SOURCE)
    set(source ${TILEWRIGHT_GTEST_SOURCE})
  endif()
  if(NOT EXISTS ${source}/CMakeLists.txt)
    execute_process(COMMAND git clone --quiet --depth 1 --branch v1.15.2 https://github.com/google/googletest ${source}
                    TIMEOUT 120)
  endif()
  if(NOT EXISTS ${source}/CMakeLists.txt)
    message(WARNING "GoogleTest is not installed and cannot be downloaded, so its tests will be skipped")
    add_test(NAME googletest COMMAND ${CMAKE_COMMAND} -E echo "missing")
    set_tests_properties(googletest PROPERTIES SKIP_REGULAR_EXPRESSION missing)
    return()
  endif()
  set(INSTALL_GTEST OFF)
  add_subdirectory(${source} googletest-build)
endif()

# Builds test_<name> from test_<name>.cpp and any further sources.
function(tilewright_add_test name)
  add_executable(test_${name} test_${name}.cpp ${ARGN})
  tilewright_configure(test_${name})
  target_link_libraries(test_${name} PRIVATE tilewright GTest::gtest_main)
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

tilewright_add_test(api)
tilewright_add_test(planning)
if(TILEWRIGHT_CUDA AND TILEWRIGHT_HOPPER)
  tilewright_add_test(hopper_planning)
  target_compile_definitions(test_hopper_planning PRIVATE TUNING_FOLDER="${PROJECT_SOURCE_DIR}/tuning")
endif()
add_subdirectory(../released released)

# An enumerator with no definition must not compile. This gives the lists a types.hpp that has one more.
file(READ ${PROJECT_SOURCE_DIR}/include/tilewright/types.hpp types)
set(enums Activation WeightFormat)
set(headers epilogue/activations.hpp formats/list.hpp)
foreach(enum header IN ZIP_LISTS enums headers)
  string(REGEX REPLACE "(enum class ${enum} [^{]*{)" "\\1 undefined," extended "${types}")
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${enum}/tilewright/types.hpp "${extended}")
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${enum}/visit.cpp)
  file(WRITE ${source} "#include \"kernels/${header}\"\nvoid f(tilewright::${enum} value) { visit(value, [](auto) {}); }\n")
  add_test(NAME undefined_${enum} COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only ${tilewright_warnings} -I${CMAKE_CURRENT_BINARY_DIR}/${enum}
                                          -I${PROJECT_SOURCE_DIR}/src ${source})
  set_tests_properties(undefined_${enum} PROPERTIES PASS_REGULAR_EXPRESSION "error: [^\n]*undefined")
endforeach()

if(LINUX) # the model switches stacks through ucontext
  add_subdirectory(../model model)
  add_subdirectory(../metal metal)
  add_subdirectory(../cpu cpu)
endif()
if(TILEWRIGHT_HIP)
  add_subdirectory(../hip hip)
endif()
