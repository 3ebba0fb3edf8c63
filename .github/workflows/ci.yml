name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      matrix:
        python: ["3.10", "3.13"]
    env:
      EXTRAS: all
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the test of `upgrade` starts from an earlier release
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make lint
      - run: make test
      - run: make test-slow
