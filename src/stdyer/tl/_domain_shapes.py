"""Domains as polygons."""

from typing import Literal

import geopandas
import numpy as np
from spatialdata import SpatialData, sanitize_name
from spatialdata.models import ShapesModel
from spatialdata.transformations import Affine, BaseTransformation, Identity

from stdyer._colors import qupath_class
from stdyer._docs import shared
from stdyer._input import Data, Layout, SpatialKey, fit_affine, get_table, read_layout, regions_of
from stdyer._keys import Keys
from stdyer._results import category_colors, write_derived
from stdyer._utils import Array

from ._sections import Labelled


@shared
def domain_shapes(
    data: Data,
    *,
    key: str = "domain",
    include_tissue_edge: bool = False,
    shapes_added: str | None = None,
    spatial_key: SpatialKey | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
) -> geopandas.GeoDataFrame:
    """Outline each domain in each section, and measure each unit's distance to its domain's border.

    Borders run midway between units. Outlines are flat: a third coordinate is ignored.

    Parameters
    ----------
    {data}
    {any_key}
    include_tissue_edge
        Whether the edge of the tissue counts as a border. By default only interfaces with other domains do.
    shapes_added
        Add the outlines to a SpatialData as a shapes element of this name, followed by the section's if there are
        several.
    {layout_keys}

    Returns
    -------
    One row for each domain and section, with `domain`, `section`, `n_units`, `area` and `perimeter` in the units of
    the coordinates, a polygon or multipolygon, and the `objectType` and `classification` that QuPath reads from
    `.to_json()`. It writes `obs["domain_border_distance"]`: float32, and NaN where a domain has no border.

    Examples
    --------
    >>> import stdyer as st
    >>> shapes = st.tl.domain_shapes(st.datasets.simulate(600, 3), key="truth")
    >>> list(shapes["domain"])
    ['D0', 'D1', 'D2']
    """
    if shapes_added is not None and not isinstance(data, SpatialData):
        raise ValueError("`shapes_added` adds an element to a SpatialData, but this is an AnnData.")
    labelled = Labelled.read(data, key, None, spatial_key, library_key, table_key)
    table, labels, layout = labelled.table, labelled.labels, labelled.layout
    colors = category_colors(table, key, layout)
    distances = np.full(table.n_obs, np.nan, np.float32)
    records = []
    for section, (rows, mosaic) in zip(layout.section_names, labelled.mosaics(), strict=True):
        codes = labels.codes[rows]
        for code, shape in mosaic.shapes().items():
            distances[rows[codes == code]] = mosaic.distances(np.flatnonzero(codes == code), code, include_tissue_edge)
            name = str(labels.categories[code])
            records.append(
                {
                    "domain": name,
                    "section": section,
                    "n_units": int((codes == code).sum()),
                    "area": shape.area,
                    "perimeter": shape.length,
                    "objectType": "annotation",
                    "classification": qupath_class(name, colors[code]),
                    "geometry": shape,
                }
            )
    shapes = geopandas.GeoDataFrame(records)

    if shapes_added is not None:
        elements, frames = {}, _frames(data, layout, labels.codes >= 0, table_key)
        for position, section in enumerate(layout.section_names):
            own = shapes[shapes["section"] == section].drop(columns=["objectType", "classification"])
            name = shapes_added if len(layout.section_names) == 1 else sanitize_name(f"{shapes_added}_{section}")
            if name in data and not (name in data.shapes and _is_untouched(data[name], own)):
                raise ValueError(f"The SpatialData already has another element {name!r}. Change `shapes_added`.")
            if len(own):
                own = own.astype({"domain": "category"})
                elements[name] = ShapesModel.parse(own, transformations=frames[position])
        for name, element in elements.items():
            data.shapes[name] = element
    write_derived(table, Keys(key).border_distance, distances, key, unit="coordinate units")
    return shapes


def _is_untouched(old: geopandas.GeoDataFrame, new: geopandas.GeoDataFrame) -> bool:
    """Whether an element holds earlier outlines to which the user has added nothing."""
    return set(old.columns) == set(new.columns) and np.allclose(old.geometry.area, old["area"])


def _frames(
    sdata: SpatialData, layout: Layout, labelled: Array, table_key: str | None
) -> list[dict[str, BaseTransformation]]:
    """For each section, the way from its coordinates to where the SpatialData has its units."""
    placed = layout
    if layout.systems is None:
        if regions_of(get_table(sdata, table_key)) is None:
            return [{"global": Identity()} for _ in layout.section_names]
        placed = read_layout(sdata, "spatial", None, table_key, keep=labelled, judge=False)
    frames: list[dict[str, BaseTransformation]] = []
    for rows in layout.rows():
        system = (placed.systems or [])[placed.sections[rows[0]]]
        matrix = fit_affine(layout.coords[rows, :2], placed.coords[rows, :2])
        if system is not None and placed is layout:
            frames.append({system: Identity()})
        elif system is not None and matrix is not None:
            frames.append({system: Affine(np.vstack([matrix.T, [0, 0, 1]]), ("x", "y"), ("x", "y"))})
        else:
            # Nothing ties these coordinates to the other elements, so they get a system of their own.
            key = layout.spatial_key
            frames.append({key if isinstance(key, str) else "_".join(key): Identity()})
    return frames
