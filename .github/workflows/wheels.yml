name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 330
    strategy:
      fail-fast: false
      matrix:
        # A wheel needs the glibc of the system that built it, so the CPU's are built on an old one.
        include:
          - name: linux-x86-64
            runner: ubuntu-24.04
            container: quay.io/pypa/manylinux_2_28_x86_64
            backend: cpu
            python: python3.11
          - name: linux-arm
            runner: ubuntu-24.04-arm
            container: quay.io/pypa/manylinux_2_28_aarch64
            backend: cpu
            python: python3.11
          - name: macos-arm
            runner: macos-15
            backend: metal
            python: python3
          - name: linux-cuda
            runner: ubuntu-24.04
            container: nvidia/cuda:12.8.1-devel-ubuntu24.04
            packages: g++ git python3-venv
            backend: cuda
            python: python3
            cmake-args: -DGGML_CUDA_NCCL=OFF
          - name: linux-vulkan
            runner: ubuntu-24.04
            container: ubuntu:24.04
            packages: g++ git python3-venv glslc libvulkan-dev spirv-headers mesa-vulkan-drivers
            backend: vulkan
            python: python3
    env:
      CMAKE_ARGS: ${{ matrix.cmake-args }}
      MACOSX_DEPLOYMENT_TARGET: "14.0"
      PYTHON: ${{ matrix.python }}
    steps:
      - if: matrix.packages
        name: Install the build tools
        env:
          DEBIAN_FRONTEND: noninteractive
        run: apt-get update && apt-get install -y ${{ matrix.packages }}
      - if: runner.os == 'macOS'
        uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/checkout@v6
      - run: $PYTHON dev --backend ${{ matrix.backend }} wheel

      # No runner has a real GPU. These let a GPU's wheel load, and run the smoke test on the CPU.
      - if: matrix.backend == 'cuda'
        name: Stand in for NVIDIA's driver
        run: cp /usr/local/cuda/lib64/stubs/libcuda.so /usr/lib/libcuda.so.1
      - if: matrix.backend == 'metal'
        name: Hide the virtual GPU
        run: echo GGML_METAL_DEVICES=0 >>"$GITHUB_ENV"
      - name: Smoke test
        run: |
          $PYTHON -m venv /tmp/smoke
          /tmp/smoke/bin/pip install --only-binary :all: dist/*.whl
          /tmp/smoke/bin/python -P scripts/smoke_test.py
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.name }}
          path: dist/*.whl
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - name: Attach the wheels to a draft release
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --generate-notes dist/*.whl
