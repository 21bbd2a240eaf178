cmake_minimum_required(VERSION 3.25)
project(ditfuse VERSION ${SKBUILD_PROJECT_VERSION} LANGUAGES CXX)

option(DITFUSE_CPU_ONLY "Build without the CUDA kernels" OFF)
option(DITFUSE_WERROR "Treat compiler warnings, register spills among them, as errors" OFF)
option(DITFUSE_SANITIZE "Build the host code with AddressSanitizer and UBSan" OFF)
set(DITFUSE_TORCH_DIR "" CACHE PATH "The torch package to build against; found in Python if empty")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${DITFUSE_WERROR})

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(csrc/cmake/torch.cmake)
if(NOT DITFUSE_CPU_ONLY)
  include(csrc/cmake/cuda.cmake)
endif()

# Neither compiler may fuse a multiply and an add by itself: the source says where rounding happens.
set(host_options -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
set(cuda_options --fmad=false -Xcompiler=-Wall,-Wextra -Xptxas=-warn-spills,-warn-lmem-usage)
if(DITFUSE_SANITIZE)
  list(APPEND host_options -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
else()
  # Every op must run in a thread with a 128 KB stack, of which Python and PyTorch take a part.
  list(APPEND host_options -Wframe-larger-than=24576)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_options}>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
include_directories(csrc)

# Object libraries, because a static archive would drop the ops' registrations.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/binding/*.cpp csrc/ops/*/binding.cpp)
list(REMOVE_ITEM kernel_sources ${binding_sources})
list(FILTER binding_sources EXCLUDE REGEX "/module\\.cpp$")
if(NOT DITFUSE_CPU_ONLY)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/*.cu)
endif()

add_library(kernels OBJECT ${cuda_sources} ${kernel_sources})

add_library(bindings OBJECT ${binding_sources})
target_include_directories(bindings SYSTEM PRIVATE "${torch_dir}/include")
target_compile_definitions(bindings PRIVATE TORCH_TARGET_VERSION=0x020a000000000000
                                            DITFUSE_CUDA=$<NOT:$<BOOL:${DITFUSE_CPU_ONLY}>>)

pybind11_add_module(_C NO_EXTRAS csrc/binding/module.cpp)
target_compile_definitions(_C PRIVATE DITFUSE_VERSION="${PROJECT_VERSION}"
                                      DITFUSE_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}"
                                      DITFUSE_CUDA_ARCHITECTURES="${architectures_text}")
target_link_libraries(_C PRIVATE kernels bindings "${torch_dir}/lib/libtorch_cpu.so"
                                 ${CMAKE_DL_LIBS})
# Keeps the static CUDA runtime private, so it never mixes with the one that PyTorch loads.
target_link_options(_C PRIVATE -Wl,--exclude-libs,ALL)
install(TARGETS _C DESTINATION ditfuse)
