"""The labels that a guided fit is given. No other fit reads any."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted

from stdyer._log import logger
from stdyer._settings import MAX_DOMAINS
from stdyer._utils import Array, group_means

from ._containers import NO_LABEL, get_column
from ._tissue import Tissue


@dataclass(frozen=True)
class Guide:
    """The `codes` of the units among the `names`, or -1. `before` has the probabilities of a result that they edit."""

    names: list[str]
    codes: Array
    before: Array | None = None

    def select(self, units: Array) -> "Guide":
        """For these units."""
        return replace(self, codes=self.codes[units], before=None if self.before is None else self.before[units])

    def of_units(self, tissue: Tissue) -> "Guide":
        """From the rows of `tissue`. Summed bins take the label that most of their labelled ones have."""
        if tissue.pools is None:
            return self
        votes = pd.DataFrame({"unit": tissue.pools, "code": self.codes}).query("code >= 0").value_counts()
        winners = votes.reset_index().drop_duplicates("unit")
        codes = np.full(tissue.n_units, -1)
        codes[winners["unit"]] = winners["code"]
        before = None if self.before is None else group_means(self.before, tissue.pools, tissue.n_units)
        return Guide(self.names, codes, before)


def read_labels(adata: AnnData, key: str, argument: str, rows: Array) -> pd.Categorical:
    """The names in these `rows` of a column, as text, and missing where a unit has none."""
    column = get_column(adata, key, argument)
    labels = pd.Categorical(column)[rows].remove_unused_categories()
    # Missing values turn a column of whole numbers into floats.
    texts = [str(int(c) if isinstance(c, float) and c.is_integer() else c).strip() for c in labels.categories]
    names = [text for text in dict.fromkeys(texts) if text.lower() not in NO_LABEL]
    names = names if isinstance(column.dtype, pd.CategoricalDtype) else natsorted(names)
    if not 1 <= len(names) <= MAX_DOMAINS:
        raise ValueError(
            f"`obs[{key!r}]` must give from 1 to {MAX_DOMAINS} names to units on the tissue, but gives {len(names)}."
        )
    if ignored := sorted(set(texts) - set(names)):
        logger.info(f"{ignored} in obs[{key!r}] are read as no label")
    return pd.Categorical.from_codes(np.append(pd.Index(names).get_indexer(texts), -1)[labels.codes], names)
