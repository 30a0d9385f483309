name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # The local cluster's script is written for Debian's packages, and starts daemons as root.
    container:
      image: python:3.11-bookworm
      options: --privileged # the tests make network namespaces
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests run the code of earlier releases
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      # .ci/run installs the tests' S3 server with micromamba.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      # make setup, make lint, make test, and make test-system with SLURM and S3
      - run: .ci/run
