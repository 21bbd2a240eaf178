# Enables CUDA with the nvcc and the architectures of choose_nvcc.py. Sets architectures_text.

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/choose_nvcc.py"
          "--compiler=${CMAKE_CUDA_COMPILER}" "--architectures=${CMAKE_CUDA_ARCHITECTURES}"
  OUTPUT_VARIABLE choice ERROR_VARIABLE reason RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${reason}")
endif()
foreach(key compiler version architectures candidates warning)
  string(JSON nvcc_${key} GET "${choice}" ${key})
endforeach()
string(REPLACE ";" " " architectures_text "${nvcc_architectures}")
list(GET nvcc_compiler 0 nvcc)
message(STATUS "ditfuse: ${nvcc} for ${architectures_text}, chosen from\n${nvcc_candidates}")
if(nvcc_warning)
  message(WARNING "${nvcc_warning}")
endif()

# The choice stays out of the cache, where it would look like the user's when the folder is reused.
set(CMAKE_CUDA_COMPILER "${nvcc_compiler}")
set(CMAKE_CUDA_ARCHITECTURES "${nvcc_architectures}")
unset(ENV{CUDAARCHS})

# CMake keeps the first compiler that it examined for as long as its record of it exists.
if(NOT "${nvcc_compiler} ${nvcc_version}" STREQUAL "${DITFUSE_LAST_NVCC}")
  file(REMOVE "${CMAKE_BINARY_DIR}/CMakeFiles/${CMAKE_VERSION}/CMakeCUDACompiler.cmake")
  set(DITFUSE_LAST_NVCC "${nvcc_compiler} ${nvcc_version}" CACHE INTERNAL "")
endif()

# nvcc looks for its libraries in lib64, and the wheels have them in lib.
get_filename_component(wheel_libraries "${nvcc}/../../lib" ABSOLUTE)
if(EXISTS "${wheel_libraries}/libcudart_static.a")
  set(ENV{LIBRARY_PATH} "${wheel_libraries}:$ENV{LIBRARY_PATH}")
  link_directories("${wheel_libraries}")
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
