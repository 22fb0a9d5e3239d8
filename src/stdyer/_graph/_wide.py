"""Means over thousands of units, at a cost that does not grow with their number."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.spatial import KDTree

from stdyer._input import Layout
from stdyer._utils import Array, group_matrix, subsample, thread_map

from ._neighborhood import Graph
from ._windows import window_mean

# Each pass of the kernel (1, 2, 1) adds half a bin squared to the variance, so this many give a width of two bins.
_PASSES = 8


@dataclass(frozen=True)
class WideMean:
    """The `values` in the bins of a grid, the bin of each unit, and the `width` of the Gaussian."""

    values: Array
    bins: Array
    width: float

    def at(self, units: Array) -> Array:
        """In the bins of `units`, an index array of any shape."""
        return self.values.take(self.bins[units], axis=0)

    def around(self, graph: Graph, units: Array) -> Array:
        """At `units`, averaged over their 6 nearest so that the bins do not show."""
        windows = graph.windows(units, 6)
        return window_mean(self.values, np.where(windows >= 0, self.bins[windows], -1))


def unit_spacing(layout: Layout) -> float:
    """The side of the square, or cube, that a unit has to itself. It is measured on a patch of the largest section."""
    points = layout.coords.compress(layout.sections == np.bincount(layout.sections + 1)[1:].argmax(), axis=0)
    if len(points) > 50_000:
        centres = subsample(points, 5, np.random.default_rng(0))
        sample = subsample(points, 20_000, np.random.default_rng(0))
        reach = KDTree(sample).query(centres, [40], p=np.inf)[0]
        axes = np.ascontiguousarray(points.T)
        boxes = [(np.abs(axes - centre[:, None]) <= r).all(axis=0) for centre, r in zip(centres, reach, strict=True)]
        points = points[np.logical_or.reduce(boxes)]
    k, n_axes = min(13, len(points)), int((np.ptp(points, axis=0) > 0).sum())
    reach = np.median(KDTree(points).query(subsample(points, 2000, np.random.default_rng(0)), [k])[0])
    ball = {3: 4 / 3 * np.pi, 2: np.pi}.get(n_axes, 2.0)
    return float(reach * (ball / k) ** (1 / max(n_axes, 1))) or float(np.ptp(layout.coords, axis=0).max())


def _grid_bins(layout: Layout, side: float) -> tuple[Array, Array, Array]:
    """The bin of each unit on a grid that starts anew in each section; the bins' ascending keys; each axis's stride."""
    keys = layout.sections.astype(np.int64)
    strides: list[int] = []
    for axis in layout.coords.T:
        start = pd.Series(axis).groupby(layout.sections).transform("min").to_numpy()
        # The small offset keeps units that lie on a grid themselves off the edges of the bins.
        cells = ((axis - start) / side + 0.01).clip(max=2**17).astype(np.int64)
        size = int(cells.max()) + 2
        keys, strides = keys * size + cells, [stride * size for stride in strides] + [1]
    bins, keys = pd.factorize(keys, sort=True)
    return bins, keys, np.array(strides)


def wide_mean(values: Array, layout: Layout, width: float, counted: Array) -> WideMean:
    """The mean of the `counted` units under a Gaussian of this `width`.

    It spreads only through bins that hold units, and so does not cross gaps in the tissue.
    """
    bins, keys, strides = _grid_bins(layout, width / 2)
    members = group_matrix(bins, len(keys), counted.astype(np.float32))
    sums = np.column_stack([members @ values, members.sum(axis=1)])
    kernels = []
    for stride in strides:
        after = np.searchsorted(keys, keys + stride).clip(max=len(keys) - 1)
        linked = np.flatnonzero(keys[after] == keys + stride)
        step = sp.csr_array((np.full(len(linked), 0.25, np.float32), (linked, after[linked])), (len(keys),) * 2)
        kernels.append(step + step.T + sp.diags_array(np.full(len(keys), 0.5, np.float32)))

    def blur(columns: Array) -> Array:
        for kernel in kernels * _PASSES:
            columns = kernel @ columns
        return columns

    sums = np.hstack(thread_map(blur, np.array_split(sums, 2, axis=1)))
    return WideMean(sums[:, :-1] / sums[:, -1:].clip(1e-20), bins.astype(np.int32), width)
