"""Averaging over neighbourhoods, and shaping them."""

import numpy as np
import scipy.sparse as sp

from stdyer._utils import Array


def with_self(units: Array, neighbors: Array) -> Array:
    """Windows: each unit in the first column, followed by its neighbours."""
    return np.column_stack([units.astype(neighbors.dtype), neighbors])


def positions_among(units: Array, n_units: int) -> Array:
    """A look-up from a table's entries to positions in `units`. Other units and empty slots give -1."""
    positions = np.full(n_units + 1, -1, np.int32)
    positions[units] = np.arange(len(units))
    return positions


def reached(windows: Array, n_units: int) -> Array:
    """Which units occur in `windows`."""
    found = np.zeros(n_units + 1, bool)
    found[windows] = True
    return found[:-1]


def window_mean(values: Array, windows: Array) -> Array:
    """The mean of `values` in each window, and zeros for an empty one."""
    filled = windows >= 0
    sizes = np.einsum("ij->i", filled, dtype=np.int32)  # `sum` is slow over short rows.
    weights = np.repeat(1 / sizes.clip(1).astype(np.float32), sizes)
    ends = np.concatenate([[0], np.cumsum(sizes)], dtype=np.int32 if windows.size < 2**31 else np.int64)
    return sp.csr_array((weights, windows[filled], ends), shape=(len(windows), len(values))) @ values


def order_along_layers(coords: Array, units: Array, candidates: Array, contrast: Array, elongation: float) -> Array:
    """Reorder each unit's `candidates` so that the first ones lie along its layer, and not across it.

    `contrast` holds the squared difference in smoothed expression between the unit and each candidate. A quadratic
    form of the offsets is fitted to it, and serves as the local metric. `units` must be ascending.
    """
    filled = candidates >= 0
    offsets = (coords[candidates] - coords[units, None]) * filled[..., None]
    offsets = (offsets / (np.abs(offsets).mean() + 1e-300)).astype(np.float32)
    n_axes = coords.shape[1]
    first, second = np.triu_indices(n_axes)
    terms = offsets[..., first] * offsets[..., second] * np.where(first == second, 1, 2).astype(np.float32)
    normal = (terms.mT @ terms).astype(np.float64)
    normal += (1e-5 * np.trace(normal, axis1=1, axis2=2)[:, None, None] + 1e-9) * np.eye(len(first))
    form = np.linalg.solve(normal, terms.mT @ contrast[..., None])[..., 0]

    # One unit's estimate is noisy, so it is averaged with those of the candidates that have one.
    form = window_mean(form, positions_among(units, len(coords))[with_self(units, candidates)])

    metric = np.zeros((len(units), n_axes, n_axes))
    metric[:, first, second] = metric[:, second, first] = form
    change, axes = np.linalg.eigh(metric)
    change = change.clip(1e-20)
    stretch = (change / change.sum(axis=1, keepdims=True) + 0.03) ** elongation
    lengths = ((offsets @ axes.astype(np.float32)) ** 2 @ stretch[..., None].astype(np.float32))[..., 0]
    return np.take_along_axis(candidates, np.argsort(np.where(filled, lengths, np.inf), axis=1), axis=1)
