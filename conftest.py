"""Test processes run side by side, so each gets one thread."""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")


def pytest_xdist_setupnodes() -> None:
    """Only for workers: a plugin may already have imported numba here, and it refuses a later change."""
    os.environ["NUMBA_NUM_THREADS"] = "1"
