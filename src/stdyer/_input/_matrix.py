"""One way to stream a matrix, whether it is sparse, dense, backed or lazy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata.abc import CSCDataset

from stdyer._utils import Array, blocks, thread_map

_Result = TypeVar("_Result")

_CHUNK_ENTRIES = 2**23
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

    def map_chunks(self, function: Callable[[slice, sp.csr_array], _Result]) -> list[_Result]:
        """Call `function(rows, values)` on each chunk. It must not change the values."""
        size = max(_MIN_CHUNK_ROWS, _CHUNK_ENTRIES // self.shape[1])
        if isinstance(self._values, da.Array):
            stored = self._values.chunksize[0]
            size = stored * max(1, size // stored)
        return thread_map(lambda rows: function(rows, self._read(rows)), blocks(self.shape[0], size))

    def survey(self, wanted: Array) -> Survey:
        """Check every value, and collect the ascending rows `wanted`."""

        def visit(rows: slice, chunk: sp.csr_array) -> tuple[sp.csr_array, int, float, float]:
            first, last = np.searchsorted(wanted, [rows.start, rows.stop])
            low, high = chunk.data.min(initial=0), chunk.data.max(initial=0)
            n_bad = 0 if np.isfinite([low, high]).all() else int((~np.isfinite(chunk.data)).sum())
            return chunk[wanted[first:last] - rows.start], n_bad, low, high

        parts, n_bad, low, high = zip(*self.map_chunks(visit), strict=True)
        if sum(n_bad):
            raise ValueError(f"{self.origin} holds {sum(n_bad)} NaN or infinite values. Replace or remove them.")
        if min(low) == max(high) == 0:
            raise ValueError(f"All {self.shape[0] * self.shape[1]} values of {self.origin} are zero.")
        rows = sp.vstack(parts, format="csr")
        rows.sum_duplicates()
        rows.eliminate_zeros()
        return Survey(rows, min(low) < 0)

    def _read(self, rows: slice) -> sp.csr_array:
        chunk = self._values[rows]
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
