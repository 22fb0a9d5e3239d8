"""How long a unit of the coordinates is."""

from dataclasses import dataclass
from functools import cache
from numbers import Real

import numpy as np
from anndata import AnnData

from stdyer._utils import Array, kd_tree, subsample

from ._containers import get_column
from ._coordinates import DEFAULT_KEY, read_coordinates
from ._images import find_library
from ._layout import Layout

SCALE_KEY = "microns_per_unit"
# Between the centres of Visium's spots. Their stored diameter has meant 55 µm in some releases, and 65 in others.
_VISIUM_PITCH = 100.0


@dataclass(frozen=True)
class Scale:
    """For each section, the `factors` that turn coordinates into `unit`."""

    factors: Array
    unit: str


def read_scale(table: AnnData, layout: Layout, microns_per_unit: float | None) -> Scale:
    """In µm if the argument or the data tells the scale of every section, and otherwise in the coordinates' units."""
    sections = layout.rows()
    if microns_per_unit is not None:
        if not isinstance(microns_per_unit, Real) or not 0 < microns_per_unit < np.inf:
            raise ValueError(f"`microns_per_unit` must be a positive number, but is {microns_per_unit!r}.")
        return Scale(np.full(len(sections), float(microns_per_unit)), "µm")
    factors = np.full(len(sections), np.nan)
    for section, rows in enumerate(sections if DEFAULT_KEY in table.obsm else []):
        own = read_coordinates(table, DEFAULT_KEY, rows)[:, :2]
        sample = subsample(np.arange(len(rows)), 500, np.random.default_rng(0))
        factors[section] = _own_scale(table, layout, section, rows, own, sample)
        if np.isnan(factors[section]):
            break
        factors[section] *= _stretch(own[sample], layout.coords[rows[sample], :2])
    return Scale(factors, "µm") if np.isfinite(factors).all() else Scale(np.ones(len(sections)), "coordinate units")


def _own_scale(table: AnnData, layout: Layout, section: int, rows: Array, points: Array, sample: Array) -> float:
    """That of `obsm["spatial"]`, or NaN. A vendor's marks count only where the positions bear them out."""

    def column(name: str) -> Array:
        return np.asarray(get_column(table, name, "obs").iloc[rows[sample]], float)

    @cache
    def pitch() -> float:
        return float(np.median(kd_tree(points).query(points[sample], [2])[0]))

    columns, factors = set(table.obs.columns), find_library(table, layout, section, rows).get("scalefactors", {})
    if SCALE_KEY in columns:
        return float(np.median(column(SCALE_KEY)))
    if "microns_per_pixel" in factors:
        return float(factors["microns_per_pixel"])
    if {"array_row", "array_col"} <= columns and not ((column("array_row") + column("array_col")) % 2).any():
        return _VISIUM_PITCH / pitch()
    if (diameter := factors.get("spot_diameter_fullres")) and 1.4 * diameter < pitch() < 2 * diameter:
        return _VISIUM_PITCH / pitch()
    if {"cell_area", "control_probe_counts"} <= columns and 0.4 < pitch() / np.median(column("cell_area")) ** 0.5 < 2.5:
        return 1.0  # Xenium
    if {"min_x", "max_x", "volume"} <= columns:  # MERSCOPE
        return (
            1.0
            if np.mean((column("min_x") <= points[sample, 0]) & (points[sample, 0] <= column("max_x"))) > 0.9
            else np.nan
        )
    return np.nan


def _stretch(own: Array, used: Array) -> float:
    """How much longer distances are in `own` than in the coordinates `used`; NaN if that is not one number."""
    first, second = (np.linalg.norm(np.diff(points, axis=0), axis=1) for points in (own, used))
    ratio = first.sum() / second.sum() if second.any() else np.nan
    return ratio if np.abs(first - ratio * second).sum() < 0.02 * first.sum() else np.nan
