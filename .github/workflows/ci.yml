name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # .ci/run installs Debian packages, and Holoscan needs this release's Python 3.11.
    container: debian:bookworm
    timeout-minutes: 60
    steps:
      - name: Install the tools that the later steps need
        run: apt-get update -qq && apt-get install -y -qq bzip2 ca-certificates curl git make
      - uses: actions/checkout@v5
      - name: Read the Python version
        run: echo "PYTHON_VERSION=$(cat .python-version)" >> "$GITHUB_ENV"
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: ci
          create-args: python=${{ env.PYTHON_VERSION }} --channel conda-forge
      - name: Run .ci/run
        shell: bash -el {0}
        run: bash .ci/run
