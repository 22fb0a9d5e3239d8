"""Fitting inside some domains, while the other units keep their labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from stdyer._input import get_column, get_labels, positions
from stdyer._keys import Keys
from stdyer._results import category_colors
from stdyer._utils import Array

RestrictTo: TypeAlias = tuple[str, str | Sequence[str]]


@dataclass(frozen=True)
class Rest:
    """The `labels` that are kept, which are missing inside the restriction; their colours and confidence."""

    labels: pd.Categorical
    colors: list[str]
    confidence: Array

    @classmethod
    def of(cls, adata: AnnData, key: str, inside: Array) -> "Rest":
        """What `obs[key]` says of the units that are not `inside`."""
        labels, name = get_labels(adata, key), Keys(key).confidence
        colors = dict(zip(labels.categories, category_colors(adata, key), strict=True))
        kept = pd.Categorical.from_codes(
            np.where(inside, -1, labels.codes), labels.categories
        ).remove_unused_categories()
        confidence = get_column(adata, name, "key").to_numpy(np.float32) if name in adata.obs else 1
        return cls(kept, [colors[name] for name in kept.categories], (kept.codes >= 0).astype(np.float32) * confidence)


def read_restriction(adata: AnnData, restrict_to: RestrictTo) -> tuple[dict[str, Any], Array]:
    """The restriction as it is stored, and which units are inside it."""
    if isinstance(restrict_to, str) or len(restrict_to) != 2:
        raise ValueError(f"`restrict_to` must be a column and a list of its labels, but is {restrict_to!r}.")
    key, chosen = restrict_to[0], [str(name) for name in np.atleast_1d(np.asarray(restrict_to[1]))]
    labels = get_labels(adata, key, "restrict_to")
    names = [str(name) for name in labels.categories]
    inside = np.isin(labels.codes, positions(chosen, names, "restrict_to"))
    # As in scanpy, the parts of "4" are "4,0", "4,1" and so on.
    prefix = "-".join(chosen) + ","
    while any(name.startswith(prefix) for name in names if name not in chosen):
        prefix += ","
    return {"key": key, "labels": chosen, "prefix": prefix}, inside
