name: CI

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    # .ci/run installs Debian's packages as root. Ubuntu's Chromium is a snap.
    container: python:3.11-bookworm
    timeout-minutes: 90
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu  # torch without CUDA
    steps:
      - uses: actions/checkout@v6
      - name: Let git read a checkout that another user owns
        run: git config --global --add safe.directory '*'
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/huggingface
            ~/.cache/paceline
          key: ci-${{ hashFiles('CMakeLists.txt', 'kernels/**', 'libllama/**') }}
          restore-keys: ci-
      - run: .ci/run
