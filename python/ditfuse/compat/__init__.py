"""Other libraries' interfaces, served by ditfuse's kernels."""
