name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          # On a Mac the tests run the Metal kernels on the GPU; on Linux, under the emulator.
          - { runner: macos-15, command: make test }
          - { runner: ubuntu-24.04, command: .ci/run }
          - { runner: ubuntu-24.04-arm, command: .ci/run }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/mlxq
            ~/.cache/mlxq-metal-emulator
          key: kernels-${{ matrix.runner }}-${{ hashFiles('cpu/*', 'metal/*', 'tests/metal_emulator/*') }}
          restore-keys: kernels-${{ matrix.runner }}-
      - run: ${{ matrix.command }}
