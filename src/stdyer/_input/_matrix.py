"""One way to stream a matrix, whether it is sparse, dense, backed or lazy."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata.abc import CSCDataset

from stdyer._log import warn
from stdyer._utils import Array, blocks, slice_rows, thread_map

_Result = TypeVar("_Result")

_CHUNK_ENTRIES = 2**21
_MIN_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Survey:
    """Some rows of a matrix, and whether any value of the whole is negative."""

    rows: sp.csr_array
    has_negatives: bool


class Matrix:
    """A units-by-genes matrix that is read in chunks of rows."""

    def __init__(self, values: Any, origin: str, genes: Array | None, log_base: float | None = None) -> None:
        if isinstance(values, pd.DataFrame):
            values = values.to_numpy()
        if values is None or len(values.shape) != 2 or values.shape[1] == 0:
            raise ValueError(f"{origin} holds no values. Name the expression with `layer` or `use_rep`.")
        if np.dtype(values.dtype).kind not in "biuf":
            raise ValueError(f"{origin} must hold numbers, but has the type {values.dtype}.")
        # Column-major storage cannot be read by rows.
        if isinstance(values, CSCDataset):
            values = values.to_memory()
        self._values = values.tocsr() if sp.issparse(values) else values
        self.origin = origin
        self.genes = genes
        self.log_base = log_base
        self.shape: tuple[int, int] = values.shape
        self.categories: Array | None = None
        self._kept: Array | None = None

    @classmethod
    def of_categories(cls, labels: pd.Categorical, origin: str) -> "Matrix":
        """A column for each category, with a 1 for its units. A missing label has none."""
        known = np.flatnonzero(labels.codes >= 0)
        shape = len(labels), len(labels.categories)
        matrix = cls(sp.csr_array((np.ones(len(known), np.float32), (known, labels.codes[known])), shape), origin, None)
        matrix.categories = np.array(labels.categories, dtype=str)
        return matrix

    def with_categories(self, names: Array) -> "Matrix":
        """If the columns are categories: those of a model instead. One that does not occur is simply empty."""
        if self.categories is None:
            return self
        found = pd.Index(names).get_indexer(self.categories)
        if unknown := self.categories[found < 0].tolist():
            if len(unknown) == len(found):
                raise ValueError(f"{self.origin} has none of the model's categories, such as {names[:5].tolist()}.")
            warn(f"The model does not know the categories {unknown} of {self.origin}, so they count as missing.")
        known = np.flatnonzero(found >= 0)
        moved = sp.csr_array((np.ones(len(known), np.float32), (known, found[known])), (len(found), len(names)))
        matrix = copy(self)
        matrix._values, matrix.categories, matrix.shape = self._values @ moved, names, (self.shape[0], len(names))
        return matrix

    def select(self, rows: Array) -> "Matrix":
        """A matrix of these ascending rows, which reads from the same storage."""
        selected = copy(self)
        selected._kept, selected.shape = rows if self._kept is None else self._kept[rows], (len(rows), self.shape[1])
        return selected

    def rows(self, wanted: Array) -> sp.csr_array:
        """The ascending rows `wanted`. In memory, they are read without a pass over the others."""
        if isinstance(self._values, np.ndarray) or sp.issparse(self._values):
            return _tidy(self._read(wanted if self._kept is None else self._kept[wanted]))
        return _tidy(sp.vstack(self.map_chunks(lambda rows, chunk: chunk[_within(wanted, rows)]), format="csr"))

    def map_chunks(self, function: Callable[[slice, sp.csr_array], _Result]) -> list[_Result]:
        """Call `function(rows, values)` on each chunk. It must not change the values."""
        size = max(_MIN_CHUNK_ROWS, _CHUNK_ENTRIES // self.shape[1])
        if isinstance(self._values, da.Array):
            size = self._values.chunksize[0] * max(1, size // self._values.chunksize[0])

        def visit(rows: slice) -> _Result:
            if self._kept is None:
                return function(rows, self._read(rows))
            kept = _within(self._kept, rows)
            first = int(np.searchsorted(self._kept, rows.start))
            return function(slice(first, first + len(kept)), self._read(rows)[kept])

        stored = blocks(self._values.shape[0], size)
        return thread_map(visit, [rows for rows in stored if self._kept is None or len(_within(self._kept, rows))])

    def survey(self, wanted: Array) -> Survey:
        """Check every value, and collect the ascending rows `wanted`."""
        is_sparse = sp.issparse(self._values)  # Its rows can be taken in one copy.

        def visit(rows: slice, chunk: sp.csr_array) -> tuple[sp.csr_array | None, int, float, float]:
            low, high = chunk.data.min(initial=0), chunk.data.max(initial=0)
            n_bad = 0 if np.isfinite([low, high]).all() else int((~np.isfinite(chunk.data)).sum())
            return None if is_sparse else chunk[_within(wanted, rows)], n_bad, low, high

        parts, n_bad, low, high = zip(*self.map_chunks(visit), strict=True)
        if sum(n_bad):
            raise ValueError(f"{self.origin} holds {sum(n_bad)} NaN or infinite values. Replace or remove them.")
        if min(low) == max(high) == 0:
            raise ValueError(f"All {self.shape[0] * self.shape[1]} values of {self.origin} are zero.")
        return Survey(self.rows(wanted) if is_sparse else _tidy(sp.vstack(parts, format="csr")), min(low) < 0)

    def _read(self, rows: slice | Array) -> sp.csr_array:
        is_plain = sp.issparse(self._values) and isinstance(rows, slice)
        chunk = slice_rows(self._values, rows) if is_plain else self._values[rows]  # type: ignore[arg-type]
        if isinstance(chunk, da.Array):
            chunk = chunk.compute(scheduler="synchronous")
        with np.errstate(over="ignore"):  # Values past float32 turn infinite, and `survey` reports them.
            if not sp.issparse(chunk):
                return sp.csr_array(np.asarray(chunk, dtype=np.float32))
            chunk = chunk.tocsr()
            chunk = sp.csr_array((chunk.data.astype(np.float32, copy=False), chunk.indices, chunk.indptr), chunk.shape)
        if not chunk.has_canonical_format:
            chunk = chunk.copy()
            chunk.sum_duplicates()
        return chunk


def _within(wanted: Array, rows: slice) -> Array:
    """Where the ascending `wanted` stand in a chunk."""
    return wanted[slice(*np.searchsorted(wanted, [rows.start, rows.stop]))] - rows.start


def _tidy(rows: sp.csr_array) -> sp.csr_array:
    rows.eliminate_zeros()
    return rows
