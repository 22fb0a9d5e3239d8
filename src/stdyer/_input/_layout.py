"""Where the units are: their coordinates and sections."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial import KDTree
from spatialdata import SpatialData

from stdyer._utils import Array, group_rows, subsample

from ._containers import Data, coordinate_system, element_coordinates, get_labels, get_table, lookup, region_key

_SAMPLE_LIKE = re.compile(
    r"((tissue|brain)[ ._-]?)?"
    r"(section|sample|library|batch|slice|slide|donor|patient|subject|specimen|replicate|dataset|orig\.ident)s?"
    r"([ ._-]?(id|name|key|label|index|no|num|number))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Layout:
    """Coordinates, and the section of each unit.

    `systems` names each section's coordinate system, where the coordinates come from SpatialData elements.
    """

    coords: Array
    sections: Array
    section_names: list[str]
    spatial_key: str = "spatial"
    systems: list[str] | None = None

    def rows(self) -> list[Array]:
        """The rows of each section."""
        return group_rows(self.sections)


def read_layout(
    data: Data, spatial_key: str, library_key: str | Literal[False] | None, table_key: str | None
) -> Layout:
    """Read and check the coordinates and sections."""
    table = get_table(data, table_key)
    if table.n_obs == 0:
        raise ValueError("The data has no units.")
    regions = region_key(table)
    from_elements = isinstance(data, SpatialData) and regions is not None and spatial_key == "spatial"
    if from_elements:
        coords = _checked(element_coordinates(data, table), table, "The annotated elements")
    else:
        coords = _checked(lookup(table.obsm, spatial_key, "spatial_key", "`obsm`"), table, f"`obsm[{spatial_key!r}]`")

    section_key = regions if library_key is None else library_key
    sections, names = read_groups(table, section_key, "library_key")
    if library_key is None:
        _refuse_undeclared_sections(table, coords, sections)
    systems = None
    if from_elements and regions is not None:
        elements = get_labels(table, regions)
        systems = [coordinate_system(data, elements[rows[0]]) for rows in group_rows(sections)]
    return Layout(coords, sections, names, spatial_key, systems)


def read_groups(adata: AnnData, key: str | Literal[False] | None, argument: str) -> tuple[Array, list[str]]:
    """The codes and names of a grouping column; one group where there is no key."""
    if key is None or key is False:
        return np.zeros(adata.n_obs, np.int32), ["all"]
    groups = get_labels(adata, key, argument)
    if n_missing := int((groups.codes < 0).sum()):
        raise ValueError(f"`{argument}={key!r}` is missing for {n_missing} units. Fill it in, or remove those units.")
    return groups.codes.astype(np.int32), [str(name) for name in groups.categories]


def _checked(values: object, table: AnnData, origin: str) -> Array:
    raw = np.asarray(values.to_memory() if hasattr(values, "to_memory") else values)
    if raw.ndim != 2 or raw.shape[1] not in (2, 3):
        raise ValueError(f"{origin} must hold 2 or 3 coordinates for each unit, but the shape is {raw.shape}.")
    if raw.dtype.kind not in "iuf":
        raw = pd.DataFrame(raw).apply(pd.to_numeric, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    coords = raw.astype(np.float64, copy=False)
    bad = np.flatnonzero(~np.isfinite(coords).all(axis=1))
    if len(bad):
        raise ValueError(
            f"{origin}: {len(bad)} units have missing or non-numeric coordinates, such as rows {bad[:5].tolist()} "
            f"({table.obs_names[bad[:5]].tolist()}). Correct or remove them."
        )
    if (coords == coords[0]).all():
        raise ValueError(f"{origin}: all {len(coords)} units lie at one point. Give their real positions.")
    return coords


def _refuse_undeclared_sections(adata: AnnData, coords: Array, sections: Array) -> None:
    candidates = {key: get_labels(adata, key).codes for key in adata.obs.columns if _SAMPLE_LIKE.fullmatch(str(key))}
    for key, groups in candidates.items():
        if any(_overlap(coords[rows], groups[rows]) for rows in group_rows(sections)):
            raise ValueError(
                f"The groups of `obs[{key!r}]` overlap in space, so they look like separate sections in one frame. "
                f"Pass `library_key={key!r}`, or `library_key=False` if this is one section."
            )


def _overlap(coords: Array, groups: Array) -> bool:
    """Whether many units have another group all around them. Along a shared border, it lies to one side."""
    n_around = 12
    if len(coords) <= n_around or not 1 < len(np.unique(groups)) <= len(coords) // 2:
        return False
    if coords.shape[1] == 3:
        heights = pd.Series(coords[:, 2]).groupby(groups)
        if (heights.min() == heights.max()).all() and heights.min().is_unique:
            return False  # Sections placed at their own heights are a deliberate 3D frame.
    probes = subsample(np.arange(len(coords)), 5000, np.random.default_rng(0))
    around = KDTree(coords, balanced_tree=False).query(coords[probes], n_around + 1)[1]
    foreign = groups[around] != groups[probes, None]
    offsets = coords[around] - coords[probes, None]
    directions = offsets / np.linalg.norm(offsets, axis=2, keepdims=True).clip(1e-300)
    pull = np.linalg.norm((directions * foreign[..., None]).sum(axis=1), axis=1)
    n_foreign = foreign.sum(axis=1)
    surrounded = (n_foreign >= 4) & (pull < 0.3 * n_foreign)
    return bool(surrounded.sum() > max(5, 0.15 * (n_foreign >= 4).sum()))
