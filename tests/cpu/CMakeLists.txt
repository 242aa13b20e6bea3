tilewright_add_test(cpu threads.cpp)
target_link_libraries(test_cpu PRIVATE host_model)
# Several threads even on one processor. A forked child starts threads, which ThreadSanitizer forbids by default.
set_tests_properties(cpu PROPERTIES ENVIRONMENT "TILEWRIGHT_NUM_THREADS=3;TSAN_OPTIONS=die_after_fork=0")
# The model of AMX runs the kernels' own source, compiled as the library's is. It shares nothing more between threads, so
# ThreadSanitizer's build is spared it.
if(TARGET tilewright_avx2 AND NOT CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  target_sources(test_cpu PRIVATE amx.cpp amx_model.cpp)
  set_source_files_properties(amx_model.cpp PROPERTIES
                              COMPILE_DEFINITIONS "$<TARGET_PROPERTY:tilewright_avx2,COMPILE_DEFINITIONS>"
                              COMPILE_OPTIONS "-Wno-psabi;-ffp-contract=off;-Og")
endif()
if(CMAKE_CROSSCOMPILING_EMULATOR)
  target_compile_definitions(test_cpu PRIVATE TILEWRIGHT_EMULATED)
endif()
