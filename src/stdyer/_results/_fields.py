"""Writing fields. Whatever stands in their place and cannot be computed again is the user's, and is kept."""

import re
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from stdyer._input import Data, Layout, SpatialKey, get_column, get_labels, get_table, read_layout
from stdyer._keys import Keys
from stdyer._log import warn
from stdyer._utils import Array

from ._names import Names, as_written, category_colors, likeliest, stamp, written_colors

# Entries of `uns` that other functions look for under just these names.
_RESERVED = ("spatial", "spatialdata_attrs", "log1p")


def check_target(adata: AnnData, key_added: str, inputs: Sequence[object] = ()) -> None:
    """Refuse, before any work, a result that could not be stored or would replace one of the `inputs`."""
    if not isinstance(key_added, str) or not re.fullmatch(r"(?!__)\w[\w.-]*", key_added):
        raise ValueError(f"`key_added={key_added!r}` could not be saved. Use only letters, digits, '_', '.' and '-'.")
    names = [name for entry in [*inputs, *_RESERVED] for name in np.atleast_1d(np.array(entry, dtype=object))]
    if taken := {name for _, name in Keys(key_added).fields()}.intersection(names):
        raise ValueError(f"`key_added={key_added!r}` would replace the input {taken.pop()!r}. Choose another name.")
    if adata.is_view and adata.isbacked:
        raise ValueError("Results cannot be written to a view of a backed file. Call `.to_memory()` on it first.")


def clear_for(adata: AnnData, key: str, fields: Callable[[str], list[tuple[str, str]]], is_ours: bool) -> None:
    """Make way for the `fields` of `key`. Unless what is there `is_ours` and untouched, it moves to a free name."""

    def taken(key: str) -> bool:
        return any(name in getattr(adata, part) for part, name in fields(key))

    if is_ours or not taken(key):
        return
    spare = next(other for number in count(1) if not taken(other := f"{key}_old{number}"))
    warn(f"The data already had a {key!r} that holds work of your own. It is kept as {spare!r}.")
    for (part, name), (_, new_name) in zip(fields(key), fields(spare), strict=True):
        if name in getattr(adata, part):
            value = get_column(adata, name, "key_added").array if part == "obs" else getattr(adata, part)[name]
            getattr(adata, part)[new_name] = value


def write_result(
    adata: AnnData,
    key: str,
    *,
    probabilities: Array,
    confidence: Array,
    embedding: Array,
    splits: sp.csr_array,
    record: dict[str, Any],
) -> None:
    """Replace the result under `key`. The `record` has the name and the colour of each column of `probabilities`."""
    keys = Keys(key)
    codes = likeliest(probabilities, -1)
    labels = pd.Categorical.from_codes(codes, record["domains"].tolist())
    clear_for(adata, key, lambda name: Keys(name).fields(), _is_untouched(adata, keys))
    adata.obs[key] = labels
    adata.obs[keys.confidence] = confidence
    adata.obsm[keys.embedding] = embedding
    adata.obsm[keys.probabilities] = probabilities
    adata.obsm[keys.splits] = sp.csr_matrix(splits)
    adata.uns[key] = record
    adata.uns[keys.colors] = record["colors"].copy()

    # What was derived from the earlier domains no longer describes these.
    for name in [name for name in adata.obs.columns if _made_from(adata, name) == key]:
        del adata.obs[name]
        adata.uns.pop(name, None)
    adata.uns.pop(keys.dendrogram, None)
    for name, entry in list(adata.uns.items()):
        if is_markers(entry) and entry["params"]["groupby"] == key:
            del adata.uns[name]
            adata.varm.pop(name, None)


