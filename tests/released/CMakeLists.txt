# A kernel author's program as it was written for release 0.1.0, which must still build and run.
add_executable(released_custom_epilogue custom_epilogue.cpp)
target_link_libraries(released_custom_epilogue PRIVATE tilewright::kernels)
add_test(NAME released_custom_epilogue COMMAND released_custom_epilogue)
