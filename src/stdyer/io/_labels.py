"""Labels to and from other programs."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import shapely
from anndata import AnnData
from matplotlib.colors import to_hex
from natsort import natsorted
from scipy.spatial import KDTree

from stdyer._colors import qupath_class
from stdyer._docs import shared
from stdyer._input import Data, Layout, get_column, get_labels, get_table, positions, read_layout
from stdyer._keys import ID_KEY, PIXELS_KEY, SECTION_KEY, Keys
from stdyer._log import logger, warn
from stdyer._outlines import Mosaic, typical_spacing
from stdyer._output import check_output, staged
from stdyer._results import category_colors, check_target, clear_for, result_layout
from stdyer._utils import Array

from ._read import File
from ._tables import read_table, write_table

_SUFFIXES = {"table": (".csv",), "loupe": (".csv",), "xenium": (".csv",), "qupath": (".geojson", ".json")}
_NOT_LABELS = {"x", "y", "section", "color", "confidence"}


@shared
def write_labels(
    data: Data,
    path: File,
    *,
    format: Literal["table", "loupe", "xenium", "qupath"] | None = None,
    key: str = "domain",
    section: str | None = None,
    overwrite: bool = False,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
) -> None:
    """Write labels for a spreadsheet, Loupe Browser, Xenium Explorer or QuPath.

    Parameters
    ----------
    {data}
    path
        A `.csv` file, or a `.geojson` file for QuPath.
    format
        "table" has each unit's name, label, confidence, section and position. "loupe" has its barcode and label, and
        "xenium" its `cell_id`, `group` and `color`. "qupath" has the outlines in the pixels of the full-size image.
        By default "table" or "qupath", by the file's suffix.
    {any_key}
    section
        The section to write. Only a table holds several.
    {overwrite}
    library_key
        The column of `obs` with the sections. By default those of the fit.
    {table_key}
    """
    path, table = Path(path), get_table(data, table_key)
    format = format or ("table" if path.suffix == ".csv" else "qupath")
    positions(format, list(_SUFFIXES), "format")
    check_output(path, _SUFFIXES[format], overwrite)
    labels, layout = get_labels(table, key), result_layout(data, key, None, library_key, table_key)
    is_whole = section is None and format == "table"
    rows = np.arange(table.n_obs) if is_whole else _rows_of(layout, section)
    colors = [to_hex(color) for color in category_colors(table, key, layout)]
    with staged(path) as target:
        if format == "qupath":
            points = _in_pixels(data, layout, table_key)[rows]
            target.write_text(json.dumps(_outlines(points, labels[rows], colors)), encoding="utf-8")
        elif format == "table":
            columns = {"id": np.asarray(table.obs_names), key: labels}
            if Keys(key).confidence in table.obs.columns:
                columns["confidence"] = get_column(table, Keys(key).confidence, "key").to_numpy().round(3)
            columns["section"] = pd.Categorical.from_codes(layout.sections, layout.section_names)
            columns |= {"x": layout.coords[:, 0], "y": layout.coords[:, 1]}
            write_table(pd.DataFrame(columns).iloc[rows], target, float_format="%.8g", encoding="utf-8-sig")
        else:
            rows = rows[labels.codes[rows] >= 0]
            ids, names, shades = _own_ids(table)[rows], labels[rows], np.take(colors, labels.codes[rows])
            columns = (
                {"Barcode": ids, key: names} if format == "loupe" else {"cell_id": ids, "group": names, "color": shades}
            )
            write_table(pd.DataFrame(columns), target)


def _rows_of(layout: Layout, section: str | None) -> Array:
    if section is None and len(layout.section_names) > 1:
        raise ValueError(f"Such a file describes one section. Choose one of {layout.section_names[:8]} with `section`.")
    return layout.rows()[positions(section, layout.section_names, "section")[0]]


def _own_ids(table: AnnData) -> Array:
    """The units' names in the vendor's files."""
    name = next((name for name in (ID_KEY, "cell_id") if name in table.obs.columns), None)
    return np.asarray(table.obs_names if name is None else get_column(table, name, "obs"), dtype=str).astype(object)


def _in_pixels(data: Data, layout: Layout, table_key: str | None) -> Array:
    """The positions in the image, which those that a fit used need not be."""
    table = get_table(data, table_key)
    if PIXELS_KEY in table.obsm:
        return np.asarray(table.obsm[PIXELS_KEY])
    if layout.spatial_key != "spatial_aligned":
        return layout.coords[:, :2]
    return read_layout(data, "spatial", layout.library_key, table_key, keep=layout.sections >= 0, judge=False).coords[
        :, :2
    ]


def _outlines(points: Array, labels: pd.Categorical, colors: list[str]) -> dict[str, Any]:
    features = []
    for code, shape in Mosaic.of(points, labels.codes).shapes().items():
        kind = qupath_class(str(labels.categories[code]), colors[code])
        properties = {"objectType": "annotation", "classification": kind}
        features.append({"type": "Feature", "geometry": shapely.geometry.mapping(shape), "properties": properties})
    return {"type": "FeatureCollection", "features": features}


@shared
def read_labels(
    data: Data,
    path: File,
    *,
    key_added: str = "drawn",
    column: str | None = None,
    section: str | None = None,
    skip_unknown: bool = False,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
) -> str:
    """Read labels from the report, a spreadsheet, Loupe Browser, Xenium Explorer or QuPath.

    Parameters
    ----------
    {data}
    path
        A CSV file with the units' names and their labels, or a GeoJSON file with named regions or points in the pixels
        of the full-size image. Of nested regions, the inner one counts.
    key_added
        The column of `obs` to write.
    column
        The column of a CSV file that has the labels, if several could.
    section
        The section that the file describes, in a cohort. The report's files and our own tables need none.
    skip_unknown
        Pass over names that match no unit, as after filtering. By default they are an error.
    library_key
        The column of `obs` with the sections. By default "section", if there is one.
    {table_key}

    Returns
    -------
    `key_added`, to pass as `labels_key`. That column is categorical, and missing where the file gives no label.
    """
    path, table = Path(path), get_table(data, table_key)
    check_target(table, key_added, [library_key])
    if library_key is None and SECTION_KEY in table.obs.columns:
        library_key = SECTION_KEY
    if path.suffix.lower() in _SUFFIXES["qupath"]:
        names = _from_shapes(data, path, section, library_key, table_key)
    else:
        rows = (
            np.arange(table.n_obs)
            if section is None
            else _rows_of(read_layout(data, "spatial", library_key, table_key), section)
        )
        names = _from_table(table, path, column, rows, skip_unknown)
    labels = pd.Categorical(names, natsorted(set(names) - {""}))
    if not len(labels.categories):
        raise ValueError(f"{path} gives no unit a label.")
    is_same = key_added in table.obs.columns and pd.Series(labels).equals(table.obs[key_added].reset_index(drop=True))
    clear_for(table, key_added, lambda name: Keys(name).fields(), is_same)
    if not is_same:
        for part, name in Keys(key_added).fields():
            if name in getattr(table, part):
                del getattr(table, part)[name]
    table.obs[key_added] = labels
    logger.info(f"added obs[{key_added!r}], with {len(labels.categories)} names for {(labels.codes >= 0).sum()} units")
    return key_added


def _from_table(table: AnnData, path: Path, column: str | None, rows: Array, skip_unknown: bool) -> Array:
    cells = read_table(path)
    spellings = [pd.Index(np.asarray(table.obs_names, dtype=object)[rows]), pd.Index(_own_ids(table)[rows])]
    if any(own.isin(cells.columns[:1]).any() for own in spellings):  # There is no header.
        cells = (
            pd.concat([cells.columns.to_frame().T, cells]).set_axis(range(cells.shape[1]), axis=1).rename(columns=str)
        )
    pairs = [(name, own) for name in cells for own in spellings]
    id_column, ids = max(pairs, key=lambda pair: cells[pair[0]][:2000][cells[pair[0]][:2000].isin(pair[1])].nunique())
    others = [name for name in cells if name not in (id_column, "") and name.lower() not in _NOT_LABELS]
    if column is None and len(others) != 1:
        raise ValueError(f"{path} has the columns {list(cells)}. Name the one with the labels with `column`.")
    column = others[0] if column is None else cells.columns[positions(column, list(cells), "column")[0]]
    given = cells.loc[cells[column] != "", [id_column, column]].drop_duplicates()
    unknown = given[id_column][~given[id_column].isin(ids)]
    if len(unknown) and (not skip_unknown or len(unknown) == len(given)):
        advice = "" if len(unknown) == len(given) else " If those units were filtered out, pass `skip_unknown`."
        raise ValueError(
            f"{len(unknown)} of the {len(given)} names in {path} match no unit, such as {unknown[:4].tolist()}. The "
            f"data's look like {ids[:2].tolist()}.{advice}"
        )
    if (twice := given[id_column][given[id_column].duplicated()]).size:
        raise ValueError(f"{path} gives different labels to the same units, such as {twice[:4].tolist()}.")
    if (ids.duplicated() & ids.isin(given[id_column])).any():
        raise ValueError(f"The names in {path} occur in several sections. Say which one it describes with `section`.")
    names = np.full(table.n_obs, "", object)
    names[rows] = given.set_index(id_column)[column].reindex(ids, fill_value="")
    return names


def _from_shapes(data: Data, path: Path, section: str | None, library_key: Any, table_key: str | None) -> Array:
    try:
        content = json.loads(path.read_bytes())
        features = content if isinstance(content, list) else content.get("features", [content])
        shapes = [
            (_name_of(one), one["properties"].get("section"), shapely.geometry.shape(one["geometry"]))
            for one in features
            if _name_of(one)
        ]
    except (ValueError, KeyError, TypeError, AttributeError, shapely.errors.ShapelyError) as error:
        raise ValueError(f"{path} is not a GeoJSON file of regions: {error}") from None
    # The report notes where its positions came from, and lists its regions in the order in which they were drawn.
    frame = content.get("stdyer") if isinstance(content, dict) else None
    keys = frame or {"spatial_key": "spatial", "library_key": library_key}
    layout = read_layout(data, keys["spatial_key"], keys["library_key"], table_key)
    points = layout.coords[:, :2] if frame else _in_pixels(data, layout, table_key)
    shapes = shapes if frame else sorted(shapes, key=lambda entry: -entry[2].area)

    names, trees, sections, missed = np.full(len(points), "", object), {}, layout.rows(), []
    for name, own, shape in shapes:
        place = positions(own or section, layout.section_names, "section")[0] if own else None
        rows = _rows_of(layout, section) if place is None else sections[place]
        if shape.area:
            shapely.prepare(shape := shapely.make_valid(shape, method="structure"))
            found = np.flatnonzero(shapely.contains_xy(shape, *points[rows].T))
        else:  # Points and strokes label the units that they touch.
            if place not in trees:
                trees[place] = (tree := KDTree(points[rows])), typical_spacing(tree)
            tree, spacing = trees[place]
            found = tree.query(
                shapely.get_coordinates(shapely.segmentize(shape, spacing / 2)), distance_upper_bound=spacing
            )[1]
            found = found[found < len(rows)]
        names[rows[found]] = name
        missed += [name] * (len(found) == 0)
    if missed and len(missed) == len(shapes):
        box = np.round([points[layout.sections >= 0].min(axis=0), points[layout.sections >= 0].max(axis=0)]).tolist()
        raise ValueError(
            f"No region in {path} holds a unit. They must be in the image's pixels, from {box[0]} to {box[1]}."
        )
    if missed:
        warn(f"{len(missed)} regions in {path} hold no unit, such as {missed[0]!r}.")
    return names


def _name_of(feature: dict[str, Any]) -> str:
    """QuPath gives an object a class, which may have several parts, or a name."""
    properties = feature.get("properties") or {}
    kind = properties.get("classification") or {}
    name = kind if isinstance(kind, str) else kind.get("name") or ": ".join(kind.get("names", []))
    return str(name or properties.get("name") or "").strip()
