name: GPU

# Not on pull requests, which would run a stranger's code on the runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  gpu:
    # The runner needs an NVIDIA GPU and a CUDA toolkit. Setting the variable says that there is one.
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install ".[test]"
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      # It fails without a usable GPU, where the suite would pass on the CPU alone.
      - run: python -m ditfuse --device cuda
      - run: python -m pytest -n 4 --hypothesis-profile long
      - run: tests/checks/sanitize-cuda
      - run: python -m checks.leaks
        working-directory: tests
      - run: python -m bench --json ops.json
      - run: python -m bench.models --json models.json
      - uses: actions/upload-artifact@v4
        with:
          name: benchmarks
          path: |
            ops.json
            models.json
