"""Positions from the elements of a SpatialData."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData, get_centroids, get_pyramid_levels
from spatialdata.transformations import get_transformation
from xarray import DataArray

from stdyer._utils import Array, blocks, group_rows, subsample

from ._containers import get_column, get_labels

_PIXELS_AT_ONCE = 2**20
# A larger raster is only probed, if the table's own coordinates turn out to fit it.
_MAX_STREAMED_PIXELS = 2**24
_MIN_ANCHORS = 10


@dataclass(frozen=True)
class Placement:
    """The units' coordinates in a coordinate system; or, where `system` is None, in the table's own frame."""

    coords: Array
    system: str | None


def regions_of(table: AnnData) -> pd.Categorical | None:
    """Each row's element, if the table annotates any."""
    key = table.uns.get("spatialdata_attrs", {}).get("region_key")
    return None if key is None else get_labels(table, key, "region_key")


def place_units(sdata: SpatialData, table: AnnData, rows: Array, own: Array | None) -> tuple[Array, list[str | None]]:
    """The positions of `rows`, joined by region and instance id, and the coordinate system of each region.

    `own` holds the table's coordinates for these rows, in any frame. They stand in where an element cannot tell.
    """
    regions = regions_of(table)
    assert regions is not None
    instances = get_column(table, table.uns["spatialdata_attrs"]["instance_key"], "instance_key").to_numpy()[rows]
    coords, systems = np.zeros((len(rows), 3)), []
    n_axes = 2
    for region, members in zip(
        regions.categories, group_rows(regions.codes[rows], len(regions.categories)), strict=True
    ):
        placed = _place_region(sdata, region, instances[members], None if own is None else own[members])
        # A flat element beside a 3D one lies at z = 0.
        coords[members, : placed.coords.shape[1]] = placed.coords
        n_axes = max(n_axes, placed.coords.shape[1])
        systems.append(placed.system)
    return coords[:, :n_axes], systems


def fit_affine(source: Array, target: Array) -> Array | None:
    """The matrix that takes `source`, with a column of ones, to `target`; None if there is no such map."""
    rows = subsample(np.arange(len(source)), 5000, np.random.default_rng(0))
    source, target = source[rows], target[rows]
    if len(rows) < _MIN_ANCHORS or not np.isfinite(source).all():
        return None
    centre = source.mean(axis=0)
    linear = np.linalg.lstsq(source - centre, target - target.mean(axis=0), rcond=None)[0]
    matrix = np.vstack([linear, target.mean(axis=0) - centre @ linear])
    miss = np.linalg.norm(source @ linear + matrix[-1] - target, axis=1)
    # Two kinds of centroid differ by a part of a cell, which is small beside the tissue.
    return matrix if np.quantile(miss, 0.9) <= 0.03 * np.linalg.norm(target.std(axis=0)) else None


def _place_region(sdata: SpatialData, region: str, instances: Array, own: Array | None) -> Placement:
    if len(instances) == 0:
        return Placement(np.empty((0, 2)), None)
    if region not in sdata:
        if own is None:
            raise KeyError(
                f"The table annotates the element {region!r}, which the SpatialData does not hold, and it has no "
                "coordinates of its own. Load that element."
            )
        # Other shapes of the same units, such as their boundaries, still tell where the table's frame lies.
        placements = (_anchored(own, _centroids(shapes, instances), shapes) for shapes in sdata.shapes.values())
        return next(filter(None, placements), Placement(own, None))

    element = sdata[region]
    is_large = region in sdata.labels and _full_size(element).size > _MAX_STREAMED_PIXELS
    if own is not None and is_large and (placed := _anchored(own, _centroids(element, instances, True), element)):
        return placed
    coords = _centroids(element, instances)
    missing = np.isnan(coords).any(axis=1)
    if missing.any():
        placed = None if own is None else _anchored(own, coords, element)
        if placed is None:
            raise ValueError(
                f"{missing.sum()} rows of the table name instances that the element {region!r} lacks or repeats, such "
                f"as {instances[missing][:5].tolist()}, and no coordinates of the table fit the others. Remove them."
            )
        coords[missing] = placed.coords[missing]
    return Placement(coords, _system(element))


def _anchored(own: Array, known: Array, element: Any) -> Placement | None:
    """The table's coordinates, moved onto those that are `known` from `element`."""
    anchors = np.isfinite(known).all(axis=1)
    matrix = fit_affine(own[anchors], known[anchors])
    return None if matrix is None else Placement(own @ matrix[:-1] + matrix[-1], _system(element))


def _system(element: Any) -> str:
    """The system in which an element's positions are read: "global" if it has that, else its first."""
    systems = list(get_transformation(element, get_all=True))
    return "global" if "global" in systems else systems[0]


def _centroids(element: Any, instances: Array, probe: bool = False) -> Array:
    """NaN for the `instances` that `element` does not place."""
    system = _system(element)
    if hasattr(element, "columns"):
        found = get_centroids(element, coordinate_system=system).compute()
        found = found[[axis for axis in "xyz" if axis in found]]
    else:
        found = _label_centroids(_full_size(element), probe)
        axes = tuple(found.columns)
        matrix = get_transformation(element, system).to_affine_matrix(axes, axes)
        found = found @ matrix[:-1, :-1].T + matrix[:-1, -1]
    return found[~found.index.duplicated(keep=False)].reindex(instances).to_numpy(np.float64, copy=True)


def _full_size(raster: Any) -> DataArray:
    return raster if isinstance(raster, DataArray) else get_pyramid_levels(raster, n=0)


def _label_centroids(raster: DataArray, probe: bool) -> pd.DataFrame:
    """Block by block, because spatialdata's own function holds the whole raster, at 37 bytes a pixel.

    A `probe` reads at most 3 blocks along each axis, coarsely, and leaves out the labels that their edges cut.
    """
    pixels, axes = raster.data, [str(axis) for axis in raster.dims]
    starts = [np.cumsum([0, *sizes]) for sizes in pixels.chunks]
    chosen = [sorted({n // 6, n // 2, 5 * n // 6}) if probe else range(n) for n in pixels.numblocks]
    sums = []
    for index in product(*chosen):
        block = pixels.blocks[index].compute(scheduler="synchronous")
        step = int(np.ceil((4 * block.size / _PIXELS_AT_ONCE) ** (1 / block.ndim))) if probe else 1
        block = block[(slice(None, None, step),) * block.ndim]
        cut = [0] + [np.take(block, [0, -1], axis).ravel() for axis in (-1, -2) if probe]
        for rows in blocks(len(block), max(1, _PIXELS_AT_ONCE // block[0].size)):
            where = np.nonzero(block[rows])
            codes, labels = pd.factorize(block[rows][where])
            part = pd.DataFrame({"n": np.bincount(codes)}, labels)
            for axis, name in enumerate(axes):
                first = starts[axis][index[axis]] + (step * rows.start if axis == 0 else 0) + 0.5
                part[name] = step * np.bincount(codes, where[axis]) + first * part["n"]
            sums.append(part[~part.index.isin(np.hstack(cut))])
    totals = pd.concat(sums).groupby(level=0).sum()
    return totals[sorted(axes)].div(totals["n"], axis=0)
