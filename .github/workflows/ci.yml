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
      - name: Install Swift 6 if the image lacks it
        if: runner.os == 'Linux'
        shell: bash
        run: |
          if swift --version 2>&1 | grep 'Swift version [6-9]'; then exit 0; fi
          suffix=""
          if [ "$(uname -m)" = aarch64 ]; then suffix=-aarch64; fi
          release=swift-6.3.1-RELEASE
          sudo apt-get update -qq
          sudo apt-get install -qq -y libcurl4-openssl-dev libedit2 libncurses-dev libxml2-dev
          curl -fsSL "https://download.swift.org/${release,,}/ubuntu2404$suffix/$release/$release-ubuntu24.04$suffix.tar.gz" |
            tar -xz -C "$RUNNER_TEMP"
          echo "$RUNNER_TEMP/$release-ubuntu24.04$suffix/usr/bin" >> "$GITHUB_PATH"
      - run: ${{ matrix.command }}
