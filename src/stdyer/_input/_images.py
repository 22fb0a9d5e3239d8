"""The histology images under a section."""

import math
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData, get_pyramid_levels
from spatialdata.transformations import get_transformation
from xarray import DataArray

from stdyer._utils import Array, group_rows, subsample

from ._containers import Data, get_column
from ._coordinates import DEFAULT_KEY
from ._elements import regions_of
from ._layout import Layout

_MAX_PIXELS = 2500


@dataclass(frozen=True)
class Image:
    """Pixels as matplotlib draws them, and the affine matrix from their positions to the units' coordinates."""

    pixels: Array
    to_coords: Array


def find_images(data: Data, table: AnnData, layout: Layout, section: int) -> list[Image]:
    """The images of a section's SpatialData elements, or its one in a Visium-style `uns["spatial"]`."""
    rows = np.flatnonzero(layout.sections == section)
    if layout.systems is not None:
        system = layout.systems[section]
        return [] if system is None else _element_images(data, table, layout, rows, system)
    # An image is in the frame of the original coordinates, and not of aligned or global ones.
    key = layout.spatial_key
    if key != DEFAULT_KEY and (DEFAULT_KEY in table.obsm or isinstance(table.uns.get(str(key)), pd.DataFrame)):
        return []
    library = find_library(table, layout, section, rows)
    for size in ("hires", "lowres"):
        if size in library.get("images", {}):
            scale = 1 / library.get("scalefactors", {}).get(f"tissue_{size}_scalef", 1)
            return [Image(np.asarray(library["images"][size]), np.diag([scale, scale, 1]))]
    return []


def find_library(table: AnnData, layout: Layout, section: int, rows: Array) -> dict[str, Any]:
    """The entry that the section's name, or any column that is constant on it, names; or the only one."""
    entries = table.uns.get("spatial")
    # CELLxGENE keeps the flag `is_single` among the libraries.
    libraries = {k: v for k, v in entries.items() if isinstance(v, dict)} if isinstance(entries, dict) else {}
    if not libraries:
        return {}
    if len(libraries) == len(layout.section_names) == 1:
        return next(iter(libraries.values()))
    sample = subsample(rows, 200, np.random.default_rng(0))
    columns = (get_column(table, name, "obs").iloc[sample].astype(str) for name in table.obs.columns)
    names = [layout.section_names[section], *(column.iloc[0] for column in columns if column.nunique() == 1)]
    # A number, such as the 1 of `in_tissue`, names a library only as the section's own name.
    return next(
        (libraries[name] for name in names if name in libraries and (name == names[0] or not name.isdigit())), {}
    )


def _element_images(sdata: SpatialData, table: AnnData, layout: Layout, rows: Array, system: str) -> list[Image]:
    """For each region of the section, the image that lies under it and is named most like it."""
    regions = regions_of(table)
    assert regions is not None
    low, high = layout.coords[rows, :2].min(axis=0), layout.coords[rows, :2].max(axis=0)
    inside = ((layout.coords[:, :2] >= low) & (layout.coords[:, :2] <= high)).all(axis=1)
    inside[rows] = False
    # Regions of other sections in the same place, whose images also lie under this one.
    rivals = regions.categories[np.bincount(regions.codes[inside], minlength=len(regions.categories)) > len(rows) / 10]

    chosen = {}
    for code, members in enumerate(group_rows(regions.codes[rows])):
        if len(members) == 0:
            continue
        region = regions.categories[code]
        points = layout.coords[subsample(rows[members], 200, np.random.default_rng(0)), :2]
        scored = []
        for name, image in sdata.images.items():
            to_coords = _to_coords(image, sdata.get(region), system)
            level = _level(image, np.inf)
            if to_coords is None or "z" in level.dims:
                continue
            pixels = (points - to_coords[:2, 2]) @ np.linalg.inv(to_coords[:2, :2]).T
            covered = ((pixels >= 0) & (pixels <= [level.sizes["x"], level.sizes["y"]])).all(axis=1).mean()
            claims = [other for other in rivals if _to_coords(image, sdata.get(other), system) is not None]
            if covered > 0 and all(_likeness(name, region) >= _likeness(name, other) for other in claims):
                scored.append(((covered > 0.5, _likeness(name, region)), name, to_coords))
        if scored:
            _, name, chosen[name] = max(scored, key=lambda entry: entry[0])
    return [_read(sdata[name], matrix, _MAX_PIXELS / math.sqrt(len(chosen))) for name, matrix in chosen.items()]


def _likeness(image: str, region: str) -> int:
    """The characters that two names share. The image's name is the same for all regions, so its length is no matter."""
    return 2 * sum(match.size for match in SequenceMatcher(None, image, region).get_matching_blocks()) - len(region)


def _to_coords(image: Any, element: Any, system: str) -> Array | None:
    """From the image's pixels at full size to `system`, through a system that it shares with `element`."""

    def matrix(of: Any, name: str) -> Array:
        return get_transformation(of, name).to_affine_matrix(("x", "y"), ("x", "y"))

    systems = get_transformation(image, get_all=True)
    if element is None:
        return matrix(image, system) if system in systems else None
    own = get_transformation(element, get_all=True)
    shared = next((name for name in own if name in systems), None)
    if shared is None or system not in own:
        return None
    return matrix(element, system) @ np.linalg.inv(matrix(element, shared)) @ matrix(image, shared)


def _level(image: Any, width: float) -> DataArray:
    """The smallest level of a pyramid that is at least this wide, or else the largest."""
    levels = [image] if isinstance(image, DataArray) else [get_pyramid_levels(image, n=n) for n in range(len(image))]
    return next((level for level in reversed(levels) if level.sizes["x"] >= width), levels[0])


def _read(image: Any, to_coords: Array, size: float) -> Image:
    full, level = _level(image, np.inf), _level(image, size / 2)
    step = math.ceil(max(level.sizes["x"], level.sizes["y"]) / size)
    pixels = level.transpose("y", "x", "c")[::step, ::step]
    is_color = pixels.sizes["c"] in (3, 4) and pixels.dtype == np.uint8
    scale = np.diag([*(step * full.sizes[axis] / level.sizes[axis] for axis in "xy"), 1])
    return Image(np.asarray(pixels if is_color else pixels[..., 0]), to_coords @ scale)
