"""Small helpers for arrays, threads and checks."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

import numpy as np
import psutil
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.spatial import KDTree
from threadpoolctl import ThreadpoolController

from stdyer._limits import available_under_limits

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | np.random.Generator | None

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Each thread holds a chunk of data, so their number bounds the memory.
_MAX_THREADS = 8
_n_threads = ContextVar("n_threads", default=0)


@dataclass(frozen=True)
class Config:
    """The constants of one stage. A fitted stage that holds its config is stored with it."""


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def own_threads() -> Iterator[int]:
    """Leave BLAS one thread, and its cores to `thread_map`. Its idle threads would keep them busy."""
    blas = _blas()
    n_threads = _n_threads.get() or max((pool["num_threads"] for pool in blas.info()), default=_MAX_THREADS)
    token = _n_threads.set(n_threads)
    try:
        with blas.limit(limits=1):
            yield min(n_threads, _MAX_THREADS)
    finally:
        _n_threads.reset(token)


def thread_map(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Apply `function` in threads, on as many cores as BLAS would use."""
    with own_threads() as n_threads, ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(function, items))


def blocks(n: int, size: int = 2**16) -> list[slice]:
    """Consecutive slices of at most `size` that cover `range(n)`."""
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]


def slice_rows(values: sp.csr_array, rows: slice) -> sp.csr_array:
    """`values[rows]`, at the speed of a copy. scipy's slicing looks at every column index twice."""
    ends = values.indptr[rows.start : rows.stop + 1]
    own = slice(ends[0], ends[-1])
    return sp.csr_array((values.data[own], values.indices[own], ends - ends[0]), (len(ends) - 1, values.shape[1]))


def put_rows(table: Array, rows: Array, values: Array) -> None:
    """`table[rows] = values`, several times faster: numpy moves each row as one item."""
    row = np.dtype((np.void, table.strides[0]))
    table.view(row).put(rows, np.ascontiguousarray(values, table.dtype).view(row))


def kd_tree(points: Array) -> KDTree:
    """With scipy's defaults, it takes twice as long to build, and four times as long to search from far away."""
    return KDTree(points, leafsize=32, compact_nodes=False, balanced_tree=False)


def subsample(items: Array, size: int | None, rng: np.random.Generator) -> Array:
    """At most `size` of `items`, in their original order."""
    if size is None or len(items) <= size:
        return items
    return items[np.sort(rng.choice(len(items), size, replace=False))]


def group_rows(codes: Array, n_groups: int = 0) -> list[Array]:
    """The ascending rows that hold each code from 0 upwards."""
    ends = np.cumsum(np.bincount(codes, minlength=n_groups))
    return np.split(np.argsort(codes, kind="stable"), ends[:-1])


def group_matrix(codes: Array, n_groups: int, weights: Array | float = 1.0) -> sp.csc_array:
    """Groups by rows: multiplying by it gives each group's weighted sum."""
    weights = np.full(len(codes), weights, np.float32) if np.isscalar(weights) else weights
    return sp.csc_array((weights, codes, np.arange(len(codes) + 1)), (n_groups, len(codes)))


def group_means(values: Array | sp.csr_array, codes: Array, n_groups: int) -> Array:
    """The mean row of each group, and zeros for an empty one."""
    sizes = np.bincount(codes, minlength=n_groups)
    members = group_matrix(codes, n_groups, 1 / sizes[codes])
    return (members.tocsr() @ values).toarray() if sp.issparse(values) else members @ values


def cross_count(first: Array, second: Array, shape: tuple[int, int]) -> Array:
    """How often each pair of codes occurs. Pairs with a missing code, -1, are left out."""
    known = (first >= 0) & (second >= 0)
    pairs = np.ravel_multi_index((first[known], second[known]), shape)
    return np.bincount(pairs, minlength=np.prod(shape, dtype=int)).reshape(shape)


def varying(codes: Array, groups: Array) -> Array:
    """The groups within which the `codes` differ."""
    counts = cross_count(groups, codes, (int(groups.max()) + 1, int(codes.max()) + 1))
    return np.flatnonzero((counts > 0).sum(axis=1) > 1)


def check_count(name: str, value: object, low: int, high: float = np.inf) -> None:
    """Refuse anything but a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == np.inf else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be a whole number {bounds}, but is {value!r}.")


def check_memory(n_bytes: float, task: str) -> None:
    """Refuse work that cannot fit."""
    available = min(psutil.virtual_memory().available, available_under_limits())
    if n_bytes > available:
        raise MemoryError(
            f"{task} needs about {n_bytes / 1e9:.1f} GB, but {available / 1e9:.1f} GB are free. Fit on some of the "
            "sections and label the others with `stdyer.tl.transfer_domains`."
        )
