# Sets torch_dir. The stable ABI needs only PyTorch's headers and libtorch_cpu.so, so the package is
# located but never imported.
set(torch_dir "${DITFUSE_TORCH_DIR}")
if(NOT torch_dir)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${torch_dir}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "ditfuse builds against PyTorch 2.10 or later, and found none "
                      "('${torch_dir}'). Install one, or set DITFUSE_TORCH_DIR to its folder.")
endif()
