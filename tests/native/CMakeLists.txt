# The CPU handlers against plain loops, with neither Python nor XLA. `.ci/run asan tsan arm` runs
# this under each sanitizer and on an emulated Arm processor.
#
#   cmake -S tests/native -B build/native && cmake --build build/native && build/native/check
cmake_minimum_required(VERSION 3.18...3.31)
project(jax_aclnn_native_tests LANGUAGES CXX)

option(JAX_ACLNN_MODULE "Build the Python extension" OFF)
set(SANITIZE "" CACHE STRING "A value for -fsanitize")

add_compile_options(-O1)
if(SANITIZE)
  add_compile_options(-g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SANITIZE})
endif()

get_filename_component(cpp ../../cpp ABSOLUTE)
add_subdirectory(${cpp} cpp)
if(SANITIZE)
  # With a sanitizer's checks in them, optimising the kernels would take minutes.
  set_source_files_properties(${cpp}/cpu/kernels/kernels.cc DIRECTORY ${cpp}
                              PROPERTIES COMPILE_OPTIONS -O0)
  file(GLOB never_called ${cpp}/ascend/*.cc)
  set_source_files_properties(${never_called} DIRECTORY ${cpp} PROPERTIES HEADER_FILE_ONLY ON)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(check ${sources})
# As one translation unit, this compiles several times faster.
set_target_properties(check PROPERTIES CXX_STANDARD 17 UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(check PRIVATE -Wall -Wextra -ffp-contract=off)
target_include_directories(check PRIVATE ${cpp})
target_link_libraries(check PRIVATE handlers)
# So that example.cc can make scratch allocations fail.
target_link_options(check PRIVATE LINKER:--wrap=_ZnwmSt11align_val_t)
