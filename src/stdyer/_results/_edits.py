"""A column of labels as a guide. In the column of a result, only what the user changed is a label."""

import numpy as np
from anndata import AnnData

from stdyer._input import Guide, get_column, read_labels
from stdyer._keys import Keys
from stdyer._log import logger
from stdyer._mixture import one_hot
from stdyer._utils import Array, cross_count

from ._names import likeliest


def read_guide(adata: AnnData, key: str, rows: Array, argument: str = "labels_key") -> Guide:
    """The guide that `obs[key]` gives for these `rows`."""
    labels, keys = read_labels(adata, key, argument, rows), Keys(key)
    names, codes = list(labels.categories), labels.codes.astype(np.int64)
    if keys.probabilities not in adata.obsm or keys.confidence not in adata.obs or (codes < 0).any():
        return Guide(names, codes)
    probabilities = np.asarray(adata.obsm[keys.probabilities])[rows]
    columns = likeliest(probabilities, -1)
    of_column = cross_count(columns, codes, (probabilities.shape[1], len(names))).argmax(axis=1)
    edited = (columns < 0) | (of_column[columns] != codes)
    if not edited.any():
        return Guide(names, codes)
    logger.info(f"{edited.sum()} units of obs[{key!r}] were edited; the others may follow them")
    # A guided fit marks the units that it was given with a confidence of exactly 1.
    was_guided = adata.uns.get(key, {}).get("params", {}).get("labels_key") is not None
    given = was_guided & (get_column(adata, keys.confidence, argument).to_numpy()[rows] == 1)
    return Guide(names, np.where(edited | given, codes, -1), probabilities @ one_hot(of_column, len(names)))
