"""The histology image under a section."""

import math
from dataclasses import dataclass

import numpy as np
from anndata import AnnData
from spatialdata import SpatialData, get_pyramid_levels
from spatialdata.transformations import get_transformation
from xarray import DataArray

from stdyer._utils import Array

from ._containers import Data, get_labels, region_key
from ._layout import Layout

_MAX_PIXELS = 2500


@dataclass(frozen=True)
class Image:
    """Pixels as matplotlib draws them, and the affine matrix from their positions to the units' coordinates."""

    pixels: Array
    to_coords: Array


def find_image(data: Data, table: AnnData, layout: Layout, section: int) -> Image | None:
    """The image of a SpatialData element, or the one in a Visium-style `uns["spatial"]`."""
    if layout.systems is not None:
        region = get_labels(table, str(region_key(table)))[int(np.argmax(layout.sections == section))]
        return _element_image(data, region, layout.systems[section])
    libraries = table.uns.get("spatial")
    if not isinstance(libraries, dict):
        return None
    library = libraries.get(layout.section_names[section])
    if library is None and len(libraries) == len(layout.section_names) == 1:
        (library,) = libraries.values()
    for size in ("hires", "lowres"):
        if isinstance(library, dict) and size in library.get("images", {}):
            scale = 1 / library.get("scalefactors", {}).get(f"tissue_{size}_scalef", 1)
            return Image(np.asarray(library["images"][size]), np.diag([scale, scale, 1]))
    return None


def _element_image(sdata: SpatialData, region: str, system: str) -> Image | None:
    def matrix(element: object, name: str) -> Array:
        return get_transformation(element, name).to_affine_matrix(("x", "y"), ("x", "y"))

    own = get_transformation(sdata[region], get_all=True)
    for image in sdata.images.values():
        if not isinstance(image, DataArray):
            levels = [get_pyramid_levels(image, n=level) for level in range(len(image))]
            image = min(levels, key=lambda level: abs(math.log(level.sizes["x"] / _MAX_PIXELS)))
        shared = next((name for name in own if name in get_transformation(image, get_all=True)), None)
        if shared is None or "z" in image.dims:
            continue
        step = math.ceil(max(image.sizes["x"], image.sizes["y"]) / _MAX_PIXELS)
        pixels = image.transpose("y", "x", "c")[::step, ::step]
        is_color = pixels.sizes["c"] in (3, 4) and pixels.dtype == np.uint8
        to_shared = matrix(image, shared) @ np.diag([step, step, 1])
        to_coords = matrix(sdata[region], system) @ np.linalg.inv(matrix(sdata[region], shared)) @ to_shared
        return Image(np.asarray(pixels if is_color else pixels[..., 0]), to_coords)
    return None
