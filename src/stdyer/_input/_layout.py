"""Where the units are: their coordinates and sections."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from natsort import natsorted
from spatialdata import SpatialData

from stdyer._log import logger
from stdyer._utils import Array, group_rows

from ._containers import Data, get_labels, get_table
from ._coordinates import (
    DEFAULT_KEY,
    SpatialKey,
    check_coordinates,
    default_key,
    describe,
    global_key,
    read_coordinates,
)
from ._elements import place_units, regions_of
from ._matrix import Matrix
from ._sections import Probe, join_adjoining

_TISSUE_COLUMN = "in_tissue"


class UndeclaredSectionsError(ValueError):
    """The groups of `column` look like sections, and were not named as such."""

    def __init__(self, column: str, *others: str) -> None:
        super().__init__(column, *others)
        self.column, self.others = column, list(others)

    def __str__(self) -> str:
        return (
            f"The groups of `obs[{self.column!r}]` lie on top of each other, so they look like separate sections in "
            f"one frame. Pass `library_key={self.column!r}`, or `library_key=False` if this is one section."
        ) + (f" The same holds for {self.others}." if self.others else "")


@dataclass(frozen=True)
class Layout:
    """Coordinates, and the section of each unit, which is -1 off the tissue.

    `spatial_key` and `library_key` say where they were found. `systems` names each section's coordinate system, where
    the coordinates come from SpatialData elements.
    """

    coords: Array
    sections: Array
    section_names: list[str]
    spatial_key: SpatialKey = DEFAULT_KEY
    library_key: str | Literal[False] | None = None
    systems: list[str | None] | None = None

    def rows(self) -> list[Array]:
        """The rows of each section."""
        return group_rows(self.sections + 1)[1:]

    def select(self, rows: Array) -> "Layout":
        """The layout of these rows."""
        return replace(self, coords=self.coords[rows], sections=self.sections[rows])


def read_layout(
    data: Data,
    spatial_key: SpatialKey,
    library_key: str | Literal[False] | None,
    table_key: str | None,
    *,
    keep: Array | None = None,
    matrix: Matrix | None = None,
    judge: bool = True,
) -> Layout:
    """Read and check the coordinates and sections.

    Units off the tissue are left out, but for those to `keep`. Unless sections are named, or there is no need to
    `judge` them again, the data is searched for undeclared ones, with the help of the expression in `matrix`.
    """
    table = get_table(data, table_key)
    if table.n_obs == 0:
        raise ValueError("The data has no units.")
    rows = np.flatnonzero(on_tissue(table) if keep is None else on_tissue(table) | keep)
    sections, names = read_groups(table, library_key, "library_key", rows)
    regions = regions_of(table)
    systems = None
    if isinstance(data, SpatialData) and regions is not None and spatial_key == DEFAULT_KEY:
        own = read_coordinates(table, DEFAULT_KEY, rows) if DEFAULT_KEY in table.obsm else None
        coords, systems = place_units(data, table, rows, own)
        check_coordinates(coords, table, rows, "The annotated elements")
    else:
        spatial_key = _resolve(table, rows, sections) if spatial_key == DEFAULT_KEY else spatial_key
        coords = read_coordinates(table, spatial_key, rows if len(rows) < table.n_obs else slice(None))
        check_coordinates(coords, table, rows, describe(spatial_key))

    if library_key is None and regions is not None:
        sections, names = _join_regions(coords, regions[rows], systems or [None] * len(regions.categories))
    if library_key is None and judge:
        probe = Probe(table, rows, coords, sections, matrix)
        if library_key := probe.find_planes():
            logger.info(f"the third coordinate only numbers the sections, so they are read from obs[{library_key!r}]")
            sections, names = read_groups(table, library_key, "library_key", rows)
        elif stacked := probe.find_stacked():
            raise UndeclaredSectionsError(*stacked)
    if systems is not None and regions is not None:
        systems = [systems[regions.codes[rows[members[0]]]] for members in group_rows(sections)]
    if len(rows) < table.n_obs:
        coords, sections = spread(coords, rows, table.n_obs, np.nan), spread(sections, rows, table.n_obs, -1)
    return Layout(coords, sections, names, spatial_key, library_key, systems)


def spread(values: Any, rows: Array, n_rows: int, fill: float) -> Any:
    """`values` in these ascending rows of a longer array. A sparse one is filled with zeros."""
    if sp.issparse(values):
        ends = np.concatenate([[0], np.cumsum(spread(np.diff(values.indptr), rows, n_rows, 0))])
        return sp.csr_array((values.data, values.indices, ends.astype(values.indptr.dtype)), (n_rows, values.shape[1]))
    whole = np.full((n_rows, *values.shape[1:]), fill, values.dtype)
    whole[rows] = values
    return whole


def read_groups(
    adata: AnnData, key: str | Literal[False] | None, argument: str, rows: Array | None = None
) -> tuple[Array, list[str]]:
    """The codes and names of a grouping column, in these rows; one group where there is no key."""
    if key is None or key is False:
        return np.zeros(adata.n_obs if rows is None else len(rows), np.int32), ["all"]
    groups = get_labels(adata, key, argument)
    groups = groups if rows is None or len(rows) == len(groups) else groups[rows].remove_unused_categories()
    if n_missing := int((groups.codes < 0).sum()):
        raise ValueError(f"`{argument}={key!r}` is missing for {n_missing} units. Fill it in, or remove those units.")
    groups = _in_natural_order(groups)
    return groups.codes.astype(np.int32), [str(name) for name in groups.categories]


def _in_natural_order(groups: pd.Categorical) -> pd.Categorical:
    """Text in the order of the alphabet, where s10 comes before s2, was sorted by pandas and not by the user."""
    names = list(groups.categories)
    if groups.ordered or not all(isinstance(name, str) for name in names) or names != sorted(names):
        return groups
    numbers = pd.to_numeric(pd.Series(names), errors="coerce")
    return groups.reorder_categories(
        natsorted(names) if numbers.isna().any() else [names[i] for i in numbers.argsort()]
    )


def on_tissue(table: AnnData) -> Array:
    """Space Ranger marks the spots on bare glass, and its raw matrix keeps them."""
    if _TISSUE_COLUMN not in table.obs.columns:
        return np.ones(table.n_obs, bool)
    marks = get_labels(table, _TISSUE_COLUMN)
    glass = [code for code, mark in enumerate(marks.categories) if str(mark).lower() in ("0", "0.0", "false")]
    is_glass = np.isin(marks.codes, glass)
    return is_glass if is_glass.all() else ~is_glass


def _resolve(table: AnnData, rows: Array, sections: Array) -> SpatialKey:
    key = default_key(table)
    wider = global_key(table, key, rows, sections)
    if wider is not None:
        logger.info(f"{describe(key)} is local to each field of view, so positions are read from {describe(wider)}")
    elif key != DEFAULT_KEY:
        logger.info(f"positions are read from {describe(key)}")
    return wider or key


def _join_regions(coords: Array, regions: pd.Categorical, systems: list[str | None]) -> tuple[Array, list[str]]:
    if (regions.codes < 0).any():
        raise ValueError(f"The region is missing for {(regions.codes < 0).sum()} units. Fill it in, or remove them.")
    joined = dict(zip(regions.categories, join_adjoining(coords, regions.codes, systems), strict=True))
    regions = _in_natural_order(regions.remove_unused_categories())
    section_of = pd.factorize(np.array([joined[name] for name in regions.categories]))[0]
    parts = [regions.categories[members] for members in group_rows(section_of)]
    names = [str(part[0]) if len(part) == 1 else f"{part[0]} to {part[-1]}" for part in parts]
    return section_of[regions.codes].astype(np.int32), names
