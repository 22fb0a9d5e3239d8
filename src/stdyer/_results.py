"""The fields that hold a result: writing them, and finding them again."""

import re
from collections.abc import Sequence
from itertools import count
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from stdyer._colors import domain_colors
from stdyer._input import Data, Layout, get_column, get_labels, get_table, read_layout
from stdyer._keys import Keys
from stdyer._log import warn
from stdyer._utils import Array, cross_count


def check_target(adata: AnnData, key_added: str, inputs: Sequence[object] = ()) -> None:
    """Refuse, before any work, a result that could not be stored or would replace one of the `inputs`."""
    if not isinstance(key_added, str) or not re.fullmatch(r"(?!__)\w[\w.-]*", key_added):
        raise ValueError(f"`key_added={key_added!r}` could not be saved. Use only letters, digits, '_', '.' and '-'.")
    if taken := {name for _, name in Keys(key_added).fields()}.intersection(inputs):
        raise ValueError(f"`key_added={key_added!r}` would replace the input {taken.pop()!r}. Choose another name.")
    if adata.is_view and adata.isbacked:
        raise ValueError("Results cannot be written to a view of a backed file. Call `.to_memory()` on it first.")


def write_result(
    adata: AnnData,
    key: str,
    *,
    probabilities: Array,
    confidence: Array,
    embedding: Array,
    names: pd.Categorical,
    colors: Sequence[str],
    record: dict[str, Any],
) -> None:
    """Replace the result under `key`. `names` holds the name of each column of `probabilities`."""
    labels = pd.Categorical.from_codes(names.codes[probabilities.argmax(axis=1)], dtype=names.dtype)
    keys = Keys(key)
    _keep_foreign_fields(adata, keys)
    adata.obs[key] = labels
    adata.obs[keys.confidence] = confidence
    adata.obsm[keys.embedding] = embedding
    adata.obsm[keys.probabilities] = probabilities
    adata.uns[key] = record
    adata.uns[keys.colors] = np.array(colors)

    # What was derived from the earlier domains no longer describes these.
    if keys.border_distance in adata.obs:
        del adata.obs[keys.border_distance]
    adata.uns.pop(keys.dendrogram, None)
    for name, entry in list(adata.uns.items()):
        params = entry.get("params") if isinstance(entry, dict) else None
        if isinstance(params, dict) and params.get("method") == "integrated_gradients" and params["groupby"] == key:
            del adata.uns[name]
            adata.varm.pop(name, None)


def _keep_foreign_fields(adata: AnnData, keys: Keys) -> None:
    """Copy the fields of `keys` to free names, unless they are an earlier result. They may be the user's annotation."""

    def taken(keys: Keys) -> list[tuple[str, str]]:
        return [(part, name) for part, name in keys.fields() if name in getattr(adata, part)]

    # Concatenating fitted sections drops `uns`, but keeps the embedding and the confidence.
    is_result = _is_record(adata.uns.get(keys.labels)) or (
        keys.confidence in adata.obs and keys.embedding in adata.obsm
    )
    if is_result or not taken(keys):
        return
    spare = next(other for number in count(1) if not taken(other := Keys(f"{keys.labels}_old{number}")))
    warn(f"The data already had a {keys.labels!r} that is not a stdyer result. It is kept as {spare.labels!r}.")
    for (part, name), (_, new_name) in zip(keys.fields(), spare.fields(), strict=True):
        if name in (fields := getattr(adata, part)):
            fields[new_name] = get_column(adata, name, "key_added").array if part == "obs" else fields[name]


def _is_record(entry: object) -> bool:
    return isinstance(entry, dict) and "model" in entry


def get_record(adata: AnnData, key: str) -> dict[str, Any]:
    """What a fit stored in `uns[key]`."""
    if not _is_record(adata.uns.get(key)):
        raise KeyError(f"`uns[{key!r}]` holds no fitted model. Run `stdyer.tl.spatial_domains`, or pass its `key`.")
    return adata.uns[key]


def current_names(adata: AnnData, key: str) -> pd.Categorical:
    """What each of the model's domains is now called in `obs[key]`; missing for those that have no units left."""
    labels = get_labels(adata, key)
    if (name := Keys(key).probabilities) not in adata.obsm:
        raise KeyError(f"`obsm[{name!r}]` is gone, so `obs[{key!r}]` cannot be matched to the model.")
    probabilities = np.asarray(adata.obsm[name])
    counts = cross_count(probabilities.argmax(axis=1), labels.codes, (probabilities.shape[1], len(labels.categories)))
    names = pd.Categorical.from_codes(np.where(counts.any(axis=1), counts.argmax(axis=1), -1), dtype=labels.dtype)
    if unmatched := [name for name in labels.categories if name not in names]:
        raise ValueError(
            f"The model has no output for {unmatched} in `obs[{key!r}]`. Domains can be renamed and merged, but not "
            "split or drawn by hand: fit again with more domains."
        )
    return names


def stored_colors(adata: AnnData, key: str) -> dict[Any, str] | None:
    """The colour of each category, if `uns` has one for each."""
    categories = pd.Categorical(get_column(adata, key, "key")).categories
    colors = adata.uns.get(Keys(key).colors, [])
    return dict(zip(categories, map(str, colors), strict=True)) if len(colors) == len(categories) else None


def category_colors(adata: AnnData, key: str, labels: pd.Categorical, layout: Layout) -> list[str]:
    """A colour for each category of `labels`: the stored ones, or else new ones."""
    if stored := stored_colors(adata, key):
        return [stored[name] for name in labels.categories]
    return domain_colors(layout, labels.codes, len(labels.categories))


def result_layout(
    data: Data, key: str, spatial_key: str | None, library_key: str | Literal[False] | None, table_key: str | None
) -> Layout:
    """The coordinates and sections; by default those that the fit under `key` used."""
    record = get_table(data, table_key).uns.get(key)
    params = record.get("params", {}) if isinstance(record, dict) else {}
    if library_key is None:
        library_key = params.get("library_key")
        library_key = library_key if isinstance(library_key, str | None) else False
    return read_layout(data, spatial_key or params.get("spatial_key", "spatial"), library_key, table_key)
