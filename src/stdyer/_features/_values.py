"""Recognising what has already been done to a matrix."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.sparse as sp

from stdyer._input import Matrix, Survey
from stdyer._utils import Array, group_rows

# No logged expression reaches this: log2 of a million is 19.9.
_MAX_LOGGED = 21
# The standard deviation of the logarithm of real units' totals stays below this.
_MAX_DEPTH_SPREAD = 1.5
# Fewer values than this do not show what a section holds.
_MIN_VALUES = 50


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


@dataclass(frozen=True)
class Kinds:
    """The `kinds` of values in a matrix, from the commonest, and which each unit has if there are several."""

    kinds: list[ValueKind]
    codes: Array | None = None

    @property
    def main(self) -> ValueKind:
        """The kind that genes are chosen and scaled on."""
        return self.kinds[0]

    @property
    def all_expression(self) -> bool:
        """Whether every zero means that a gene was not detected."""
        return all(kind.is_expression for kind in self.kinds)

    def of_main(self, values: sp.csr_array, units: Array) -> sp.csr_array:
        """Those of the `values` of `units` that are of the main kind."""
        return values if self.codes is None else values[self.codes[units] == 0]

    def apply(
        self, function: Callable[[sp.csr_array, ValueKind], sp.csr_array], values: sp.csr_array, units: Array | slice
    ) -> sp.csr_array:
        """Call `function` on the `values` of `units`, kind by kind."""
        if self.codes is None:
            return function(values, self.main)
        parts = group_rows(self.codes[units])
        results = [function(values[rows], kind) for rows, kind in zip(parts, self.kinds, strict=False) if len(rows)]
        return sp.vstack(results, format="csr")[np.argsort(np.concatenate(parts))]


def recognise_groups(matrix: Matrix, groups: Array, survey: Survey, rows: Array) -> Kinds:
    """The kind of values in `groups` of units that may have been prepared apart, from a `survey` of `rows`."""
    whole = recognise(matrix, survey)
    if whole.name in ("counts", "representation") or groups.max() == 0:
        return Kinds([whole])
    found = []
    for members in group_rows(groups[rows], groups.max() + 1):
        own = survey.rows[members]
        found.append(recognise(matrix, Survey(own, own.data.min() < 0)) if own.nnz >= _MIN_VALUES else None)
    if whole.name == "scaled":
        # Centred values are negative throughout. A few negatives, as from subtracting a background, prove nothing.
        rest = survey.rows[np.array([kind is not None and kind.name == "scaled" for kind in found])[groups[rows]]]
        if not rest.nnz or (rest.data < 0).mean() < 0.2:
            return Kinds([whole])
    else:
        # Without whole counts behind them, small values could be of either kind, and the sections are judged together.
        found = [kind if kind is not None and (kind.name == "counts" or kind.quantised) else whole for kind in found]
    sizes = Counter[ValueKind]()
    for kind, size in zip(found, np.bincount(groups), strict=True):
        sizes.update({} if kind is None else {kind: size})
    kinds = sorted(sizes, key=lambda kind: (not kind.is_expression, -sizes[kind]))
    codes = np.array([kinds.index(kind) if kind else 0 for kind in found], np.int8)
    return Kinds(kinds, codes[groups] if len(kinds) > 1 else None)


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
