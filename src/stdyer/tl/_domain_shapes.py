"""Domains as polygons."""

from typing import Literal

import geopandas
import numpy as np
from matplotlib.colors import to_rgb
from spatialdata import SpatialData, sanitize_name
from spatialdata.models import ShapesModel
from spatialdata.transformations import Identity

from stdyer._input import Data, get_labels, get_table
from stdyer._keys import Keys
from stdyer._outlines import outline
from stdyer._results import category_colors, result_layout


def domain_shapes(
    data: Data,
    *,
    key: str = "domain",
    include_tissue_edge: bool = False,
    shapes_added: str | None = None,
    spatial_key: str | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
) -> geopandas.GeoDataFrame:
    """Outline each domain in each section, and measure each unit's distance to its domain's border.

    Borders run midway between units. Outlines are flat: a third coordinate is ignored.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    key
        The column of `obs` with the domains.
    include_tissue_edge
        Whether the edge of the tissue counts as a border. By default only interfaces with other domains do.
    shapes_added
        Add the outlines to a SpatialData as a shapes element of this name, followed by the section's if there are
        several.
    spatial_key, library_key, table_key
        As in :func:`spatial_domains`; by default those of the fit.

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
    table = get_table(data, table_key)
    labels = get_labels(table, key)
    layout = result_layout(data, key, spatial_key, library_key, table_key)
    colors = category_colors(table, key, labels, layout)
    distances = np.empty(table.n_obs, np.float32)
    records = []
    for section, rows in zip(layout.section_names, layout.rows(), strict=True):
        codes = labels.codes[rows]
        outlines, distances[rows] = outline(layout.coords[rows, :2], codes, include_tissue_edge)
        for code, shape in outlines.items():
            name = str(labels.categories[code])
            records.append(
                {
                    "domain": name,
                    "section": section,
                    "n_units": int((codes == code).sum()),
                    "area": shape.area,
                    "perimeter": shape.length,
                    "objectType": "annotation",
                    "classification": {"name": name, "color": [round(255 * part) for part in to_rgb(colors[code])]},
                    "geometry": shape,
                }
            )
    shapes = geopandas.GeoDataFrame(records)

    if shapes_added is not None:
        elements = {}
        for position, section in enumerate(layout.section_names):
            own = shapes[shapes["section"] == section].drop(columns=["objectType", "classification"])
            name = shapes_added if len(layout.section_names) == 1 else sanitize_name(f"{shapes_added}_{section}")
            if name in data and not (name in data.shapes and {"domain", "perimeter"} <= set(data[name])):
                raise ValueError(f"The SpatialData already has another element {name!r}. Change `shapes_added`.")
            system = layout.systems[position] if layout.systems else "global"
            if len(own):
                own = own.astype({"domain": "category"})
                elements[name] = ShapesModel.parse(own, transformations={system: Identity()})
        for name, element in elements.items():
            data.shapes[name] = element
    table.obs[Keys(key).border_distance] = distances
    return shapes
