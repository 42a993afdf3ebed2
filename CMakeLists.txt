cmake_minimum_required(VERSION 3.24)
project(softtarget_ext LANGUAGES CXX)

set(SOFTTARGET_CUDA auto CACHE STRING "Build the CUDA kernels: auto (if nvcc is found), on or off")
if(NOT SOFTTARGET_CUDA MATCHES "^(auto|on|off)$")
  message(FATAL_ERROR "SOFTTARGET_CUDA must be auto, on or off, got '${SOFTTARGET_CUDA}'")
endif()
if(MSVC)
  message(FATAL_ERROR "The CPU kernel needs GCC or Clang. "
    "Set SOFTTARGET_NATIVE=off to install with only the triton and torch back ends.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# NO_EXTRAS: link-time optimisation must not mix code built for different instruction sets.
pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp csrc/cpu/driver.cpp)
target_compile_definitions(_native PRIVATE
  SOFTTARGET_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
install(TARGETS _native LIBRARY DESTINATION .)

function(add_cpu_kernel name)
  add_library(${name} OBJECT csrc/cpu/kernel.cpp)
  target_compile_definitions(${name} PRIVATE SOFTTARGET_KERNEL=${name})
  target_compile_options(${name} PRIVATE -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_cpu_kernel(kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernel(kAvx2 ${avx2})
  add_cpu_kernel(kAvx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(_native PRIVATE SOFTTARGET_X86)
endif()

if(NOT SOFTTARGET_CUDA STREQUAL "off")
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH
    PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CMAKE_SYSTEM_PATH)
endif()
if(SOFTTARGET_CUDA STREQUAL "off")
  message(STATUS "softtarget_ext: building without the CUDA kernels, as SOFTTARGET_CUDA=off asks")
elseif(CMAKE_CUDA_COMPILER)
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    # Machine code for each major version from sm_75 that this nvcc knows, and PTX for later ones.
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code
      OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "[0-9]+" known "${known}")
    list(FILTER known INCLUDE REGEX "^(75|[89]0|[1-9][0-9]0)$")
    list(SORT known COMPARE NATURAL)
    list(POP_BACK known newest)
    list(TRANSFORM known APPEND -real)
    set(CMAKE_CUDA_ARCHITECTURES ${known} ${newest})
  endif()

  enable_language(CUDA)
  set(CMAKE_CUDA_FLAGS_RELEASE -O3)  # without NDEBUG, which would delete the range assertions
  target_sources(_native PRIVATE csrc/cuda/api.cu)
  set_target_properties(_native PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
    CUDA_RUNTIME_LIBRARY Static
    CUDA_STANDARD 17
    CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(_native PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;-ftz=true;-Xcompiler=-Wall,-Wextra>")
  # Keep this copy of the runtime apart from torch's, which may be another version.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  target_compile_definitions(_native PRIVATE SOFTTARGET_CUDA_ARCHITECTURES="${architectures}")
  message(STATUS "softtarget_ext: building the CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")
elseif(SOFTTARGET_CUDA STREQUAL "on")
  message(FATAL_ERROR "SOFTTARGET_CUDA=on, but nvcc is not on PATH or under CUDA_HOME")
else()
  message(STATUS "softtarget_ext: building without the CUDA kernels, since nvcc was not found")
endif()
