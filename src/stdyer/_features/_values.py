"""Recognising what has already been done to a matrix."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.sparse as sp

from stdyer._input import Matrix, Survey
from stdyer._utils import Array

# No logged expression reaches this: log2 of a million is 19.9.
_MAX_LOGGED = 21
# The standard deviation of the logarithm of real units' totals stays below this.
_MAX_DEPTH_SPREAD = 1.5


@dataclass(frozen=True)
class ValueKind:
    """The state of a matrix. `quantised` says that each row is a multiple of whole counts."""

    name: Literal["counts", "normalized", "logged", "scaled", "representation"]
    log_base: float = np.e
    quantised: bool = False

    @property
    def is_expression(self) -> bool:
        """Whether the values can be normalised, and a zero means that a gene was not detected."""
        return self.name in ("counts", "normalized", "logged")

    def unlog(self, values: Array) -> Array:
        """The values on the scale of counts."""
        return np.expm1(values * np.float32(np.log(self.log_base))) if self.name == "logged" else values


def recognise(matrix: Matrix, survey: Survey) -> ValueKind:
    """Tell counts from normalised, logged and scaled values."""
    if matrix.genes is None:
        return ValueKind("representation")
    if survey.has_negatives:
        return ValueKind("scaled")
    if (survey.rows.data == np.rint(survey.rows.data)).all():
        return ValueKind("counts")
    rows = survey.rows[:: max(1, survey.rows.shape[0] // 500)]
    may_be_logged = survey.rows.data.max() < _MAX_LOGGED
    candidates = [ValueKind("normalized", quantised=True)]
    if may_be_logged:
        candidates += [ValueKind("logged", base, quantised=True) for base in (matrix.log_base or np.e, 2, 10)]
    shares = [_whole_multiples(rows, kind.unlog(rows.data)) for kind in candidates]
    if max(shares) > 0.5:
        return candidates[int(np.argmax(shares))]
    totals = row_totals(rows, rows.data)
    if not may_be_logged or totals.std() <= 0.01 * totals.mean():
        return ValueKind("normalized")
    # Corrected counts can be small too, but undoing a logarithm that was never taken gives absurd totals.
    logged = ValueKind("logged", matrix.log_base or np.e)
    spread = np.log(row_totals(rows, logged.unlog(rows.data))).std()
    return logged if spread < _MAX_DEPTH_SPREAD else ValueKind("normalized")


def row_totals(rows: sp.csr_array, values: Array) -> Array:
    """The sum of `values` in each row that has any."""
    return np.add.reduceat(values, rows.indptr[:-1][np.diff(rows.indptr) > 0], dtype=np.float64)


def smallest_per_row(rows: sp.csr_array, values: Array) -> Array:
    """The smallest of `values` in each row that has any, which mostly stands for one count."""
    return np.minimum.reduceat(values, rows.indptr[:-1][np.diff(rows.indptr) > 0])


def _whole_multiples(rows: sp.csr_array, values: Array) -> float:
    """The share of values that are whole multiples of their row's smallest."""
    sizes = np.diff(rows.indptr)
    ratios = values / np.repeat(smallest_per_row(rows, values), sizes[sizes > 0])
    ratios = ratios[(ratios > 1.05) & (ratios < 20)]
    return float((np.abs(ratios - np.rint(ratios)) < 0.04).mean()) if len(ratios) else 0.0
