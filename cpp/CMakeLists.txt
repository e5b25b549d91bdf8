cmake_minimum_required(VERSION 3.18...3.31)
project(jax_aclnn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move AVX code out from behind the check for it.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
# Fused multiply-add would make the last bit depend on the SIMD level. Only top_k asks for it.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

set(x86 "x86_64|amd64|AMD64")
# GCC takes far longer over -O3 than over the passes that gain anything here. Arm, which has one
# level to build, keeps them all.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES ${x86}
   AND CMAKE_BUILD_TYPE STREQUAL "Release" AND CMAKE_CXX_FLAGS_RELEASE MATCHES "-O3")
  add_compile_options(-O2 -ftree-vectorize -fvect-cost-model=dynamic -fno-gcse -fno-tree-vrp)
  set(kernel_options -funswitch-loops --param=max-unswitch-level=1 -fpeel-loops
      -fno-thread-jumps -fno-tree-pre -fno-code-hoisting -fno-rerun-cse-after-loop
      -fno-tree-slp-vectorize -fno-schedule-insns2 -fno-tree-dominator-opts)
  # The time of an Ascend call goes on its copies and launches.
  set(ascend_options -Og)
  # Its vectors are explicit and its branches predictable, so copies of its loops gain nothing.
  set_source_files_properties(cpu/kernels/run_sums.cc PROPERTIES COMPILE_OPTIONS
                              "-fno-unswitch-loops;-fno-tree-vectorize")
endif()

# The kernels are compiled once per SIMD level. cpu/simd.cc picks one at run time.
set(JAX_ACLNN_SIMD_LEVELS "avx2;avx512" CACHE STRING "The x86 levels to build, besides the baseline")
file(GLOB kernel_sources CONFIGURE_DEPENDS cpu/kernels/*.cc)
function(add_simd_level name)
  if(NOT name STREQUAL "baseline" AND NOT name IN_LIST JAX_ACLNN_SIMD_LEVELS)
    return()
  endif()
  string(TOUPPER ${name} upper)
  target_compile_definitions(handlers PRIVATE HAS_${upper}_KERNELS)
  add_library(kernels_${name} OBJECT ${kernel_sources})
  # The intrinsics' header takes as long as most families. An editable install, which is rebuilt
  # after each edit, keeps the families apart.
  if(NOT SKBUILD_STATE STREQUAL "editable")
    set_target_properties(kernels_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
  target_compile_definitions(kernels_${name} PRIVATE KERNEL_LEVEL=${name})
  target_compile_options(kernels_${name} PRIVATE ${kernel_options} ${ARGN})
  target_sources(handlers PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# Everything but the binding: this needs neither Python nor XLA.
file(GLOB handler_sources CONFIGURE_DEPENDS core/*.cc args/*.cc host/*.cc cpu/*.cc)
file(GLOB ascend_sources CONFIGURE_DEPENDS ascend/*.cc ascend/runtime/*.cc)
add_library(ascend OBJECT ${ascend_sources})
target_compile_options(ascend PRIVATE ${ascend_options})
add_library(handlers STATIC ${handler_sources} $<TARGET_OBJECTS:ascend>)
# Each as one translation unit, because most of the time goes on the standard headers.
set_target_properties(handlers ascend PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# The benchmarks' imaginary threads. See host/projection.h.
option(JAX_ACLNN_PROJECTION "Let `python -m benchmarks threads` project calls onto many cores" OFF)
if(JAX_ACLNN_PROJECTION)
  target_compile_definitions(handlers PUBLIC HAS_PROJECTION)
endif()
find_package(Threads REQUIRED)
target_link_libraries(handlers PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_PROCESSOR MATCHES ${x86})
  # The -mno flags keep each level what its name says, whatever -march is in CXXFLAGS.
  add_simd_level(baseline -mno-avx)
  add_simd_level(avx2 -mavx2 -mf16c -mfma -mno-avx512f)
  add_simd_level(avx512 -mavx512bw -mavx512vl -mf16c)
else()
  add_simd_level(baseline)
endif()

option(JAX_ACLNN_MODULE "Build the Python extension" ON)
if(JAX_ACLNN_MODULE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  if(NOT XLA_INCLUDE_DIR)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
      OUTPUT_VARIABLE XLA_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()

  # NVRTC compiles the CUDA kernels on first use, from these headers' text.
  file(GLOB kernel_headers CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
       core/enums.h core/rules.h cuda/kernels/*)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_headers})
  foreach(header ${kernel_headers})
    file(READ ${header} text)
    string(REPLACE cuda/kernels/cstdint cstdint name ${header})
    string(APPEND header_names "\"${name}\",")
    string(APPEND header_texts "R\"header(${text})header\",")
  endforeach()
  configure_file(cuda/kernel_headers.inc.in kernel_headers.inc @ONLY)

  file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cc cuda/*.cc)
  pybind11_add_module(_native module.cc ${binding_sources})
  set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # It runs only at import, so it is not worth optimising.
  set_source_files_properties(module.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -Og)
  target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(_native SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
  target_link_libraries(_native PRIVATE handlers)
  install(TARGETS _native DESTINATION jax_aclnn)
endif()
