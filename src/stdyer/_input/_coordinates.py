"""Finding and checking the coordinates of a table."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from stdyer._utils import Array, subsample

from ._containers import get_column, lookup

# An entry of `obsm`, or columns of `obs`.
SpatialKey: TypeAlias = str | Sequence[str]

DEFAULT_KEY = "spatial"

_SPATIAL_ENTRY = re.compile(r"spatial|coord|global|position|centroid|(^|_)xyz?($|_)", re.IGNORECASE)
_X_IN_NAME = re.compile(r"(?<![A-Za-z])[xX](?![a-z])|(?<=[a-z])X(?![a-z])|(?<=pxl_)col|(?<=image)col")
_EMBEDDING = re.compile(r"umap|t.?sne|pca", re.IGNORECASE)


def read_coordinates(table: AnnData, key: SpatialKey, rows: Array | slice = slice(None)) -> Array:
    """The values under `key` for these rows. What is no number becomes NaN."""
    if isinstance(key, str):
        values: Any = lookup(table.obsm, key, "spatial_key", "`obsm`")
        raw = np.asarray(values.to_memory() if hasattr(values, "to_memory") else values)
    else:
        raw = np.column_stack([get_column(table, name, "spatial_key") for name in key])
    if raw.ndim != 2 or raw.shape[1] not in (2, 3):
        raise ValueError(f"{describe(key)} must hold 2 or 3 coordinates for each unit, but the shape is {raw.shape}.")
    raw = raw[rows]
    if raw.dtype.kind not in "iuf":
        raw = pd.DataFrame(raw).apply(pd.to_numeric, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return raw.astype(np.float64, copy=False)


def describe(key: SpatialKey) -> str:
    """Where `key` points, for a message."""
    return f"`obsm[{key!r}]`" if isinstance(key, str) else f"`obs[{list(key)}]`"


def check_coordinates(coords: Array, table: AnnData, rows: Array, origin: str) -> None:
    """Refuse positions of `rows` that no graph can be built on."""
    bad = rows[~np.isfinite(coords).all(axis=1)]
    if len(bad):
        raise ValueError(
            f"{origin}: {len(bad)} units have missing or non-numeric coordinates, such as rows {bad[:5].tolist()} "
            f"({table.obs_names[bad[:5]].tolist()}). Correct or remove them."
        )
    if (coords == coords[0]).all():
        raise ValueError(f"{origin}: all {len(coords)} units lie at one point. Give their real positions.")


def default_key(table: AnnData) -> SpatialKey:
    """`obsm["spatial"]`, or else the only other place that looks like coordinates."""
    if DEFAULT_KEY in table.obsm:
        return DEFAULT_KEY
    found = _entries(table) or _columns(table)
    if len(found) != 1:
        advice = f"Pass one of {found} as `spatial_key`" if found else "Pass an entry of `obsm`, or columns of `obs`"
        raise KeyError(f"`spatial_key='spatial'` is not in `obsm`, which holds {list(table.obsm)}. {advice}.")
    return found[0]


def global_key(table: AnnData, key: SpatialKey, rows: Array, sections: Array) -> SpatialKey | None:
    """Other coordinates that pull those of `key` apart, by one offset for each field of view within the sections."""
    others = [other for other in _entries(table) + _columns(table) if other != key]
    sample = subsample(np.arange(len(rows)), 5000, np.random.default_rng(0))
    local = read_coordinates(table, key, rows[sample])[:, :2] if others else np.empty((0, 2))
    for other in others:
        wide = read_coordinates(table, other, rows[sample])[:, :2]
        if not np.isfinite(wide + local).all() or not np.ptp(local, axis=0).all():
            continue
        for flip in ([1, 1], [1, -1]):  # A field's rows may count downwards, and the slide's upwards.
            offsets = np.rint((wide - local * flip) / (0.02 * np.ptp(local, axis=0)))
            fields = np.unique(np.column_stack([sections[sample], offsets]), axis=0)
            far_apart = pd.DataFrame(fields[:, 1:]).groupby(fields[:, 0]).agg(np.ptp).to_numpy().max() > 25
            if far_apart and len(fields) <= len(sample) / 4 and _piecewise_constant(offsets, local):
                return other
    return None


def _piecewise_constant(offsets: Array, local: Array) -> bool:
    """Whether units with one offset spread over a field. At another scale or angle, they lie on a line at most."""
    within = local - pd.DataFrame(local).groupby([*offsets.T]).transform("mean").to_numpy()
    return bool(np.linalg.det(np.cov(within.T)) > 0.01 * np.linalg.det(np.cov(local.T)))


def _entries(table: AnnData) -> list[SpatialKey]:
    shapes = {name: table.obsm[name].shape for name in table.obsm if _SPATIAL_ENTRY.search(name)}
    return [name for name, shape in shapes.items() if shape[1:] in ((2,), (3,)) and not _EMBEDDING.search(name)]


def _columns(table: AnnData) -> list[SpatialKey]:
    """Columns of `obs` whose names differ only in the axis. With a z, they are a candidate with and without it."""
    names = [name for name in table.obs.columns if isinstance(name, str) and not _EMBEDDING.search(name)]
    found: list[SpatialKey] = []
    for name in names:
        if match := _X_IN_NAME.search(name):
            letters = {"x": "yz", "X": "YZ", "col": ["row", "z"]}[match[0]]
            y, z = (name[: match.start()] + letter + name[match.end() :] for letter in letters)
            found += [(name, y)] * (y in names) + [(name, y, z)] * (y in names and z in names)
    return found
