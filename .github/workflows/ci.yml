name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for two CUDA builds of torch, of 6 GB each
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install nvcc
        run: |
          .ci/install-nvcc "$RUNNER_TEMP/cuda"
          echo "$RUNNER_TEMP/cuda/bin" >> "$GITHUB_PATH"
      - run: .ci/run

  # The settings are in pyproject.toml, under tool.cibuildwheel.
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
    steps:
      - uses: actions/checkout@v6
      - name: Make room for the image and a CUDA build of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pipx run cibuildwheel==4.4.0 --output-dir dist --only ${{ matrix.python }}-manylinux_x86_64
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