def _is_untouched(adata: AnnData, keys: Keys) -> bool:
    """Whether the fields hold a result as it was written, or some rows of one."""
    record = adata.uns.get(keys.labels, {})
    # Concatenating fitted sections drops `uns`, but keeps the other fields.
    if not all(name in getattr(adata, part) for part, name in keys.fields() if part != "uns" and name != keys.splits):
        return False
    if keys.labels in adata.uns and not _is_record(record):
        return False
    names = Names.of(adata, keys.labels)
    written = as_written(record, len(names.of_column))
    labelled = names.unit_columns < len(names.of_column)
    if names.moved.any() or (labelled & (names.labels.codes < 0)).any() or len(written) != len(names.of_column):
        return False
    if ((names.as_text() != written) & (names.of_column >= 0)).any():
        return False
    colors = dict(zip(written.tolist(), written_colors(record), strict=False))
    return not colors or category_colors(adata, keys.labels) == [colors[name] for name in names.categories]


def _is_record(entry: object) -> bool:
    return isinstance(entry, dict) and "model" in entry and "params" in entry


def is_markers(entry: Any) -> bool:
    """Whether an entry of `uns` is a result of `svg_ig`."""
    params = entry.get("params") if isinstance(entry, dict) else None
    return isinstance(params, dict) and params.get("method") == "integrated_gradients"


def write_derived(adata: AnnData, name: str, values: Any, key: str, **notes: str) -> None:
    """Write a column that was measured on the labels under `key`, and note that in `uns`."""
    clear_for(adata, name, lambda name: [("obs", name), ("uns", name)], _made_from(adata, name) is not None)
    adata.obs[name], adata.uns[name] = values, {"made_from": stamp(adata, key)} | notes


def _made_from(adata: AnnData, name: Any) -> str | None:
    """The labels from which a column was measured. Release 0.1.0 left no note, but its distances were float32."""
    note, suffix = adata.uns.get(name), Keys("").border_distance
    if isinstance(note, dict) and "made_from" in note and not is_markers(note):
        return note["made_from"]["key"]
    is_old = name in adata.obs and str(name).endswith(suffix) and get_column(adata, name, "key").dtype == np.float32
    return name.removesuffix(suffix) if is_old else None


def fit_record(adata: AnnData, key: str) -> dict[str, Any] | None:
    """What a fit stored in `uns[key]`, if the labels are a fit's."""
    return adata.uns[key] if _is_record(adata.uns.get(key)) else None


def current_markers(adata: AnnData, key: str) -> dict[int, Array]:
    """The genes that `svg_ig` ranked for each category, if the domains are still the same."""
    for entry in adata.uns.values():
        if is_markers(entry) and entry["params"]["groupby"] == key and "names" in entry.get("made_from", {}):
            then = Names.of(adata, key).earlier(np.array(list(entry["made_from"]["names"]), dtype=str))
            return {code: entry["names"][name] for code, name in enumerate(then) if name in entry["names"].dtype.names}
    return {}


def get_record(adata: AnnData, key: str) -> dict[str, Any]:
    """What a fit stored in `uns[key]`."""
    if _is_record(adata.uns.get(key)):
        return adata.uns[key]
    if Keys(key).probabilities in adata.obsm:
        raise KeyError(
            f"`uns[{key!r}]` holds no fitted model, as after concatenating fitted objects. Labels from different fits "
            "do not mean the same: fit the joined data with `library_key`, or transfer one fit to the others."
        )
    raise KeyError(f"`uns[{key!r}]` holds no fitted model. Run `stdyer.tl.spatial_domains`, or pass its `key`.")


def result_layout(
    data: Data,
    key: str,
    spatial_key: SpatialKey | None,
    library_key: str | Literal[False] | None,
    table_key: str | None,
) -> Layout:
    """The coordinates and sections of the labels under `key`; by default those that their fit used."""
    table = get_table(data, table_key)
    record = table.uns.get(key)
    params = record["params"] if _is_record(record) else {}
    if library_key is None:
        library_key = params.get("library_key")
        library_key = library_key if isinstance(library_key, str | None) else False
    spatial_key = params.get("spatial_key", "spatial") if spatial_key is None else spatial_key
    spatial_key = spatial_key if isinstance(spatial_key, str) else tuple(spatial_key)
    # A fit has judged its own units, but not those that were joined to them since.
    judge = not params or table.n_obs > params.get("n_obs", 0)
    keep = get_labels(table, key).codes >= 0
    return read_layout(data, spatial_key, library_key, table_key, keep=keep, judge=judge)
