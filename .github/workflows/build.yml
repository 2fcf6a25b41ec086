# Tests and builds on real machines of each system, and attaches the wheels to a tag's release.
name: Build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # The first of a runner's platforms is its own.
        include:
          - runner: ubuntu-24.04
            platforms: manylinux_2_31_x86_64 manylinux_2_17_x86_64 musllinux_1_2_x86_64
          - runner: ubuntu-24.04-arm
            platforms: manylinux_2_31_aarch64 manylinux_2_17_aarch64 musllinux_1_2_aarch64
          - runner: macos-15
            platforms: macosx_11_0_arm64
          - runner: macos-15-intel
            platforms: macosx_11_0_x86_64
          - runner: windows-2025
            platforms: win_amd64
    env:
      PLATFORMS: ${{ matrix.platforms }}
      UV_SYSTEM_PYTHON: "1"
    steps:
      - name: Keep the line endings of the test data
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Build the wheels
        run: |
          python -m pip install uv
          uv pip install --group wheels
          read -ra platforms <<<"$PLATFORMS"
          python -m building.wheels "${platforms[@]/#/--platform=}"

      - name: Try each front end of this machine's wheel, outside the checkout
        working-directory: ${{ runner.temp }}
        env:
          K3TUI_HOME: ${{ runner.temp }}/home
        run: |
          uv pip install "$GITHUB_WORKSPACE"/dist/*-"${PLATFORMS%% *}".whl
          python "$GITHUB_WORKSPACE/.ci/smoke.py"

      - name: Install from the source, and run the tests
        run: |
          uv pip install --editable '.[test]'
          python -m pytest
          python -m pytest -m slow

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: |
            dist/*.whl
            ${{ matrix.runner == 'ubuntu-24.04' && 'dist/*.tar.gz' || '' }}
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Attach the files to the release, and make that if there is none
        run: |
          gh release view "$GITHUB_REF_NAME" ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md."
          gh release upload "$GITHUB_REF_NAME" dist/* --clobber
