"""The user's own expression, without the batch correction, as scanpy shows it."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from stdyer._input import Layout, Matrix, Survey, get_column, get_labels, read_matrix, read_raw, spread
from stdyer._utils import Array, subsample

from ._genes import normalise
from ._values import Kinds, ValueKind, recognise_groups, row_totals

_SAMPLE_SIZE = 20_000


def holds_expression(matrix: Matrix) -> bool:
    """Whether `matrix` holds counts or what can be traced back to them, and not scaled values."""
    rows = matrix.rows(subsample(np.arange(matrix.shape[0]), 500, np.random.default_rng(0)))
    # Among sections that were prepared apart, one that was not scaled is enough.
    unscaled = np.flatnonzero((rows < 0).sum(axis=1) == 0)
    return rows[unscaled].nnz > 0 and len(unscaled) > 0.05 * rows.shape[0]


@dataclass(frozen=True)
class Expression:
    """`log1p` of the values, normalised to their median `total`. Scaled values stay as they are."""

    matrix: Matrix
    kinds: Kinds
    total: float

    @classmethod
    def of(cls, matrix: Matrix, groups: Array) -> "Expression":
        """The expression in `matrix`, whose `groups` of units may have been prepared apart."""
        units = subsample(np.arange(matrix.shape[0]), _SAMPLE_SIZE, np.random.default_rng(0))
        rows = matrix.rows(units)
        kinds = recognise_groups(matrix, groups, Survey(rows, rows.data.min(initial=0) < 0), units)
        rows = kinds.of_main(rows, units)
        return cls(matrix, kinds, float(np.median(row_totals(rows, kinds.main.unlog(rows.data)))))

    def _read(self, units: slice, chunk: sp.csr_array, columns: Array) -> sp.csr_array:
        def logged(values: sp.csr_array, kind: ValueKind) -> sp.csr_array:
            if not kind.is_expression:
                # Scaled sections have no place on the scale of the others.
                return values[:, columns] * (not self.kinds.main.is_expression)
            if not values.data.all():
                values = values.copy()
                values.eliminate_zeros()
            return normalise(values, kind, self.total)[:, columns]

        return self.kinds.apply(logged, chunk, units)

    def values(self, columns: Array) -> sp.csr_array:
        """Units by these genes."""
        return sp.vstack(self.matrix.map_chunks(partial(self._read, columns=columns)), format="csr")

    def sums(self, columns: Array, groups: Array, n_groups: int) -> tuple[Array, Array, Array]:
        """For each group: its units, and for each of these genes their sum and how many express it.

        Units in group -1 are left out.
        """
        if self.kinds.codes is not None:
            groups = np.where(np.array([kind.is_expression for kind in self.kinds.kinds])[self.kinds.codes], groups, -1)

        def visit(units: slice, chunk: sp.csr_array) -> Array:
            values, codes = self._read(units, chunk, columns), groups[units] + 1
            cells = np.repeat(codes.astype(np.int64) * len(columns), np.diff(values.indptr)) + values.indices
            sums = [np.bincount(cells, own, (n_groups + 1) * len(columns)) for own in (values.data, values.data > 0)]
            return np.reshape(sums, (2, n_groups + 1, len(columns)))[:, 1:]

        totals, detected = sum(self.matrix.map_chunks(visit), np.zeros((2, 1, 1)))
        return np.bincount(groups + 1, minlength=n_groups + 1)[1:], totals, detected


def read_feature(table: AnnData, name: str, layer: str | None, layout: Layout, argument: str) -> Array | pd.Categorical:
    """A column of `obs`, or else the normalised and logged expression of a gene, for every row."""
    if name in table.obs.columns:
        column = get_column(table, name, argument)
        is_number = pd.api.types.is_numeric_dtype(column)
        return column.to_numpy(float, na_value=np.nan) if is_number else get_labels(table, name)
    in_raw = name not in table.var_names and table.raw is not None and name in table.raw.var_names
    if name not in table.var_names and not in_raw:
        raise KeyError(f"`{argument}={name!r}` is neither a gene nor in `obs`, which holds {list(table.obs.columns)}.")
    matrix, rows = read_raw(table) if in_raw else read_matrix(table, layer, None), np.flatnonzero(layout.sections >= 0)
    values = Expression.of(matrix.select(rows), layout.sections[rows]).values(np.flatnonzero(matrix.genes == name)[:1])
    return spread(values.toarray().ravel(), rows, table.n_obs, np.nan)
