"""What has become of a result's domains in the user's hands.

One rule serves everything that is derived from labels. A column of the probabilities stands for the same tissue
whatever the user renames, merges, reorders or crops. So a derived result notes the name that each column had when it
was made, and holds for as long as the columns are still grouped in the same way.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stdyer._colors import domain_colors, further_colors
from stdyer._input import Layout, get_column, get_labels
from stdyer._keys import Keys
from stdyer._utils import Array, cross_count


def likeliest(probabilities: Array, missing: int) -> Array:
    """Each unit's column, or `missing` if it has no probabilities."""
    columns = probabilities.argmax(axis=1)
    return np.where(np.take_along_axis(probabilities, columns[:, None], axis=1)[:, 0] > 0, columns, missing)


@dataclass(frozen=True)
class Names:
    """The current `labels`, and the category that most units of each column of the probabilities now have.

    That is -1 for a column without units. `moved` counts, for each category, the units that came from elsewhere.
    `unit_columns` has each unit's own column, or one past the last if it has none.
    """

    labels: pd.Categorical
    of_column: Array
    moved: Array
    unit_columns: Array

    @classmethod
    def of(cls, adata: AnnData, key: str) -> "Names":
        """Read them off `obs[key]`."""
        labels, name = get_labels(adata, key), Keys(key).probabilities
        if name not in adata.obsm:
            raise KeyError(f"`obsm[{name!r}]` is gone, so `obs[{key!r}]` cannot be matched to the model.")
        probabilities = np.asarray(adata.obsm[name])
        n_columns, n_categories = probabilities.shape[1], len(labels.categories)
        # The last row holds the units that the fit left unlabelled.
        columns = likeliest(probabilities, n_columns)
        counts = cross_count(columns, labels.codes, (n_columns + 1, n_categories))
        of_column = np.where(counts.any(axis=1), counts.argmax(axis=1) if n_categories else -1, -1)[:-1]
        stayed = (counts[:-1] * (of_column[:, None] == np.arange(n_categories))).sum(axis=0)
        return cls(labels, of_column, counts.sum(axis=0) - stayed, columns)

    @property
    def categories(self) -> list[str]:
        """The current names."""
        return [str(name) for name in self.labels.categories]

    def as_text(self) -> Array:
        """The name of each column, or ""."""
        return np.array([*self.categories, ""])[self.of_column]

    def check_follow_model(self, key: str, tolerance: float = 0) -> None:
        """Refuse labels that cut across the model's domains, in more than this share of any one's units."""
        sizes = np.bincount(self.labels.codes[self.labels.codes >= 0], minlength=len(self.moved))
        if (edited := self.moved > tolerance * sizes).any():
            raise ValueError(
                f"{self.moved.sum()} units of {np.array(self.categories)[edited].tolist()} in `obs[{key!r}]` were "
                "labelled by hand, and the model would not give them these labels. Domains can be renamed and merged, "
                f"but after splitting or redrawing them, fit again with `labels_key={key!r}`."
            )

    def earlier(self, then: Array) -> list[str | None]:
        """What each category was called when the columns had the names `then`; None if it has other tissue now."""
        found = [set(then[self.of_column == code].tolist()) for code in range(len(self.categories))]
        single = [next(iter(names)) if len(names) == 1 else "" for names in found]
        return [name if name and single.count(name) == 1 else None for name in single]


def as_written(record: dict[str, Any], n_columns: int) -> Array:
    """The names that the columns were given. Format 1 did not note them."""
    return np.array(list(record["domains"]) if "domains" in record else range(n_columns), dtype=str)


def _has_columns(adata: AnnData, key: str) -> bool:
    return Keys(key).probabilities in adata.obsm


def stamp(adata: AnnData, key: str) -> dict[str, Any]:
    """What a derived result notes about the labels in `obs[key]`."""
    return {"key": key, "names": Names.of(adata, key).as_text()} if _has_columns(adata, key) else {"key": key}


def is_current(adata: AnnData, made_from: dict[str, Any]) -> bool:
    """Whether the domains are still those of a `stamp`, whatever they are called."""
    if "names" not in made_from or not _has_columns(adata, made_from["key"]):
        return True
    names, then = Names.of(adata, made_from["key"]), np.array(list(made_from["names"]), dtype=str)
    return len(then) == len(names.of_column) and None not in names.earlier(then)


def stored_colors(adata: AnnData, key: str) -> dict[str, str]:
    """The colour of each category, if `uns` has one for each."""
    categories = pd.Categorical(get_column(adata, key, "key")).categories
    colors = adata.uns.get(Keys(key).colors, [])
    return dict(zip(map(str, categories), map(str, colors), strict=True)) if len(colors) == len(categories) else {}


def written_colors(record: Any) -> list[str]:
    """The colour that each column was given, if `record` is that of a fit."""
    if not isinstance(record, dict) or "model" not in record:
        return []
    return [str(color) for color in record.get("colors", record["model"].get("fit.colors", []))]


def category_colors(adata: AnnData, key: str, layout: Layout | None = None) -> list[str]:
    """A colour for each category in use: the user's own, else that of the fit, else one that suits the `layout`.

    The list in `uns` goes by position, and so no longer fits the names once they are merged or reordered.
    """
    labels, stored, written = get_labels(adata, key), stored_colors(adata, key), written_colors(adata.uns.get(key))
    categories = [str(name) for name in labels.categories]
    names = Names.of(adata, key) if written and _has_columns(adata, key) else None
    if names is None or len(names.of_column) != len(written) or not set(stored.values()) <= set(written):
        if stored:
            return [stored[name] for name in categories]
        return domain_colors(layout, labels.codes, len(categories))
    by_name = dict(zip(as_written(adata.uns[key], len(written)).tolist(), written, strict=True))
    if stored and list(stored) == list(by_name):
        return [stored[name] for name in categories]  # The user may have dealt the same colours anew.
    colors = {name: by_name[name] for name in categories if name in by_name}
    for code, name in enumerate(categories):
        free = [written[c] for c in np.flatnonzero(names.of_column == code) if written[c] not in colors.values()]
        colors.setdefault(name, free[0] if free else next(further_colors([*written, *colors.values()])))
    return [colors[name] for name in categories]
