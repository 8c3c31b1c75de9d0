cmake_minimum_required(VERSION 3.21)
project(braid LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "Braid needs a C++20 compiler to build from source. Install one (apt install build-essential, "
                      "dnf install gcc-c++ or xcode-select --install), or install Braid from a wheel.")
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "Braid needs GCC 11 or later. Name one in the variable CXX, or install Braid from a wheel.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  message(FATAL_ERROR "Braid needs Python's headers to build from source. Install them (apt install python3-dev or "
                      "dnf install python3-devel), or install Braid from a wheel.")
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)

# One extension module for each instruction set. In a shared module the linker could pick the AVX2 copy of an
# inline function for the portable kernels.
function(add_kernels isa)
  nanobind_add_module(_${isa} STABLE_ABI NOMINSIZE NB_DOMAIN braid_${isa} ${sources})
  string(TOUPPER ${isa} upper)
  target_include_directories(_${isa} PRIVATE csrc)
  target_compile_definitions(_${isa} PRIVATE BRAID_MODULE=_${isa} BRAID_${upper})
  # Contraction would let the compiler round one sum differently in two copies of a loop.
  target_compile_options(_${isa} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-missing-field-initializers ${ARGN})
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  install(TARGETS _${isa} LIBRARY DESTINATION braid/backends/native)
endfunction()

set(avx2 -mavx2 -mfma -mf16c)
set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
if(BRAID_EMULATE_AVX512)
  set(avx512 -O1)
  add_compile_options(-w -Wno-psabi -include ${CMAKE_SOURCE_DIR}/tests/support/native/emulated_avx512.h)
endif()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx2} ${avx512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
