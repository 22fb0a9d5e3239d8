"""Summing bins that are smaller than cells."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.spatial import KDTree

from stdyer._utils import Array, group_matrix, group_means, subsample

from ._matrix import Matrix
from ._tissue import Tissue

_MIN_POOLED_UNITS = 1000


def pool_bins(tissue: Tissue, min_counts: float) -> Tissue:
    """Squares of bins as units, each with about `min_counts`, if the counts lie on a square grid and are fewer.

    Single bins are so noisy that genes cannot be chosen, nor a logarithm taken, without losing most of the signal.
    """
    layout, matrix = tissue.layout, tissue.matrix
    if (
        not min_counts
        or tissue.n_units < 4 * _MIN_POOLED_UNITS
        or matrix.genes is None
        or tissue.user_graph is not None
    ):
        return tissue
    sections = layout.rows()
    if layout.coords.shape[1] > 2 or _lattice(layout.coords[max(sections, key=len)]) is None:
        return tissue
    values = matrix.rows(subsample(np.arange(tissue.n_units), 2000, np.random.default_rng(0)))
    if not values.nnz or (values.data != np.rint(values.data)).any() or values.data.min() < 0:
        return tissue
    depth = values.sum(dtype=np.float64) / values.shape[0]
    side = int(min(np.sqrt(min_counts / depth) + 0.5, np.sqrt(tissue.n_units / _MIN_POOLED_UNITS)))
    if side < 2:
        return tissue

    squares = np.zeros((tissue.n_units, 2), np.int64)
    for rows in sections:
        points = layout.coords[rows]
        basis = _lattice(points)
        steps = None if basis is None else np.rint((points - points[0]) @ np.linalg.inv(basis)).astype(np.int64)
        squares[rows] = np.arange(len(rows))[:, None] if steps is None else (steps - steps.min(axis=0)) // side
    keys = [layout.sections, tissue.batches, *squares.T]
    units = pd.factorize(np.ravel_multi_index(keys, [key.max() + 1 for key in keys]))[0]
    n_units = units.max() + 1

    def summed(rows: slice, chunk: sp.csr_array) -> tuple[Array, sp.csr_array]:
        codes, present = pd.factorize(units[rows])
        return present, group_matrix(codes, len(present)).tocsr() @ chunk

    present, sums = zip(*matrix.map_chunks(summed), strict=True)
    counts = group_matrix(np.concatenate(present), n_units).tocsr() @ sp.vstack(sums, format="csr")
    first = np.unique(units, return_index=True)[1]
    return replace(
        tissue,
        matrix=Matrix(counts, matrix.origin, matrix.genes),
        layout=replace(layout.select(first), coords=group_means(layout.coords, units, n_units)),
        batches=tissue.batches[first],
        pools=units,
    )


def _lattice(points: Array) -> Array | None:
    """The two steps of the square grid on which `points` lie, at any angle; None if they do not."""
    if len(points) < 100:
        return None
    # A patch is enough, and cheap. Many places of the grid may be empty.
    reach = np.maximum(*(np.abs(axis - axis[len(axis) // 2]) for axis in points.T))
    patch = points[np.argpartition(reach, min(3000, len(points) - 1))[:3000]]
    distances, near = KDTree(patch).query(patch, 5)
    pitch = np.quantile(distances[:, 1], 0.25)
    steps = (patch[near[:, 1:]] - patch[:, None])[np.abs(distances[:, 1:] - pitch) < 0.1 * pitch] @ [1, 1j]
    # The four directions of a square grid coincide when their angles are multiplied by four.
    if pitch == 0 or len(steps) < len(patch) / 4 or abs(fourfold := ((steps / np.abs(steps)) ** 4).mean()) < 0.9:
        return None
    step = np.abs(steps).mean() * np.exp(0.25j * np.angle(fourfold))
    return np.array([[step.real, step.imag], [-step.imag, step.real]])
