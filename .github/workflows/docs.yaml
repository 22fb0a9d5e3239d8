name: Docs

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  docs:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install torch --no-deps --index-url https://download.pytorch.org/whl/cpu
      - run: pip install ".[doc]"
      - run: python tutorials/execute.py
        env:
          STDYER_TUTORIAL_CELLS: 30000
      - run: sphinx-build -W docs docs/_build
      - uses: actions/upload-artifact@v4
        with:
          name: docs
          path: docs/_build
