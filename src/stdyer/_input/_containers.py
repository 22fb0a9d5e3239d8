"""Finding tables and columns in AnnData and SpatialData objects."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData

Data: TypeAlias = AnnData | SpatialData
# What stands for no label once a column has passed through text, a spreadsheet, scANVI or scikit-learn.
NO_LABEL = {"", "nan", "none", "na", "n/a", "#n/a", "<na>", "-1", "unknown", "unlabeled", "unlabelled", "unassigned"}


def positions(wanted: object, names: list[str], argument: str) -> list[int]:
    """Where the `wanted` names stand among `names`; all of them by default."""
    if wanted is None:
        return list(range(len(names)))
    chosen = [str(name) for name in np.atleast_1d(np.asarray(wanted))]
    if not chosen or not set(chosen) <= set(names):
        raise KeyError(f"`{argument}` must be some of {names}, but is {chosen}.")
    return [names.index(name) for name in chosen]


def lookup(mapping: Mapping[str, Any], key: str, argument: str, place: str) -> Any:
    """`mapping[key]`, or an error that lists what is there."""
    if key not in mapping:
        found = [name for name in mapping.keys() if name is not None]  # noqa: SIM118 (a lazy `obs` has no iterator)
        raise KeyError(f"`{argument}={key!r}` is not in {place}, which holds {found}. Name one of those, or add it.")
    return mapping[key]


def _table_name(sdata: SpatialData, table_key: str | None) -> str:
    if table_key is not None:
        lookup(sdata.tables, table_key, "table_key", "the tables")
        return table_key
    if len(sdata.tables) != 1:
        raise ValueError(f"The SpatialData holds the tables {list(sdata.tables)}. Choose one with `table_key`.")
    return next(iter(sdata.tables))


def get_table(data: Data, table_key: str | None) -> AnnData:
    """The AnnData that holds the expression and takes the results."""
    if isinstance(data, SpatialData):
        return data.tables[_table_name(data, table_key)]
    if not isinstance(data, AnnData):
        raise TypeError(f"Expected an AnnData or a SpatialData, but got {type(data).__name__}.")
    if table_key is not None:
        raise ValueError(f"`table_key={table_key!r}` picks a table of a SpatialData, but this is an AnnData.")
    return data


def copy_data(data: Data, table_key: str | None) -> Data:
    """A copy whose table can be changed. A SpatialData's other elements are shared."""
    table = get_table(data, table_key)
    table = table.to_memory(copy=True) if table.isbacked else table.copy()
    if not isinstance(data, SpatialData):
        return table
    elements = {name: element for _, name, element in data.gen_elements()}
    return SpatialData.init_from_elements(elements | {_table_name(data, table_key): table}, attrs=dict(data.attrs))


def get_column(adata: AnnData, key: str, argument: str) -> pd.Series:
    """A column of `obs`, in memory."""
    column = lookup(adata.obs, key, argument, "`obs`")
    return column if isinstance(column, pd.Series) else adata.obs[[key]].to_memory()[key]


def get_labels(adata: AnnData, key: str, argument: str = "key") -> pd.Categorical:
    """A column of `obs` as a categorical without unused categories."""
    labels = pd.Categorical(get_column(adata, key, argument))
    used = np.bincount(labels.codes[labels.codes >= 0], minlength=len(labels.categories)) > 0
    return labels if used.all() else labels.remove_categories(labels.categories[~used])
