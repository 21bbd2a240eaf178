name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
        cuda: ["12.8", "13.0"]
    steps:
      - uses: actions/checkout@v4
      # Room for the CUDA image, and for PyTorch twice.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache/CodeQL
      # A local version keeps the two builds' file names apart.
      - name: Mark the version with the CUDA release
        run: sed -i "s/^version = \"\(.*\)\"/version = \"\1+cu${CUDA/./}\"/" pyproject.toml
        env:
          CUDA: ${{ matrix.cuda }}
      - uses: pypa/cibuildwheel@v3.4
        env:
          CIBW_BUILD: ${{ matrix.python }}-manylinux_x86_64
          CIBW_MANYLINUX_X86_64_IMAGE: pytorch/manylinux2_28-builder:cuda${{ matrix.cuda }}
      - name: Hold the wheel to 50 MB
        run: test "$(stat --format %s wheelhouse/*.whl)" -le 50000000
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.python }}-cuda${{ matrix.cuda }}
          path: wheelhouse/*.whl

  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  publish:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [wheels, sdist]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
