# Finds nvcc, chooses the architectures and enables CUDA. Sets architectures_text.

# The machine's own toolkit first, then NVIDIA's compiler wheels, which pyproject.toml asks for.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import sys; print(';'.join(p + '/nvidia/cu13/bin' for p in sys.path if p))"
    OUTPUT_VARIABLE wheel_folders OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_program(nvcc nvcc NO_CACHE HINTS "$ENV{CUDA_HOME}/bin" PATHS /usr/local/cuda/bin ${wheel_folders})
  if(NOT nvcc)
    message(FATAL_ERROR "ditfuse found no nvcc. Install a CUDA toolkit, or NVIDIA's wheels with "
                        "pip install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.*', "
                        "or ask for a CPU-only build with DITFUSE_CPU_ONLY=1.")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
  # nvcc looks for its libraries in lib64, and the wheels have them in lib.
  get_filename_component(wheel_libraries "${nvcc}/../../lib" ABSOLUTE)
  if(EXISTS "${wheel_libraries}/libcudart_static.a")
    set(ENV{LIBRARY_PATH} "${wheel_libraries}:$ENV{LIBRARY_PATH}")
    link_directories("${wheel_libraries}")
  endif()
endif()

# Not cached, so that a build folder that is used again follows the environment.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
  if(NOT wanted)
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE wanted RESULT_VARIABLE failed ERROR_QUIET)
    if(failed OR NOT wanted MATCHES "^[0-9]")
      set(wanted "8.0 9.0+PTX")
    endif()
  endif()
  string(REGEX MATCHALL "[^ ,;\n]+" wanted "${wanted}")
  list(REMOVE_DUPLICATES wanted)
  foreach(entry IN LISTS wanted)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST takes entries like 9.0 or 9.0+PTX, got '${entry}'.")
    elseif(CMAKE_MATCH_3)
      list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    else()
      list(APPEND CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
    endif()
  endforeach()
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(FATAL_ERROR "ditfuse needs nvcc 12.4 or later, got ${CMAKE_CUDA_COMPILER_VERSION} at "
                      "${CMAKE_CUDA_COMPILER}. Set CUDACXX to a newer one.")
endif()
string(REPLACE ";" " " architectures_text "${CMAKE_CUDA_ARCHITECTURES}")
message(STATUS "ditfuse: ${CMAKE_CUDA_COMPILER} for ${architectures_text}")
